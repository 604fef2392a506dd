"""One answer for each visit, and the folder that holds it."""

import copy
import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pydicom
import pytest
from dicom_files import code, ophthalmic, save
from hospital import chain, predecessors
from hypothesis import given
from hypothesis import strategies as st
from test_deploy import assert_valid, comments, hd  # It skips without MONAI Deploy.

from fas_monai import InputError
from fas_monai.deploy import answering, codes, folder, tables
from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.instances import Reader, score
from fas_monai.deploy.ledger import LEDGER, Ledger, connected, transaction
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.referrals import answer_for
from fas_monai.deploy.schema import DeployedModel, LedgerImage, Visit
from fas_monai.runs.decisions.visits import answer_of, judge
from fas_monai.runs.outcome import Outcome
from tests.clinic import recommendation, retaken
from tests.screened import screened

EYES = {"L": "left", "R": "right", "B": "both", "?": "unknown"}


def answer_to(results, threshold=0.5, fields=None):
    """Each result is an eye's letter, a probability or None for an ungradable image, and perhaps a named field."""
    images = [
        LedgerImage(
            str(i),
            "",
            "",
            "",
            "",
            str(i),
            EYES[eye],
            "",
            "",
            "ungradable" if p is None else "ok",
            p,
            "",
            field="".join(field),
        )
        for i, (eye, p, *field) in enumerate(results)
    ]
    ((visit, images, _, model),) = screened(images, DeployedModel("m", "1", threshold, fields=fields))
    return answer_for(visit, images, {model.key: model}, {})


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([("L", 0.1), ("R", 0.2)], ("negative", "negative", "no referral")),
        ([("L", 0.1), ("R", 0.5)], ("negative", "positive", "refer")),
        ([("L", 0.9)], ("positive", "missing", "refer")),
        ([("L", None), ("R", 0.9)], ("ungradable", "positive", "refer")),
        ([("L", 0.1), ("L", 0.1)], ("negative", "missing", "retake")),
        ([("L", 0.1), ("R", None)], ("negative", "ungradable", "retake")),
        ([("L", 0.1), ("R", None), ("R", 0.1)], ("negative", "ungradable", "retake")),
        ([("L", 0.1), ("R", None), ("R", 0.1), ("R", 0.1)], ("negative", "negative", "no referral")),
        ([("L", 0.1), ("R", None, "macula"), ("R", 0.1), ("R", 0.1)], ("negative", "ungradable", "retake")),
        ([("L", 0.1), ("R", None, "macula"), ("R", 0.1, "macula")], ("negative", "negative", "no referral")),
        ([("L", 0.1), ("R", None), ("R", 0.1, "disc"), ("R", 0.1, "disc")], ("negative", "ungradable", "retake")),
        (
            [("L", 0.1), ("R", None, "macula"), ("R", 0.6, "disc"), ("R", 0.1, "disc")],
            ("negative", "positive", "refer"),
        ),
        ([("L", 0.1), ("R", 0.6), ("R", 0.2)], ("negative", "positive", "refer")),
        ([("L", 0.1), ("?", 0.1)], ("negative", "missing", "retake")),
        ([("?", 0.1), ("B", 0.1)], ("missing", "missing", "retake")),
        ([("L", 0.1), ("R", 0.1), ("?", 0.6), ("?", 0.1)], ("negative", "negative", "refer")),
    ],
)
def test_the_rule(results, expected):
    answer = answer_to(results)
    assert (*(eye.state for eye in answer.eyes), answer.referral) == expected


@given(
    st.lists(st.tuples(st.sampled_from("LRB?"), st.none() | st.floats(0, 1)), min_size=1, max_size=8),
    st.floats(0, 1),
    st.none() | st.integers(1, 3),
)
def test_the_answer_is_the_audits_and_sends_nobody_home_without_a_gradable_image_of_each_eye(
    results, threshold, fields
):
    answer, sides = answer_to(results, threshold, fields), np.array([EYES[eye] for eye, _ in results])
    decisions = np.array([np.nan if p is None else p >= threshold for _, p in results], float)
    assert answer.referral == answer_of(judge(np.zeros(len(sides), int), sides, decisions, fields).patient[0])
    assert answer.referral == answer_to(results[::-1], threshold, fields).referral
    assert answer.referral != "no referral" or {"left", "right"} <= set(sides[decisions == 0])
    assert ("eye again: " in " ".join(answer.advice)) == (answer.referral == "retake")


