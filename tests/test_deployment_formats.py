"""The deployment folders that each release wrote open with nothing lost. See released/deployments/make.py."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pydicom
import pytest
from conftest import FORKS
from hospital import predecessors, until
from retinas import retina
from test_referrals import deploy, photograph  # It skips without MONAI Deploy.

from fas_monai import InputError
from fas_monai.deploy import folder
from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.model import ExportedModel
from tests.clinic import Archive, Service, table
from tests.released.deployments.make import write_images

RELEASED = Path(__file__).with_name("released")


def unpack(archive, root):
    with tarfile.open(RELEASED / archive) as packed:
        packed.extractall(root, filter="data")
    return root / "out"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return unpack("format3.tar.xz", tmp_path_factory.mktemp("released")).with_name("export")


@pytest.fixture(scope="module")
def model(bundle):
    return ExportedModel(bundle, threshold=1)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_folder_opens_and_grows(version, model, tmp_path):
    out = unpack(archive := f"deployments/format{version}.tar.xz", tmp_path)
    before, reports = table(out / "results.csv"), {path: path.read_bytes() for path in out.glob("*.dcm")}
    photograph(tmp_path, retina(9, 128), "one eye", "R", study="1.2.2")  # Its other eye is in the folder alone.
    assert deploy(tmp_path, model)["referral"].to_dict() == {"two eyes": "no referral", "one eye": "no referral"}
    write_images(tmp_path / "in")
    rows, after = deploy(tmp_path, model), table(out / "results.csv")
    pd.testing.assert_frame_equal(after.loc[before.index, before.columns], before)
    assert after["patient_id"].tolist() == ["two eyes", "two eyes", "one eye", "", "one eye"]
    assert {*after["model"], *rows["model"]} == {model.description.label} and not list(out.glob("*edited*"))
    assert all(path.read_bytes() == content for path, content in reports.items())
    assert [len(list((out / name).glob("*.dcm"))) for name in ("", "referrals", "pdf")] == [len(reports) + 1, 2, 2]
    assert {str(pydicom.dcmread(path).PatientID) for path in out.glob("superseded/*")} <= {"one eye"}
    assert all(pydicom.dcmread(path).PatientName == "Synthétic^Phantom" for path in (out / "referrals").iterdir())
    assert json.loads((out / "deploy.json").read_text())["format_version"] == 3
    unpack(archive, again := tmp_path / "again")
    known = {"SOPInstanceUID": "1.4.2", "SeriesInstanceUID": "1.3.2", "is_retaken": False}
    photograph(again, retina(7, 128), "one eye", "R", study="1.2.2", **known)
    assert deploy(again, model).loc["one eye", ["left", "right"]].tolist() == ["negative", "ungradable"]
    photograph(again, retina(2, 128), "one eye", "R", study="1.2.2", **known)
    assert deploy(again, model).loc["one eye", "left"] == "missing"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("change", ["column", "rows", "remark", "ruined", "moved"])
def test_a_table_that_the_user_changed_is_kept_and_no_image_loses_its_row(version, change, model, tmp_path):
    out, edits = unpack(f"deployments/format{version}.tar.xz", tmp_path), {}
    before = table(out / "results.csv")
    for path in out.glob("*.csv"):
        edits[path] = {
            "column": table(path).assign(seen_by="Dr X").to_csv(sep=";", index=False).encode(),
            "rows": table(path)[1:].to_csv(index=False).encode(),
            "remark": path.read_bytes() + b"Call the second patient, please\n",
            "ruined": b"\0\1\2",
        }.get(change)
        path.write_bytes(edits[path]) if edits[path] else path.unlink()
    deployment = Deployment(out, model)
    list(deployment.answer_visits())
    deployment.write_tables()
    after, columns = table(out / "results.csv"), ["sop_instance_uid", "eye", "probability", "decision", "status"]
    expected = before[before["status"] == "ok"] if change in ("ruined", "moved") else before
    assert (
        sorted(after[columns].values.tolist()) == sorted(expected[columns].values.tolist()) and "seen_by" not in after
    )
    assert table(out / "referrals.csv")["referral"].sort_values().tolist() == ["no referral", "retake"]
    is_spared = change == "rows"  # Each row that is left of results.csv has entered the ledger.
    kept = {path.name: path.read_bytes() for path in out.glob("*.edited-1.csv")}
    wanted = {f"{path.stem}.edited-1.csv": edit for path, edit in edits.items() if edit}
    assert kept == {name: edit for name, edit in wanted.items() if not (is_spared and name.startswith("results"))}


def test_what_waited_in_a_served_folder_goes_on_under_a_new_threshold(bundle, tmp_path):
    """Its archive has the reports of patient 1, whose images were then corrected to patient 2. Patient 3's rows were
    not written yet, and patient 4's images were not scored."""
    out = unpack("deployments/format2_served.tar.xz", tmp_path)
    (sent,) = (path.stem for path in out.glob("superseded/*") if pydicom.dcmread(path).SeriesNumber == 9001)
    with (
        Archive() as archive,
        Service(FORKS, bundle, out, "--threshold", 0.99, "--forward", archive.address) as service,
    ):
        expected = {
            1: ("withdrawn", "1.0"),
            2: ("no referral", "1.0"),
            3: ("no referral", "1.0"),
            4: ("no referral", "0.99"),
        }
        for patient, (referral, threshold) in expected.items():
            assert service.answer(patient, referral)["threshold"] == threshold
            until(lambda patient=patient, referral=referral: archive.answers(patient) == [referral])
            assert len(service.rows(patient, "results.csv")) == 2
    assert predecessors(archive.of(1)[0]) == {sent} and archive.of(1)[0].PatientName == "Secret^Name"
    assert not list(out.glob("*edited*")) and "Traceback" not in service.log


@pytest.mark.parametrize("step", ["import_tables", "write_record"])
def test_a_migration_that_is_cut_off_is_made_again(step, model, tmp_path, monkeypatch):
    before = table((out := unpack("deployments/format2.tar.xz", tmp_path)) / "results.csv")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(folder, step, lambda *_: 1 / 0)
        Deployment(out, model)
    Deployment(out, model).write_tables()
    assert table(out / "results.csv").drop(columns=["model", "threshold"]).equals(before)


def test_a_folder_that_cannot_be_continued_is_refused(model, tmp_path):
    for version, name, content, message in (
        (3, "deploy.json", '{"format_version": 99}', "newer"),
        (2, "deploy.json", None, "lost its deploy.json"),
        (3, "deploy.sqlite", None, "has lost its"),
        (3, "deploy.sqlite", "text " * 99, "damaged"),
        (3, "deploy.sqlite", "", "damaged"),
    ):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        out = unpack(f"deployments/format{version}.tar.xz", tmp_path)
        (out / name).unlink() if content is None else (out / name).write_text(content)
        with pytest.raises(InputError, match=message):
            Deployment(out, model)
