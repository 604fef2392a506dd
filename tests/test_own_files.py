"""A report replaces only what we wrote, and all of it or none."""

import errno
import os

import pandas as pd
import pytest

from fas_monai import audit_predictions
from fas_monai.core.plots import SIGNATURE
from fas_monai.core.written import WrittenFiles

OPTIONS = {"score": "score", "label": "label", "groups": "race", "replicates": 20}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name}", value)]


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("job", "name"),
    [("audit", name) for name in ("report.html", "metrics.csv", "roc.svg", "crossed_auc.svg")]
    + [("compare", "comparison.csv"), ("study", "results.csv"), ("study", "runs.csv")],
)
def test_a_users_file_stays(job, name, predictions, command, tmp_path):
    predictions.to_csv(table := tmp_path / "p.csv")
    (tmp_path / "s.yaml").write_text("{methods: plain, attributes: group, umap: false}")
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("<svg>my own</svg>\n")
    inputs = {"audit": [table, *FLAGS], "compare": [table, table, "--id", "id", *FLAGS], "study": [tmp_path / "s.yaml"]}
    with pytest.raises(SystemExit, match=f"{name} in .* which fas_monai did not write"):
        command(job, *inputs[job], "--out", out)
    assert content(out) == {name: b"<svg>my own</svg>\n"}


def test_a_report_with_unsigned_plots_is_ours(predictions, tmp_path):
    audit_predictions(predictions, **OPTIONS | {"groups": "race,sex"}).save(tmp_path)
    for name, data in content(tmp_path).items():
        (tmp_path / name).write_bytes(data.replace(SIGNATURE.encode(), b""))
    WrittenFiles(tmp_path, "report").record.unlink()  # The first release kept none.
    audit_predictions(predictions, **OPTIONS).save(tmp_path)
    assert "crossed_auc.svg" not in content(tmp_path) and SIGNATURE.encode() in content(tmp_path)["roc.svg"]


@pytest.mark.parametrize("room", [0, 2, 5])
def test_a_full_disk_leaves_the_earlier_report_whole(room, predictions, tmp_path, monkeypatch):
    audit_predictions(predictions, **OPTIONS).save(tmp_path)
    before, written = content(tmp_path), []

    def fsync(file):
        written.append(file)
        if len(written) > room:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        audit_predictions(predictions[:600], **OPTIONS).save(tmp_path)
    assert content(tmp_path) == before


def test_overwrite_replaces_only_a_manifest_of_ours(command, tmp_path):
    (tmp_path / "preprocessed_images").mkdir()
    (tmp_path / "preprocessed_images" / "1_left.jpg").touch()
    row = {"ID": 1, "Patient Age": 50, "Patient Sex": "Male", "D": 1, "labels": "['D']", "filename": "1_left.jpg"}
    pd.DataFrame([row]).to_csv(source := tmp_path / "full_df.csv")
    for _ in range(2):
        command("manifest", "odir", tmp_path, "--out", tmp_path / "m.csv", "--overwrite")
    with pytest.raises(SystemExit, match="not a manifest that this command wrote"):
        command("manifest", "odir", tmp_path, "--out", source, "--overwrite")
    assert "Patient Age" in source.read_text()


def test_a_report_of_another_kind_is_not_half_replaced(predictions, command, tmp_path):
    predictions.to_csv(path := tmp_path / "p.csv", index=False)
    command("compare", path, path, "--id", "id", *FLAGS, "--out", tmp_path / "out")
    with pytest.raises(SystemExit, match="report of another kind"):
        command("audit", path, *FLAGS, "--out", tmp_path / "out")