@pytest.mark.parametrize(("decision", "expected"), [(0, "retake"), (1, "refer")])
def test_scoring_the_positive_image_again_never_lets_the_earlier_model_clear_the_patient(decision, expected):
    before = answer_to([("L", 0.1), ("R", 0.1), ("R", 0.9)])
    *others, positive = before.images
    new = before.model._replace(version="2")
    images = [*others, positive._replace(model=new.key, decision=decision)]
    after = answer_for(Visit.of("", "", ""), images, {model.key: model for model in (before.model, new)}, {})
    assert (before.referral, after.referral, after.model) == ("refer", expected, new)


@pytest.fixture(scope="module")
def clinic(exported, pictures, tmp_path_factory):
    """A model, and the pixels of an image that it finds negative and of one that it finds positive."""
    root, model = tmp_path_factory.mktemp("clinic"), ExportedModel(exported)
    pixels = [np.load(pictures.parent / name) for name in pd.read_csv(pictures)["image"][::40]]
    for i, own in enumerate(pixels):
        save(ophthalmic(own), root / str(i))
    scores = [instance.probability for instance in scored(root, model)]
    model.rule = model.rule.with_threshold((min(scores) + max(scores)) / 2)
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


def photograph(root, pixels, patient, eye, study=None, is_retaken=True, **changes):
    pixels = retaken(pixels, patient, eye) if is_retaken and pixels.any() else pixels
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
    assert " ".join(rows) == "study_uid date left right referral note known_by visit_key model threshold"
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


def test_more_visits_than_one_transaction_takes_are_all_answered(clinic, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "_VISITS_AT_ONCE", 1)
    for patient in "pqr":
        photograph(tmp_path, clinic[1], patient, "L")
    assert deploy(tmp_path, clinic[0])["referral"].tolist() == ["retake"] * 3


def test_a_later_image_updates_the_answer(clinic, tmp_path):
    (model, negative, positive), out = clinic, tmp_path / "out"
    left = photograph(tmp_path, negative, "007", "L")
    rows, first = deploy(tmp_path, model), visit_reports(out / "referrals")["007"]
    assert rows["referral"].tolist() == ["retake"]
    (tmp_path / "in" / left).unlink()
    right = photograph(tmp_path, positive, "007", "R")
    for _ in range(2):
        assert deploy(tmp_path, model)["referral"].to_dict() == {"007": "refer"}
        (second,) = map(hd.sr.srread, (out / "referrals").iterdir())
        assert groups(second)[0] == ("Refer", {left, right}) and second.InstanceNumber == 2
        assert first.SOPInstanceUID in str(second.PredecessorDocumentsSequence[0])
        assert (
            len(moved := {path.stem for path in (out / "superseded").iterdir()}) == 2 and first.SOPInstanceUID in moved
        )
    assert_valid(out / "referrals")


def test_an_image_whose_eye_was_corrected_counts_for_that_eye_alone(clinic, tmp_path):
    model, negative, _ = clinic
    name = photograph(tmp_path, negative, "p", "L", is_retaken=False)
    deploy(tmp_path, model)
    photograph(tmp_path, negative, "p", "R", is_retaken=False, SOPInstanceUID=name)
    assert deploy(tmp_path, model).loc["p", ["left", "right"]].tolist() == ["missing", "negative"]
    assert pd.read_csv(tmp_path / "out" / "results.csv")["eye"].tolist() == ["left", "right"]
    (tmp_path / "in" / name).write_bytes((tmp_path / "in" / name).read_bytes()[:-999])
    assert deploy(tmp_path, model).loc["p", "right"] == "negative"  # A damaged copy withdraws nothing.


def anew(root, model, *photographs):
    """One run over just these. Each has its pixels, patient, eye and SOP Instance UID, and any other attributes."""
    shutil.rmtree(root / "in", ignore_errors=True)
    for i, (pixels, patient, eye, uid, *changes) in enumerate(photographs):
        who = {"PatientID": patient, "ImageLaterality": eye, "SOPInstanceUID": uid}
        who |= {"StudyInstanceUID": "1.2", "SeriesInstanceUID": "1.3"}
        save(ophthalmic(retaken(pixels, uid), **who | dict(*changes)), root / "in" / f"IM{i}")
    return deploy(root, model)


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.dcm")}


def image_rows(root):
    return pd.read_csv(root / "out" / "results.csv", dtype=str, keep_default_na=False)


