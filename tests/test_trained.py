import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import run_config
from PIL import Image

from fas_monai import InputError


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scores(path):
    return pd.read_csv(path).set_index("image")["probability"]


@pytest.mark.parametrize("prefix", ["", "train+"], ids=["alone", "overlay"])
def test_evaluation_and_inference_agree_with_the_run_and_leave_it_alone(prefix, trained, pictures, tmp_path):
    before, expected = contents(trained), scores(trained / "predictions.csv")
    run_config(f"{prefix}evaluate", output_dir=trained, eval_dir=tmp_path / "site", replicates=50)
    run_config(
        f"{prefix}inference", output_dir=trained, manifest=pictures, predictions=tmp_path / "p.csv", batch_size=5
    )
    for path in (tmp_path / "site" / "predictions.csv", tmp_path / "p.csv"):
        np.testing.assert_allclose(scores(path)[expected.index], expected, atol=1e-4)
    assert (tmp_path / "site" / "report.html").exists() and contents(trained) == before


def test_another_site_has_its_own_columns_and_groups(trained, pictures, tmp_path):
    rows = pd.read_csv(pictures).query("split == 'test'")
    site = pd.DataFrame({"File": rows["image"], "Grade": rows["label"] * 3, "Sex": rows["sex"]})
    site.to_excel(tmp_path / "site.xlsx", index=False)
    flags = {"image_column": "file", "label_column": "grade", "positive": (2, 3, 4), "attribute": "sex"}
    flags |= {"manifest": tmp_path / "site.xlsx", "dataset_dir": pictures.parent, "replicates": 50}
    run_config("evaluate", output_dir=trained, eval_dir=tmp_path / "site", **flags)
    theirs, ours = (pd.read_csv(f / "metrics.csv").query("metric == 'auc'") for f in (tmp_path / "site", trained))
    assert theirs["group"].dropna().tolist() == ["F", "M"]
    assert theirs["value"].iloc[0] == pytest.approx(ours["value"].iloc[0])


def test_the_record_and_the_weights_are_all_that_another_site_needs(trained, pictures, tmp_path):
    shutil.copytree(trained / "models", tmp_path / "run" / "models")
    shutil.copy(trained / "run.json", tmp_path / "run")
    with pytest.raises(InputError, match="--dataset_dir or --manifest"):
        run_config("inference", output_dir=tmp_path / "run")
    run_config("evaluate", output_dir=tmp_path / "run", manifest=pictures, replicates=50)
    run_config("inference", output_dir=tmp_path / "run", manifest=pictures)
    expected = scores(trained / "predictions.csv")
    for name in ("run_eval/predictions.csv", "run_inference.csv"):
        np.testing.assert_allclose(scores(tmp_path / name)[expected.index], expected, atol=1e-4)


def test_evaluation_knows_training_images_by_their_content(trained, exported, pictures, tmp_path):
    rows = pd.read_csv(pictures).drop(columns="split")
    for name in rows["image"]:
        Image.fromarray(np.load(pictures.parent / name)).save(tmp_path / f"{name}.png")
    rows.assign(image=rows["image"] + ".png").to_csv(tmp_path / "site.csv", index=False)
    stored = shutil.copytree(trained, tmp_path / "stored")
    (stored / "seen_images.txt").unlink()
    own = pd.read_csv(trained / "metrics.csv").query("metric == 'auc'").iloc[0]
    for run in (trained, stored, exported):
        run_config("evaluate", output_dir=run, manifest=tmp_path / "site.csv", eval_dir=tmp_path / "a", replicates=50)
        auc = pd.read_csv(tmp_path / "a" / "metrics.csv").query("metric == 'auc'").iloc[0]
        assert (auc["n"], auc["value"]) == (24, pytest.approx(own["value"]))
        assert "trained or tuned on, which are left out: 96" in (tmp_path / "a" / "report.html").read_text()
    older = shutil.copytree(exported, tmp_path / "older")
    (older / "seen_images.txt").unlink()
    run_config("evaluate", output_dir=older, manifest=tmp_path / "site.csv", eval_dir=tmp_path / "b", replicates=50)
    assert "could not be checked" in (tmp_path / "b" / "report.html").read_text()
    run_config("evaluate", output_dir=trained, eval_dir=tmp_path / "c", split="train", replicates=50)
    assert "tuned on 72 of these images, which flatters it" in (tmp_path / "c" / "report.html").read_text()


