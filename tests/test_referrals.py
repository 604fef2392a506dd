"""One answer for each visit, and the folder that holds it."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from dicom_files import code, ophthalmic, save
from hypothesis import given
from hypothesis import strategies as st
from retinas import retina
from test_deploy import assert_valid, comments, hd  # It skips without MONAI Deploy.

from fas_monai import InputError
from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.instances import Reader, score
from fas_monai.deploy.ledger import Image, Ledger
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.referrals import answer_for
from tests.released.deployments.make import write_images

RELEASED = Path(__file__).with_name("released")


def images(*results):
    """Each is an eye's letter and a probability, or None for an ungradable image."""
    eyes = {"L": "left", "R": "right", "B": "both", "?": "unknown"}
    return [
        Image(str(i), "", "", "", "", str(i), eyes[eye], "", "", "ungradable" if p is None else "ok", p, "")
        for i, (eye, p) in enumerate(results)
    ]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([("L", 0.1), ("R", 0.2)], ("negative", "negative", "no referral")),
        ([("L", 0.1), ("R", 0.5)], ("negative", "positive", "refer")),
        ([("L", 0.9)], ("positive", "missing", "refer")),
        ([("L", None), ("R", 0.9)], ("ungradable", "positive", "refer")),
        ([("L", 0.1), ("L", 0.1)], ("negative", "missing", "retake")),
        ([("L", 0.1), ("R", None)], ("negative", "ungradable", "retake")),
        ([("L", 0.1), ("R", None), ("R", 0.1)], ("negative", "negative", "no referral")),
        ([("L", 0.1), ("R", 0.6), ("R", 0.2)], ("negative", "negative", "no referral")),
        ([("L", 0.1), ("R", 0.9), ("R", 0.2)], ("negative", "positive", "refer")),
        ([("L", 0.1), ("?", 0.1)], ("negative", "missing", "retake")),
        ([("?", 0.1), ("B", 0.1)], ("missing", "missing", "retake")),
        ([("L", 0.1), ("R", 0.1), ("?", 0.6), ("?", 0.1)], ("negative", "negative", "refer")),
    ],
)
def test_the_rule(results, expected):
    answer = answer_for(images(*results), 0.5)
    assert (answer.left.state, answer.right.state, answer.referral) == expected


@given(st.lists(st.tuples(st.sampled_from("LRB?"), st.none() | st.floats(0, 1)), max_size=6), st.floats(0, 1))
def test_nobody_is_sent_home_without_a_gradable_image_of_each_eye(results, threshold):
    referral = answer_for(images(*results), threshold).referral
    assert referral == answer_for(images(*results[::-1]), threshold).referral
    assert referral != "no referral" or {"L", "R"} <= {eye for eye, p in results if p is not None and p < threshold}


@pytest.fixture(scope="module")
def clinic(exported, pictures, tmp_path_factory):
    """A model, and the pixels of an image that it finds negative and of one that it finds positive."""
    root, model = tmp_path_factory.mktemp("clinic"), ExportedModel(exported)
    pixels = [np.load(pictures.parent / name) for name in pd.read_csv(pictures)["image"][::40]]
    for i, own in enumerate(pixels):
        save(ophthalmic(own), root / str(i))
    scores = [instance.probability for instance in scored(root, model)]
    model.threshold = (min(scores) + max(scores)) / 2
    return model, pixels[np.argmin(scores)], pixels[np.argmax(scores)]


def scored(source, model):
    reader = Reader.of_folder(source, model)
    score(instances := [reader.read(paths) for paths in reader.images], model)
    return instances


def deploy(root, model):
    deployment = Deployment(root / "out", model)
    deployment.add(scored(root / "in", model))
    list(deployment.answer_visits())
    deployment.write_tables()
    return pd.read_csv(deployment.referrals, dtype=str, keep_default_na=False).set_index("patient_id")


def photograph(root, pixels, patient, eye, study=None, **changes):
    study = study or f"1.2.{int.from_bytes(patient.encode())}"
    data = ophthalmic(pixels, PatientID=patient, ImageLaterality=eye, StudyInstanceUID=study, **changes)
    save(data, root / "in" / data.SOPInstanceUID)
    return data.SOPInstanceUID