def test_other_pixels_under_a_known_uid_can_refer_and_never_withdraw_a_referral(clinic, tmp_path):
    model, negative, positive = clinic
    for patient, first, second in (("p", positive, negative), ("q", negative, positive)):
        root = tmp_path / patient
        anew(root, model, (first, patient, "L", "1.1"), (negative, patient, "R", "1.2"))
        for _ in range(2):
            row = anew(root, model, (second, patient, "L", "1.1", {"StudyDate": "20250505"})).loc[patient]
            assert row[["referral", "date"]].tolist() == ["refer", "2024-01-01"] and "other pixels: 1" in row["note"]
            assert row["left"] == ("positive" if first is positive else "negative")
            assert len(list((root / "out").glob("*.dcm"))) == len(image_rows(root)) == 3
    assert_valid(root / "out" / "referrals")


def test_other_pixels_that_get_no_score_send_nobody_home(clinic, tmp_path):
    model, negative, positive = clinic
    eyes = (negative, "p", "L", "1.1"), (negative, "p", "R", "1.2")
    anew(tmp_path, model, *eyes)
    assert anew(tmp_path, model, *eyes, (positive, "p", "L", "1.1"))["referral"].tolist() == ["retake"]


def test_a_later_study_with_the_same_uids_is_a_visit_of_its_own(clinic, tmp_path):
    (model, negative, positive), later = clinic, {"StudyInstanceUID": "1.7"}
    later |= {"StudyDate": "20240202"}
    first, second = (positive, "p", "L", "1.1"), (negative, "p", "L", "1.1", later)
    before, reports = anew(tmp_path, model, first), stored(tmp_path / "out")
    rows = anew(tmp_path, model, second, (negative, "p", "R", "1.2", later))
    assert rows[:1].equals(before) and reports.items() <= stored(tmp_path / "out").items()
    assert rows["referral"].tolist() == ["refer", "no referral"] and "check the camera" in rows["note"].iloc[1]
    rows = anew(tmp_path / "one run", model, first, second)
    assert rows["referral"].tolist() == ["retake", "retake"] and rows["study_uid"].tolist() == ["1.2", "1.7"]


@pytest.mark.parametrize(
    ("patient", "keyword", "values"),
    [
        ("", "PatientName", ["A^B", "C^D"]),
        ("", "PatientBirthDate", ["19500101", "19600101"]),
        ("7", "IssuerOfPatientID", ["North", "South"]),
    ],
)
def test_two_people_in_one_study_are_two_visits(patient, keyword, values, clinic, tmp_path):
    model, negative, _ = clinic
    people = [(negative, patient, "LR"[i], f"1.{i}", {keyword: value}) for i, value in enumerate(values)]
    for _ in range(2):
        rows = anew(tmp_path, model, *people)
        assert rows["referral"].tolist() == ["retake"] * 2 and all(map(str.__contains__, rows["known_by"], values))
    assert sorted(str(pydicom.dcmread(path).get(keyword)) for path in stored(tmp_path / "out" / "referrals")) == values


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 192", "王^小东\u3000علی\u200cپور"),
        ("ISO_IR 144", "Иванов^Пётр"),
        ("ISO_IR 101", "Dvořák^Łucja"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう"),
    ],
)
def test_all_reports_have_the_images_text_in_any_script(character_set, name, clinic, tmp_path):
    model, negative, _ = clinic
    words = name.rpartition("^")[2]
    texts = dict.fromkeys(("PatientID", "IssuerOfPatientID", "StudyDescription", "AccessionNumber", "StudyID"), words)
    texts |= {"PatientName": name, "ReferringPhysicianName": name}
    anew(tmp_path, model, (negative, "p", "L", "1.1", texts | {"SpecificCharacterSet": character_set}))
    reports = map(pydicom.dcmread, stored(tmp_path / "out"))
    assert [{keyword: str(report.get(keyword)) for keyword in texts} for report in reports] == [texts] * 3


def test_a_corrected_id_moves_the_image_and_both_visits_say_so(clinic, tmp_path):
    model, negative, positive = clinic
    anew(tmp_path, model, (positive, "007", "L", "1.1"), (negative, "007", "R", "1.2"))
    rows, reports = anew(tmp_path, model, (positive, "7", "L", "1.1")), visit_reports(tmp_path / "out" / "referrals")
    assert rows["referral"].to_dict() == {"007": "retake", "7": "refer"}
    assert all("another patient" in text for text in (*rows["note"], *map(comments, reports.values())))
    assert image_rows(tmp_path)["patient_id"].tolist() == ["007", "007", "7"]
    rows, out = anew(tmp_path, model, (negative, "7", "R", "1.2")), tmp_path / "out"
    assert rows["referral"].to_dict() == {"007": "withdrawn", "7": "refer"}
    left_behind = [pydicom.dcmread(path) for path in stored(out) if path.parent.name != "superseded"]
    assert [recommendation(report) for report in left_behind if report.PatientID == "007"] == ["withdrawn"] * 4
    assert_valid(out), assert_valid(out / "referrals"), assert_valid(out / "pdf", "EncapsulatedPDF")


