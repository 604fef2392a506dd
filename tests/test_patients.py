"""Patients come from a column or from --patient_pattern, and are never guessed."""

import json
import re
import shutil
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from conftest import bundle_command, config, run_config
from hypothesis import given
from hypothesis import strategies as st

from fas_monai import InputError, audit_predictions, compare_predictions
from fas_monai.runs import TrainedModel
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.reading import Table

OPTIONS = {"score": "score", "label": "label", "groups": "race", "replicates": 20}
PATTERN = r"^P[#](\d{1,3})_"


def patients_of(names, folder, **layout):
    table = Table.from_frame(pd.DataFrame({"image": names, "label": "1"}))
    return Manifest(table, Layout(**layout), folder, trains=True).patients


@pytest.fixture(scope="module")
def named(tiny, tmp_path_factory):
    """The flags of a run on a manifest without a split, whose patients show only in names such as P#007_left.npy."""
    folder, rows = tmp_path_factory.mktemp("named"), pd.read_csv(tiny["manifest"], dtype=str)
    names = "2024_photos/P#" + rows.pop("patient") + ["_left.npy", "_right.npy"] * 60
    (folder / "2024_photos").mkdir()
    for old, new in zip(rows["image"], names, strict=True):
        shutil.copy(tiny["manifest"].parent / old, folder / new)
    rows.assign(image=names).drop(columns="split").to_csv(folder / "m.csv", index=False)
    return tiny | {"manifest": folder / "m.csv"}


@pytest.fixture(scope="module")
def run(named, tmp_path_factory):
    """Trained through MONAI's own command line, which reads values as Python and respells a #."""
    folder = tmp_path_factory.mktemp("pattern") / "run"
    flags = named | {"output_dir": folder, "patient_pattern": PATTERN, "device": "cpu", "finding": "stripes"}
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    done = bundle_command("run", "--config_file", config("fundus_resnet_fas", "train"), *words)
    assert done.returncode == 0, done.stderr
    return folder


def test_a_pattern_keeps_each_patient_in_one_split(run):
    rows = pd.read_csv(run / "split.csv", dtype=str)
    assert list(rows["patient"]) == [f"{row // 2:03d}" for row in range(120)]
    assert rows.groupby("patient")["split"].nunique().max() == 1 and rows["split"].nunique() == 3
    assert TrainedModel(run).settings["patient_pattern"] == PATTERN


def test_every_command_finds_the_runs_patients(run, named, command, tmp_path, capsys):
    quick = "--replicates", 20
    command("audit", run, *quick, "--out", tmp_path / "audit")
    assert "24 images of 12 patients" in capsys.readouterr().out
    flags = "--score", "probability", "--label", "label", "--groups", "group"
    command("audit", run / "predictions.csv", *flags, *quick, "--out", tmp_path / "table")
    assert "24 images of 12 patients" in capsys.readouterr().out
    run_config("evaluate", output_dir=run, manifest=named["manifest"], eval_dir=tmp_path / "eval", replicates=20)
    assert "24 images of 12 patients" in capsys.readouterr().out
    command("explain", run, "--unit", "patient", *quick, "--out", tmp_path / "explain")
    assert PATTERN in (tmp_path / "explain" / "report.html").read_text(encoding="utf-8")
    command("export", run, "--out", tmp_path / "model")
    command("adapt", tmp_path / "model", "--manifest", other_site(named, tmp_path), *quick, "--out", tmp_path / "new")
    assert TrainedModel(tmp_path / "new").record.adaptation.patients == 60


def other_site(named, folder):
    """The manifest's images, flipped so that the model has not seen them."""
    (folder / "2024_photos").mkdir()
    for name in pd.read_csv(named["manifest"])["image"]:
        np.save(folder / name, np.load(named["manifest"].parent / name)[::-1])
    return shutil.copy(named["manifest"], folder)


def test_whatever_trains_refuses_a_table_without_patients(named, trained, command, tmp_path):
    advice = r"no patient column.*--patient_column.*--patient_pattern '\^\(\\D\*\\d\+\)' fits: it gives 60 patients"
    with pytest.raises(InputError, match=advice):
        run_config("train", output_dir=tmp_path / "run", **named)
    with pytest.raises(SystemExit, match=advice):
        command("adapt", trained, "--manifest", named["manifest"], "--out", tmp_path / "new")
    study = {"settings": {"manifest": str(named["manifest"]), "pretrained": False}, "methods": "plain"}
    (tmp_path / "s.yaml").write_text(json.dumps(study | {"attributes": "group"}))
    with pytest.raises(SystemExit, match=advice):
        command("study", tmp_path / "s.yaml", "--out", tmp_path / "study", "--dry_run")


@pytest.mark.usefixtures("forked_workers")
def test_a_study_takes_a_pattern(named, command, tmp_path):
    settings = {key: named[key] for key in ("pretrained", "image_size", "amp", "views")}
    settings |= {"manifest": str(named["manifest"]), "patient_pattern": PATTERN, "epochs": 1}
    study = {"settings": settings, "backbones": "test_resnet", "methods": "plain", "attributes": "group"}
    (tmp_path / "s.yaml").write_text(json.dumps(study | {"replicates": 20, "umap": False}))
    command("study", tmp_path / "s.yaml", "--out", tmp_path / "study", "--workers", 1)
    (split,) = (tmp_path / "study").glob("runs/*/split.csv")
    assert pd.read_csv(split).groupby("patient")["split"].nunique().tolist() == [1] * 60


