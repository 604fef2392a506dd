"""Tables as public data sets lay them out."""

import numpy as np
import pandas as pd
import pytest
from conftest import run_config
from sklearn.metrics import brier_score_loss, recall_score, roc_auc_score

from fas_monai import InputError
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.paths import image_paths


def read_manifest(path, **layout):
    manifest = Manifest(Layout(**layout).read(path), Layout(**layout), path.parent)
    manifest.problems.raise_any()
    return manifest


def test_a_name_is_found_in_subfolders_where_it_is_unique(tmp_path):
    files = [tmp_path / name for name in ("a.png", "mild/b.png", "severe/2024/c.jpg", "mild/a.png", ".trash/b.png")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    (tmp_path / "mild" / "back").symlink_to(tmp_path)
    (tmp_path / "m.csv").write_text("image,label,patient\na.png,0,1\nb.png,1,2\nc,1,3\n")
    assert read_manifest(tmp_path / "m.csv").paths == files[:3]
    (tmp_path / "severe" / "b.png").touch()
    with pytest.raises(InputError, match=r"row 3: b\.png: several files have this name"):
        read_manifest(tmp_path / "m.csv")
    assert not any(path.exists() for path in image_paths(pd.Series(["b.png", "other/c.jpg"]), tmp_path))


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_a_list_without_a_header_is_read_once_the_remedy_is_followed(separator, tmp_path):
    rows = "7-1.jpg 0\n7-2.jpg 1\n".replace(" ", separator)
    (tmp_path / "train.txt").write_text(rows)
    with pytest.raises(InputError, match=r"has no header.* Add a first line that names the columns"):
        read_manifest(tmp_path / "train.txt")
    (tmp_path / "train.txt").write_text(f"image{separator}label\n{rows}")
    manifest = read_manifest(tmp_path / "train.txt", patient_column="none")
    assert ([path.name for path in manifest.paths], list(manifest.labels)) == (["7-1.jpg", "7-2.jpg"], [0, 1])


def test_findings_that_are_named_like_formulas(tiny, tmp_path):
    rows = pd.read_csv(tiny["manifest"], dtype=str)
    rows.assign(**{"=DR": rows["label"], "+DME": rows["label"]}).to_csv(tmp_path / "m.csv", index=False)
    flags = {"manifest": tmp_path / "m.csv", "dataset_dir": tiny["manifest"].parent, "report": True, "finding": None}
    run_config("train", output_dir=tmp_path / "run", **tiny | flags, task="findings", label_column="=DR,+DME")
    assert ",'=DR,'+DME," in (tmp_path / "run" / "predictions.csv").read_text(encoding="utf-8")
    assert set(pd.read_csv(tmp_path / "run" / "metrics.csv")["view"]) == {"'=DR", "'+DME"}


@pytest.mark.parametrize("task", [{"positive": ["2"]}, {"task": "grades", "positive": ["2"]}, {"task": "classes"}])
def test_a_row_without_a_label_is_left_out_and_counted(task, tmp_path):
    (tmp_path / "m.csv").write_text("patient,image,label\n1,a,0\n1,b,2\n2,c,\n2,d,NA\n3,e,1\n")
    manifest = read_manifest(tmp_path / "m.csv", **task)
    assert [path.name for path in manifest.paths] == ["a", "b", "e"]
    assert manifest.notes == ["Rows of the manifest that were left out, as their label is ungradable or missing: 2."]


def test_minus_beside_plus_is_a_class_and_not_a_missing_label(tmp_path):
    (tmp_path / "m.csv").write_text("patient,image,label\n1,a,-\n2,b,+\n3,c,++\n")
    with pytest.raises(InputError, match="label is '-', which is no class"):
        read_manifest(tmp_path / "m.csv", positive=["++"])


@pytest.fixture
def audit(command, tmp_path):
    def run(rows, *flags):
        rows.to_csv(tmp_path / "p.csv", index=False)
        command("audit", tmp_path / "p.csv", *flags, "--groups", "sex", "--replicates", 20, "--out", tmp_path / "out")
        return pd.read_csv(tmp_path / "out" / "metrics.csv").query("group.isna()").groupby("metric")["value"].first()

    return run


def test_the_audit_leaves_out_and_counts_rows_without_a_label(predictions, audit, capsys):
    rows = predictions.assign(label=predictions["label"].mask(predictions.index < 7))
    found = audit(rows, "--score", "score", "--label", "label")
    assert found["auc"] == pytest.approx(roc_auc_score(predictions["label"][7:], predictions["score"][7:]))
    assert "7 images without a label" in capsys.readouterr().out


def test_a_score_of_several_classes_is_their_sum(audit):
    rng = np.random.default_rng(0)
    tenths = rng.multinomial(10, [0.3, 0.2, 0.2, 0.2, 0.1], 300)
    rows = pd.DataFrame(tenths / 10).add_prefix("p").assign(sex=["F", "M"] * 150)
    rows["grade"] = [rng.choice(5, p=row / 10) for row in tenths]
    flags, label, total = ("--label", "grade", "--positive", "2,3,4"), rows["grade"] >= 2, tenths[:, 2:].sum(axis=1)
    found = audit(rows, "--score", "p2,p3,p4", "--threshold", 0.8, *flags)
    assert found["auc"] == pytest.approx(roc_auc_score(label, total))
    assert found["sensitivity"] == pytest.approx(recall_score(label, total >= 8))
    assert found["brier"] == pytest.approx(brier_score_loss(label, total / 10))
    for table, score, message in (
        (rows, "p2,P2", "twice"),
        (rows, "p2,p5", "no column 'p5'"),
        (rows.assign(p2=rows["p2"] - 1), "p2,p3", "not a sum of classes' probabilities"),
        (rows.assign(p2=total / 10), "p2,p3", "not a sum of classes' probabilities"),
    ):
        with pytest.raises(SystemExit, match=message):
            audit(table, "--score", score, *flags)