def test_each_correction_has_new_reports_that_name_the_earlier_ones_and_wait_to_be_sent(clinic, tmp_path):
    (model, negative, _), out = clinic, tmp_path / "out"
    states = [("L", "A^B", "01"), ("R", "A^B", "01"), ("L", "A^B", "01"), ("L", "C^D", "01"), ("L", "C^D", "02")]
    last = set()
    for count, (eye, name, day) in enumerate(states, 1):
        for _ in range(2):
            changes = {"PatientName": name, "StudyDate": f"202401{day}"}
            rows = anew(tmp_path, model, (negative, "p", eye, "1.1", changes))
        image, visit = (pydicom.dcmread(path) for folder in (out, out / "referrals") for path in folder.glob("*.dcm"))
        assert all(str(report.get(keyword)) == changes[keyword] for report in (image, visit) for keyword in changes)
        assert rows["date"].item() == image_rows(tmp_path)["date"].iloc[-1] == f"2024-01-{day}"
        assert predecessors(image) == last and len(image_rows(tmp_path)) == count
        last |= {image.SOPInstanceUID}
        with transaction(out / LEDGER) as ledger:
            due = [report.uid for kind in ("image", "visit") for report in ledger.due(kind)]
        assert due == [image.SOPInstanceUID, visit.SOPInstanceUID]
    reports = list(map(pydicom.dcmread, stored(out)))
    assert len({report.SOPInstanceUID for report in reports}) == len(reports) == 3 * len(states)
    of_visit = [report for report in reports if report.SeriesNumber == 9001]
    assert chain(of_visit)[-1] == visit and not chain([*of_visit, visit])


def test_a_correction_of_one_image_holds_for_its_visit_and_copies_do_not_correct_each_other(clinic, tmp_path):
    model, negative, _ = clinic
    left, right = (negative, "p", "L", "1.1"), (negative, "p", "R", "1.2")
    anew(tmp_path, model, left, right)
    corrected = left, (*left, {"PatientName": "New^Name", "StudyDate": "20240202"}), right
    row, reports = anew(tmp_path, model, *corrected).loc["p"], stored(tmp_path / "out")
    report = visit_reports(tmp_path / "out" / "referrals")["p"]
    assert (report.PatientName, str(report.StudyDate), row["date"]) == ("New^Name", "20240202", "2024-02-02")
    assert "differ in the name" in row["note"] and "differ in the study date" in row["note"]
    anew(tmp_path, model, *corrected)
    assert stored(tmp_path / "out") == reports


def test_ids_that_a_spreadsheet_changed_double_no_row(clinic, tmp_path):
    model, negative, _ = clinic
    people = [(negative, patient, "L", f"1.{i}") for i, patient in enumerate(["007", "008", "7", "1234567890123456"])]
    before = anew(tmp_path, model, *people)
    for name in ("referrals.csv", "results.csv"):
        table = pd.read_csv(tmp_path / "out" / name)
        table.assign(patient_id=table["patient_id"].map("{:G}".format)).to_csv(tmp_path / "out" / name, index=False)
    assert anew(tmp_path, model, *people).equals(before) and len(image_rows(tmp_path)) == 4


@pytest.mark.parametrize("lacking", ["SeriesInstanceUID", "SOPInstanceUID"])
def test_a_photograph_that_no_report_can_cite_still_counts_for_its_visit(lacking, clinic, tmp_path):
    model, negative, _ = clinic
    photograph(tmp_path, negative, "p", "L", study="1.2")
    for patient in "pq":
        path = save(ophthalmic(negative, PatientID=patient, StudyInstanceUID="1.2"), tmp_path / "in" / patient)
        delattr(data := pydicom.dcmread(path), lacking)
        data.save_as(path)
    for _ in range(2):
        rows = deploy(tmp_path, model)
        assert rows[["right", "referral"]].to_numpy().tolist() == [["ungradable", "retake"]] * 2
        assert rows["note"].str.contains("refused: 1").all()
    assert ["refused: 1" in comments(one) for one in visit_reports(tmp_path / "out" / "referrals").values()] == [
        True
    ] * 2
    assert_valid(tmp_path / "out" / "referrals")