def test_no_sign_of_shared_patients_is_needed_for_the_refusal(tmp_path):
    names = [f"TRAIN{row:06d}" for row in range(9)]
    with pytest.raises(InputError, match=r"--patient_column none if each row is another patient\.$"):
        patients_of(names, tmp_path)
    with pytest.raises(InputError, match="'image' names images and not patients"):
        patients_of(names, tmp_path, patient_column="image")
    assert patients_of(names, tmp_path, patient_column="none") is None


FORMS = ["{0:04d}_{1}_f_{2}", "{0}.{2}.jpg", "{1}/{0}.png", "P{0:03d}{1}.jpg", "cam2_{0}_{1}.jpg", "scans/p{0}/{1}.dcm"]


def test_a_suggestion_shows_that_it_would_join_two_folders(tmp_path):
    people = [("north", 1), ("north", 2), ("north", 3), ("south", 2)]
    names = [f"{site}/{person}_{eye}.jpg" for site, person in people for eye in ("left", "right")]
    with pytest.raises(InputError, match=r"If north/2_left\.jpg and south/2_left\.jpg are one patient's"):
        patients_of(names, tmp_path)


@given(st.sampled_from(FORMS), st.sets(st.integers(0, 9999), min_size=9, max_size=30))
def test_the_suggested_pattern_gives_the_true_patients(tmp_path_factory, form, people):
    rows = [(person, eye, shot) for person in people for shot, eye in enumerate(("OD", "OI"))]
    names, folder = [form.format(*row) for row in rows], tmp_path_factory.getbasetemp() / "absent"
    with pytest.raises(InputError) as refusal:
        patients_of(names, folder)
    pattern = re.search(r"--patient_pattern '(.*)' fits", str(refusal.value))[1]
    found = patients_of(names, folder, patient_pattern=pattern)
    assert list(pd.factorize(found)[0]) == [row // 2 for row in range(len(rows))]


@pytest.fixture
def files(predictions):
    return predictions.assign(file="C:\\2024_a\\" + predictions["patient"] + "_" + predictions["eye"] + ".jpg")


def test_the_audit_and_the_comparison_take_a_pattern(predictions, files, command, tmp_path):
    rows, pattern = files.drop(columns=["patient", "id"]), r"^(\w+?)_"
    expected = audit_predictions(predictions, **OPTIONS).metrics
    rows.to_csv(tmp_path / "p.csv", index=False)
    words = [word for name, value in OPTIONS.items() for word in (f"--{name}", value)]
    command("audit", tmp_path / "p.csv", *words, "--patient_pattern", pattern, "--out", tmp_path / "out")
    assert pd.read_csv(tmp_path / "out" / "metrics.csv")["ci_low"].tolist() == pytest.approx(
        expected["ci_low"].tolist(), nan_ok=True
    )
    for name in ("eye_id", "Patient"):
        found = audit_predictions(rows.rename(columns={"file": name}), patient=name, patient_pattern=pattern, **OPTIONS)
        pd.testing.assert_frame_equal(found.metrics, expected)
    by_pattern, by_column = (
        compare_predictions(table, table.eval("score = score + label / 9"), id="file", **OPTIONS, **more).differences
        for table, more in ((rows, {"patient_pattern": pattern}), (files, {}))
    )
    pd.testing.assert_frame_equal(by_pattern, by_column)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patient_pattern": r"^(\d+)_"}, r"no patient in any name of the column 'file'.*p0_left\.jpg \(row 0\)"),
        ({"patient_pattern": r"(p\d+)_left"}, "no patient in 600 of the 1,200 names"),
        ({"patient_pattern": r"(x?)p"}, "no patient in any name"),
        ({"patient_pattern": r"p\d+"}, "has no group"),
        ({"patient_pattern": r"(p\d+"}, r"not a regular expression: missing \)"),
        ({"patient_pattern": ...}, "a regular expression is needed"),
        ({"patient_pattern": "(p)", "patient": "none"}, "Pass one of the two"),
        ({"patient": "file"}, "'file' names images and not patients"),
        ({}, "look like two eyes of one patient.*--patient_pattern '.*' fits: it gives 600 patients"),
    ],
)
def test_what_does_not_give_the_patients_is_refused(options, message, files):
    with pytest.raises(InputError, match=message):
        audit_predictions(files.drop(columns=["patient", "id"]), **OPTIONS, **options)


def as_format_4(folder, patient_column):
    """Makes a run look as that release stored it, with no pattern and no column for its result."""
    record = json.loads((folder / "run.json").read_text())
    del record["settings"]["patient_pattern"]
    record["settings"]["patient_column"] = patient_column
    (folder / "run.json").write_text(json.dumps(record))
    for path in folder.glob("*.csv"):
        pd.read_csv(path, dtype=str).drop(columns="patient", errors="ignore").to_csv(path, index=False)
    return folder


def test_a_stored_run_whose_patient_column_was_its_images_keeps_its_patients(run, command, tmp_path, capsys):
    old = as_format_4(shutil.copytree(run, tmp_path / "old"), "image")
    assert TrainedModel(old).manifest().patients.nunique() == 60
    command("audit", old, "--replicates", 20, "--out", tmp_path / "audit")
    assert "24 images of 12 patients" in capsys.readouterr().out
    run_config("evaluate", output_dir=old, replicates=20)
    assert "24 images of 12 patients" in capsys.readouterr().out


def test_a_run_that_began_without_patients_continues(named, tmp_path):
    flags = named | {"output_dir": tmp_path}
    with (
        patch("fas_monai.training.epochs.write_history", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run_config("train", patient_column="none", **flags)
    run_config("train", **flags | {"output_dir": as_format_4(tmp_path, None)})
    assert TrainedModel(tmp_path).finished and "two eyes" in TrainedModel(tmp_path).manifest().cautions[0]