def visit_reports(folder):
    return {report.PatientID: report for report in map(hd.sr.srread, folder.glob("*.dcm"))}


def groups(report):
    """The first answer of each group, with the images that it cites."""
    return [
        (own.get_qualitative_evaluations()[0].value.meaning, {i.referenced_sop_instance_uid for i in own.source_images})
        for own in report.content.get_image_measurement_groups()
    ]


def test_each_visit_has_a_row_and_a_report_that_cites_its_images(clinic, tmp_path):
    model, negative, positive = clinic
    device = {"Manufacturer": "Acme", "ManufacturerModelName": "Eye 2", "DeviceSerialNumber": "77"}
    left, right = photograph(tmp_path, negative, "007", "L", **device), photograph(tmp_path, positive, "007", "R")
    for eye in "LR":  # Two patients under one study's UID are two visits.
        photograph(tmp_path, negative, "=home", eye, study="1.2.3")
    photograph(tmp_path, negative, "unsure", "L", study="1.2.3")
    photograph(tmp_path, negative, "unsure", None, study="1.2.3")
    photograph(tmp_path, 0 * negative, "blank", "L")
    photograph(tmp_path, negative, "front", "R", AnatomicRegionSequence=code("28726007", "SCT", "Cornea"))
    photograph(tmp_path, negative, "ct", "R", Modality="CT")
    rows, reports = deploy(tmp_path, model), visit_reports(tmp_path / "out" / "referrals")
    assert list(rows.columns) == ["study_uid", "date", "left", "right", "referral", "note"]
    assert rows[["left", "right", "referral"]].T.to_dict("list") == {
        "007": ["negative", "positive", "refer"],
        "'=home": ["negative", "negative", "no referral"],
        "unsure": ["negative", "missing", "retake"],
        "blank": ["ungradable", "missing", "retake"],
        "front": ["missing", "ungradable", "retake"],
    }
    assert {name: groups(report)[0][0].lower() for name, report in reports.items()} == {
        name.lstrip("'"): referral for name, referral in rows["referral"].items()
    }
    assert groups(reports["007"]) == [("Refer", {left, right}), ("Absent", {left}), ("Present", {right})]
    assert reports["007"].PatientName == "Synthétic^Phantom" and reports["007"].AccessionNumber == "A1"
    assert "not of one known eye: 1" in rows.loc["unsure", "note"] and "no image" in comments(reports["unsure"])
    row = pd.read_csv(tmp_path / "out" / "results.csv", dtype=str).set_index("file").loc[left]
    assert row[["patient_id", "date", "device"]].tolist() == ["007", "2024-01-01", "Acme Eye 2 77"]
    assert row["study_uid"] == rows.loc["007", "study_uid"] == reports["007"].StudyInstanceUID
    assert_valid(tmp_path / "out" / "referrals")


def test_a_later_image_updates_the_answer_and_a_users_column_stays(clinic, tmp_path):
    (model, negative, positive), out = clinic, tmp_path / "out"
    left = photograph(tmp_path, negative, "007", "L")
    rows, first = deploy(tmp_path, model), visit_reports(out / "referrals")["007"]
    assert rows["referral"].tolist() == ["retake"]
    rows.assign(called="yes").rename({"007": "7"}).to_csv(out / "referrals.csv", sep=";")  # As a spreadsheet saves it.
    (tmp_path / "in" / left).unlink()
    right = photograph(tmp_path, positive, "007", "R")
    for _ in range(2):
        assert deploy(tmp_path, model)[["referral", "called"]].T.to_dict("list") == {"007": ["refer", "yes"]}
        (second,) = map(hd.sr.srread, (out / "referrals").iterdir())
        assert groups(second)[0] == ("Refer", {left, right}) and second.InstanceNumber == 2
        assert first.SOPInstanceUID in str(second.PredecessorDocumentsSequence[0])
        assert [path.stem for path in (out / "superseded").iterdir()] == [first.SOPInstanceUID]
    assert_valid(out / "referrals")


