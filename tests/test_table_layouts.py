"""Tables as public data sets lay them out."""

import pandas as pd
import pytest
from conftest import run_config

from fas_monai import InputError
from fas_monai.data.manifest import Layout, Manifest
from fas_monai.data.paths import image_paths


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