@pytest.mark.parametrize(
    "step",
    [
        (folder, "add_result"),
        (Ledger, "unfiled"),
        (Ledger, "mark_filed"),
        (Ledger, "close_visit"),
        (tables, "TableState"),
    ],
    ids=lambda step: step[1],
)
def test_a_stop_at_any_step_neither_loses_nor_doubles_a_result(step, clinic, tmp_path, monkeypatch):
    (model, negative, positive), out = clinic, tmp_path / "out"
    photograph(tmp_path, negative, "p", "L")
    deploy(tmp_path, model)
    photograph(tmp_path, positive, "p", "R")
    deployment = Deployment(out, model)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(*step, lambda *_, **__: 1 / 0)
        deployment.add(scored(tmp_path / "in", model))
        list(deployment.answer_visits())
        deployment.write_tables()
    assert deploy(tmp_path, model)["referral"].tolist() == ["refer"] and len(pd.read_csv(out / "results.csv")) == 2
    assert [len(list((out / name).glob("*.dcm"))) for name in ("", "referrals", "pdf", "superseded")] == [2, 1, 1, 2]
    assert not list(out.glob("*edited*"))


def test_a_header_that_no_report_can_take_does_not_leave_the_old_answer_standing(clinic, tmp_path, monkeypatch):
    def fussy(report, number, answer, earlier, make=answering.visit_report):
        assert "StudyID" not in answer.header
        return make(report, number, answer, earlier)

    model, negative, positive = clinic
    anew(tmp_path, model, (negative, "p", "L", "1.1"))
    monkeypatch.setattr(answering, "visit_report", fussy)
    anew(tmp_path, model, (positive, "p", "R", "1.2"))
    assert recommendation(visit_reports(tmp_path / "out" / "referrals")["p"]) == "refer"


def test_a_new_threshold_scores_again_and_a_model_for_another_purpose_is_refused(clinic, tmp_path):
    (model, negative, _), lower = clinic, copy.copy(clinic[0])
    lower.rule, eyes = model.rule.with_threshold(0), [(negative, "p", eye, f"1.{i}") for i, eye in enumerate("LR")]
    anew(tmp_path, model, *eyes)
    for _ in range(2):
        assert anew(tmp_path, lower, *eyes).loc["p", ["referral", "threshold"]].tolist() == ["refer", "0.0"]
        assert image_rows(tmp_path)["decision"].tolist() == ["0", "0", "1", "1"]
    assert predecessors(visit_reports(tmp_path / "out" / "referrals")["p"])
    lower.outcome = replace(model.outcome, finding={"name": "glaucoma", "code": "23986001", "scheme": "SCT"})
    with pytest.raises(InputError, match="a model that detects diabetic retinopathy"):
        Deployment(tmp_path / "out", lower)


def test_a_new_visit_reads_no_table_of_the_ledger_whole_and_rewrites_no_file(clinic, tmp_path, monkeypatch):
    model, negative, _ = clinic
    anew(tmp_path, model, (negative, "p", "L", "1.1"))
    deployment, queries = Deployment(tmp_path / "out", model), set()
    files = [path.stat().st_ino for path in (deployment.results, deployment.referrals)]
    for eye in "LR":
        photograph(tmp_path / "next", negative, "q", eye)
    with monkeypatch.context() as patch:
        patch.setattr(
            Ledger,
            "__init__",
            lambda self, link, start=Ledger.__init__: start(self, link) or link.set_trace_callback(queries.add),
        )
        deployment.add(scored(tmp_path / "next" / "in", model))
        assert list(deployment.answer_visits()) == ["no referral"]
        deployment.write_tables()
    with connected(deployment.ledger) as connection:
        steps = {step[-1] for query in queries for step in connection.execute(f"EXPLAIN QUERY PLAN {query}")}
    assert {step.split()[1] for step in steps if step.startswith("SCAN")} == {"models", "contents", "CONSTANT"}
    assert [path.stat().st_ino for path in (deployment.results, deployment.referrals)] == files
    assert len(image_rows(tmp_path)) == 3


@pytest.mark.parametrize(
    ("name", "column", "released"),
    [
        ("retinopathy", "grade", "retinopathy of grade 2, 3 or 4"),
        ("diabetic retinopathy " * 3 + "(DR)", "grade", "grade 2, 3 or 4: " + "diabetic retinopathy " * 3 + "(DR) of "),
        (None, "g" * 70, "g" * 70 + " 2, 3 or 4"),
    ],
)
def test_a_question_keeps_its_released_code_and_a_long_name_gives_way_to_the_grades(name, column, released):
    outcome = Outcome(name and {"name": name, "code": None}, column, ["2", "3", "4"], is_graded=True)
    model = DeployedModel("m", "1", 0.5, finding=outcome.finding, title=outcome.title, label_rule=outcome.rule)
    question = codes.question(model)
    assert question.value == hashlib.sha256(released.casefold().encode()).hexdigest()[:12].upper()
    assert question.meaning == released[:64].strip()