def test_an_image_whose_eye_was_corrected_counts_for_that_eye_alone(clinic, tmp_path):
    model, negative, _ = clinic
    name = photograph(tmp_path, negative, "p", "L")
    deploy(tmp_path, model)
    photograph(tmp_path, negative, "p", "R", SOPInstanceUID=name)
    assert deploy(tmp_path, model).loc["p", ["left", "right"]].tolist() == ["missing", "negative"]
    assert pd.read_csv(tmp_path / "out" / "results.csv")["eye"].tolist() == ["left", "right"]
    (tmp_path / "in" / name).write_bytes((tmp_path / "in" / name).read_bytes()[:-999])
    assert deploy(tmp_path, model).loc["p", "right"] == "negative"  # A damaged copy withdraws nothing.


@pytest.mark.parametrize("step", ["add_rows", "unfiled", "mark_filed", "answer", "answers", "mark_rows_written"])
def test_a_stop_at_any_step_neither_loses_nor_doubles_a_result(step, clinic, tmp_path, monkeypatch):
    (model, negative, positive), out = clinic, tmp_path / "out"
    photograph(tmp_path, negative, "p", "L")
    deploy(tmp_path, model)
    photograph(tmp_path, positive, "p", "R")
    deployment = Deployment(out, model)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Ledger, step, lambda *_: 1 / 0)
        deployment.add(scored(tmp_path / "in", model))
        list(deployment.answer_visits())
        deployment.write_tables()
    assert deploy(tmp_path, model)["referral"].tolist() == ["refer"] and len(pd.read_csv(out / "results.csv")) == 2
    assert [len(list(folder.glob("*.dcm"))) for folder in (out, out / "referrals", out / "superseded")] == [2, 1, 1]


@pytest.mark.parametrize("archive", sorted((RELEASED / "deployments").glob("*.tar.xz")), ids=lambda path: path.name)
def test_a_stored_folder_opens_and_grows(archive, tmp_path):
    for path in (RELEASED / "format3.tar.xz", archive):
        with tarfile.open(path) as stored:
            stored.extractall(tmp_path, filter="data")
    model, out = ExportedModel(tmp_path / "export", threshold=1), tmp_path / "out"
    before, reports = pd.read_csv(out / "results.csv"), {path: path.read_bytes() for path in out.glob("*.dcm")}
    photograph(tmp_path, retina(9, 128), "one eye", "R", study="1.2.2")  # Its other eye is in the folder alone.
    assert deploy(tmp_path, model)["referral"].to_dict() == {"two eyes": "no referral", "one eye": "no referral"}
    write_images(tmp_path / "in")
    deploy(tmp_path, model)
    after = pd.read_csv(out / "results.csv")
    pd.testing.assert_frame_equal(after.loc[before.index, before.columns], before)
    assert after["patient_id"].fillna("").tolist() == ["two eyes", "two eyes", "one eye", "", "one eye"]
    assert all(path.read_bytes() == content for path, content in reports.items())
    assert len(list(out.glob("*.dcm"))) == len(reports) + 1
    assert all(pydicom.dcmread(path).PatientName == "Synthétic^Phantom" for path in (out / "referrals").iterdir())


def test_a_folder_that_cannot_be_continued_is_refused(clinic, tmp_path):
    model, negative, _ = clinic
    photograph(tmp_path, negative, "p", "L")
    deploy(tmp_path, model)
    record = json.loads((tmp_path / "out" / "deploy.json").read_text())
    for name, content, message in (
        ("deploy.json", json.dumps(record | {"format_version": 99}), "newer"),
        ("deploy.json", None, "lost its deploy.json"),
        ("deploy.sqlite", None, "has lost its"),
        ("deploy.sqlite", "text " * 99, "damaged"),
    ):
        copy = shutil.copytree(tmp_path / "out", tmp_path / message)
        (copy / name).write_text(content) if content else (copy / name).unlink()
        with pytest.raises(InputError, match=message):
            Deployment(copy, model)