@pytest.mark.parametrize(("split", "step"), [("val", ", pass --split val"), ("test", "split 'train', and pass")])
def test_a_manifest_of_seen_images_is_told_a_step_that_fits_it(split, step, trained, pictures, tmp_path):
    pd.read_csv(pictures).query("split == 'val'").assign(split=split).to_csv(tmp_path / "site.csv", index=False)
    flags = {"manifest": tmp_path / "site.csv", "dataset_dir": pictures.parent, "eval_dir": tmp_path / "out"}
    with pytest.raises(InputError, match=step):
        run_config("evaluate", output_dir=trained, **flags)


def test_inference_gives_every_image_of_a_folder_a_row(trained, pictures, tmp_path):
    name, expected = next(iter(scores(trained / "predictions.csv").items()))
    (folder := tmp_path / "new" / "deep").mkdir(parents=True)
    Image.fromarray(np.load(pictures.parent / name)).save(folder / "eye.png")
    Image.new("RGB", (64, 64)).save(folder / "blank.png")
    (folder / "notes.txt").write_text("not an image")
    (folder / "cut.png").write_bytes((folder / "eye.png").read_bytes()[:200])
    for threshold in (0, 1):
        flags = {"dataset_dir": folder.parent, "predictions": tmp_path / "p.csv", "threshold": threshold}
        run_config("inference", output_dir=trained, **flags)
        rows = pd.read_csv(tmp_path / "p.csv").set_index("image")
        assert rows.loc["deep/eye.png"].tolist() == [pytest.approx(expected, abs=1e-4), 1 - threshold, "ok"]
    refused = rows.drop("deep/eye.png")
    assert refused["status"].str.startswith("refused").tolist() == [True] * 3
    assert refused[["probability", "decision"]].isna().all(axis=None)


def test_a_runs_own_files_are_never_the_output(trained, pictures):
    with pytest.raises(InputError, match="--eval_dir"):
        run_config("evaluate", output_dir=trained, eval_dir=trained)
    with pytest.raises(InputError, match="--predictions"):
        run_config("inference", output_dir=trained, manifest=pictures, predictions=trained / "predictions.csv")


def test_a_run_that_is_absent_of_another_kind_or_too_new_is_refused(trained, tmp_path):
    for name in ("evaluate", "inference"):
        with pytest.raises(InputError, match="no trained model"):
            run_config(name, output_dir=tmp_path / "nowhere")
    with pytest.raises(InputError, match="holds a model of fundus_resnet_fas"):
        run_config("evaluate", "oct_resnet_fas", output_dir=trained)
    copy = shutil.copytree(trained, tmp_path / "run")
    (copy / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="upgrade"):
        run_config("evaluate", output_dir=copy)


def test_evaluation_knows_training_patients(tiny, pictures, tmp_path):
    rows = pd.read_csv(pictures, dtype=str)
    rows[::2].to_csv(tmp_path / "left.csv", index=False)
    rows[1::2].drop(columns="split").to_csv(tmp_path / "right.csv", index=False)
    run_config(
        "train",
        output_dir=tmp_path / "run",
        **tiny | {"manifest": tmp_path / "left.csv", "dataset_dir": pictures.parent},
    )
    flags = {
        "output_dir": tmp_path / "run",
        "manifest": tmp_path / "right.csv",
        "eval_dir": tmp_path / "site",
        "replicates": 50,
    }
    run_config("evaluate", dataset_dir=pictures.parent, **flags)
    assert scores(tmp_path / "site" / "predictions.csv").count() == 12
    for name in rows["image"][1::2]:  # Elsewhere, equal ids need not be the same people.
        shutil.copy(pictures.parent / name, tmp_path)
    run_config("evaluate", **flags)
    assert scores(tmp_path / "site" / "predictions.csv").count() == 60
    assert "id of a training patient: 48" in (tmp_path / "site" / "report.html").read_text()
    pd.read_csv(tmp_path / "site" / "predictions.csv").assign(comment="mine").to_csv(
        tmp_path / "site" / "predictions.csv"
    )
    with pytest.raises(InputError, match="did not write it as it is"):
        run_config("evaluate", **flags)
