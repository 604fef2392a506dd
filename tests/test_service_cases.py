"""What happens at a clinic, through `fas-monai serve` on loopback. The images are synthetic."""

import io
import socket
import stat
import subprocess
import time
from functools import partial

import pytest
import torch
from conftest import FORKS
from dicom_files import code, ophthalmic, save
from hospital import cited, predecessors, program, until
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from test_deploy import assert_valid, comments  # It skips without MONAI Deploy.
from test_referrals import clinic  # noqa: F401

from fas_monai.runs.predictor import Predictor
from tests.clinic import PHOTOGRAPH, Archive, Service, calling, photograph, recommendation, table

# ruff: noqa: F811 - `clinic` is a fixture.

pytestmark = pytest.mark.filterwarnings("ignore:Invalid value", "ignore:The value length")


@pytest.fixture(scope="module")
def start(exported, clinic):
    def started(out, *flags, **more):
        return Service(FORKS, exported, out, "--threshold", clinic[0].rule.threshold, *flags, **more)

    return started


@pytest.fixture(scope="module")
def running(start, tmp_path_factory):
    with (
        Archive() as archive,
        start(tmp_path_factory.mktemp("served") / "out", "--forward", archive.address) as service,
    ):
        yield service, archive


@pytest.fixture
def service(running):
    yield running[0]
    assert running[0].process.is_alive() and "Traceback" not in running[0].log and "SECRET" not in running[0].log


@pytest.fixture
def archive(running):
    yield running[1]
    running[1].status = lambda report: 0


@pytest.fixture
def eyes(clinic):
    """Both eyes of a healthy patient."""
    return lambda patient, name=None, **changes: [
        photograph(clinic[1], patient, eye, name and name + eye, **changes) for eye in "LR"
    ]


def field(meaning):
    return {"RelativeImagePositionCodeSequence": code(meaning[:6], "99LOCAL", meaning)}


def storescu(service, paths, *flags):
    if not program("storescu"):
        pytest.skip("dcmtk is not installed.")
    words = [program("storescu"), *flags, "127.0.0.1", str(service.port), *paths]
    return subprocess.run(words, capture_output=True, text=True)


def test_the_worst_image_decides(service, archive, clinic, eyes):
    _, negative, positive = clinic
    service.send(*eyes(1), photograph(positive, 1, "L", "worse"), photograph(negative, 1, "L", "third"))
    assert service.answer(1, "refer")["left"] == "positive"
    until(lambda: archive.answers(1)[-1:] == archive.answers(1, 9002)[-1:] == ["refer"])


def test_an_ungradable_field_needs_a_retake_of_that_field(service, archive, clinic, eyes):
    negative = clinic[1]
    dark = photograph(negative // 12, 2, "L", "dark", **field("Macula centered"))
    service.send(dark, *eyes(2, **field("Disc centered")), photograph(negative, 2, "L", "nasal", **field("Nasal")))
    note = service.answer(2, "retake")["note"]
    assert note.startswith("Take the left eye again: an image of the field 'macula centered' is ungradable (")
    assert "right" not in note and "refer the patient" in note
    until(lambda: archive.answers(2) and "Take the left eye again" in comments(archive.of(2)[-1]))
    service.send(photograph(negative, 2, "L", "macula", **field("Macula centered")))
    service.answer(2, "no referral")


def test_the_same_pixels_clear_no_second_eye_and_no_second_patient(service, archive, eyes):
    left, right = eyes(3)
    right.PixelData = left.PixelData
    service.send(left, right, *eyes(4))
    assert "same pixels as one of the other eye" in service.answer(3, "retake")["note"]
    service.answer(4, "no referral")
    copy, right = eyes(5)
    copy.PixelData = eyes(4)[0].PixelData
    service.send(copy, right)
    for patient in (4, 5):
        note = service.answer(patient, "retake")["note"]
        assert "Take the left eye again: an image has the same pixels as one of another patient." in note
    until(lambda: archive.answers(4)[-1:] == ["retake"])


def test_studies_of_one_day_and_device_are_one_visit(service, archive, eyes):
    def apart(patient, **changes):
        left, right = eyes(patient)
        right.update({"StudyInstanceUID": f"1.2.{patient}.1"} | changes)
        return left, right

    others = {7: {"StudyDate": "20240102"}, 8: {"Manufacturer": "Other"}, 9: {"PatientName": "Other^Person"}}
    service.send(*apart(6), *(image for patient, changes in others.items() for image in apart(patient, **changes)))
    assert service.answer(6, "no referral")["study_uid"] == "1.2.6"
    until(lambda: all([row["referral"] for row in service.rows(patient)] == ["retake"] * 2 for patient in others))
    until(lambda: archive.answers(6)[-1:] == ["no referral"])
    assert cited(archive.of(6)[-1]) == {image.SOPInstanceUID for image in eyes(6)}
    service.send(apart(6, StudyDate="20240303")[1])  # Its date is corrected, and it leaves the visit.
    until(lambda: [row["referral"] for row in service.rows(6)] == ["retake"] * 2)


def test_a_report_that_no_longer_holds_is_not_sent_and_one_that_was_sent_is_withdrawn(service, archive, eyes):
    archive.stop()
    service.send(*eyes(10, "moves"))
    service.answer(10, "no referral")
    service.send(*eyes(11, "moves"))
    archive.start()  # The correction is confirmed, and may not have been scored yet.
    until(
        lambda: archive.answers(11) == archive.answers(11, 9002) == ["no referral"] and len(archive.of(11, 9000)) == 2
    )
    service.answer(10, "withdrawn")
    service.send(*eyes(12, "moves"))
    for series in (9001, 9002):
        until(lambda series=series: archive.answers(11, series) == ["no referral", "withdrawn"])
    until(lambda: archive.answers(11, 9000) == [None, None, "withdrawn", "withdrawn"] and archive.answers(12))
    for series, count in ((9000, 2), (9001, 1)):
        reports = archive.of(11, series)
        assert set().union(*map(predecessors, reports[count:])) == {one.SOPInstanceUID for one in reports[:count]}
    assert not [report for report in archive.offered if report.PatientID == "SECRET10"]


def test_a_retake_that_the_archive_refused_never_follows_its_successor(service, archive, eyes):
    archive.status = lambda report: 0xA700 if recommendation(report) == "retake" else 0
    service.send(eyes(13)[0], *eyes(14))
    until(lambda: archive.answers(14) and "refuses it with A700" in service.log)  # It holds up no other.
    service.send(eyes(13)[1])
    until(lambda: archive.answers(13) and archive.answers(13, 9002))
    archive.status = lambda report: 0
    time.sleep(2.5)  # Longer than the pause after a refusal.
    assert archive.answers(13) == archive.answers(13, 9002) == ["no referral"]


def test_warnings_are_logged_and_a_duplicate_is_delivered(service, archive, eyes):
    statuses = {9000: 0xB000, 9001: 0xB007, 9002: 0x0111}
    archive.status = lambda report: statuses[report.SeriesNumber]
    service.send(*eyes(15))
    until(lambda: all(said in service.log for said in ("warning (B000)", "warning (B007)", "had it already (0111)")))
    time.sleep(2.5)
    assert sum(report.PatientID == "SECRET15" for report in archive.offered) == 4


def test_the_archive_gets_the_class_of_sr_that_it_takes_and_the_log_names_what_it_does_not(start, eyes, tmp_path):
    with Archive([uid.CTImageStorage]) as archive, start(tmp_path / "out", "--forward", archive.address) as service:
        service.send(eyes(1)[0])
        service.answer(1, "retake")
        until(lambda: "does not accept Comprehensive 3D SR Storage or Comprehensive SR Storage or Enh" in service.log)
        for sop_class, images in ((uid.EnhancedSRStorage, eyes(1)[1:]), (uid.ComprehensiveSRStorage, eyes(2))):
            archive.classes, archive.stored = [sop_class], []
            archive.start()
            service.send(*images)
            until(lambda: "no referral" in map(recommendation, archive.stored))
            for report in archive.stored:
                assert report.SOPClassUID == sop_class
                report.file_meta = images[0].file_meta
                save(report, tmp_path / sop_class / f"{report.SOPInstanceUID}.dcm")
        assert service.log.count("does not accept Encapsulated PDF") == 1
        archive.classes = [uid.EncapsulatedPDFStorage]
        archive.start()
        until(lambda: archive.answers(1, 9002) == archive.answers(2, 9002) == ["no referral"])
    assert_valid(tmp_path / uid.EnhancedSRStorage, "EnhancedSR")
    assert_valid(tmp_path / uid.ComprehensiveSRStorage, "ComprehensiveSR")


def test_a_control_character_in_the_header_is_a_refused_row(service, eyes):
    service.send(eyes(16, Modality="OP\0x")[0], *eyes(17))
    service.answer(17, "no referral")
    (row,) = until(lambda: service.rows(16, "results.csv"))
    assert row["status"] == "refused" and "wrong modality" in row["note"]
    assert b"\0" not in (service.out / "results.csv").read_bytes()


def test_a_table_that_the_user_saves_moves_or_remarks_on_is_written_again_from_the_ledger(service, eyes):
    service.send(*eyes(18))
    service.answer(18, "no referral")
    paths = [service.out / name for name in ("results.csv", "referrals.csv")]
    until(lambda: len(service.rows(18, "results.csv")) == 2)
    opened = [table(path) for path in paths]
    service.send(*eyes(19))
    service.answer(19, "no referral")
    until(lambda: len(service.rows(19, "results.csv")) == 2)
    for path, rows in zip(paths, opened, strict=True):
        whole = path.read_bytes()
        versions = [rows.assign(seen="Dr X").to_csv(sep=";").encode(), whole + b'"Call her, please\n', None]
        for number, version in enumerate(versions, 1):
            path.write_bytes(version) if version else path.rename(path.with_name("moved"))
            until(lambda path=path, whole=whole: _content(path) == whole)
            assert _content(path.with_name(f"{path.stem}.edited-{number}.csv")) == version


def _content(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def test_files_are_private_and_keep_the_mode_that_the_user_gives_them(service, eyes):
    def modes(paths):
        return {stat.S_IMODE(path.stat().st_mode) for path in paths}

    service.send(eyes(20)[0])
    service.answer(20, "retake")
    tables = [service.out / "results.csv", service.out / "referrals.csv"]
    assert modes([*tables, service.out / "deploy.sqlite", *service.out.rglob("2.25.*.dcm")]) == {0o600}
    assert modes([service.out]) == {0o700}
    for path in tables:
        path.chmod(0o640)
    service.send(eyes(20)[1])
    service.answer(20, "no referral")
    assert modes(tables) == {0o640}


def test_an_added_issuer_leaves_one_visit_with_its_answer(service, archive, eyes):
    service.send(*eyes(21))
    key = service.answer(21, "no referral")["visit_key"]
    for image in eyes(21, IssuerOfPatientID="North"):
        service.send(image)
        until(lambda: [row["known_by"] for row in service.rows(21)] == ["North"])
        assert service.answer(21, "no referral")["visit_key"] == key
    until(lambda: archive.of(21) and archive.of(21)[-1].get("IssuerOfPatientID") == "North")
    assert set(archive.answers(21)) == {"no referral"}


def test_a_uid_that_is_too_long_costs_that_image_alone(service, eyes, tmp_path, monkeypatch):
    paths = [
        save(image, tmp_path / str(i))
        for i, image in enumerate([eyes(22, SOPInstanceUID="1." * 34 + "1")[0], *eyes(23)])
    ]
    assert storescu(service, paths).returncode == 0
    service.answer(23, "no referral")
    assert "over 64 characters" in service.answer(22, "retake")["note"] and "B007: its SOP Instance UID" in service.log
    monkeypatch.setitem(pytest.importorskip("pynetdicom._config").VALIDATORS, "UI", lambda _: (True, ""))
    monkeypatch.setattr("pynetdicom.dimse_primitives.validate_uid", lambda _: True, raising=False)
    with calling(service.port) as link:  # This sender does not cut the UID in its request.
        assert [link.send_c_store(path).Status for path in paths[:2]] == [0xB007, 0]


def test_a_title_may_be_padded_with_nul_and_each_failed_call_is_logged(service, monkeypatch):
    send = socket.socket.send
    with monkeypatch.context() as patch:
        patch.setattr(
            socket.socket,
            "send",
            lambda self, data: send(self, bytes(data).replace(b"NUL" + b" " * 13, b"NUL" + b"\0" * 13)),
        )
        with calling(service.port, "NUL") as link:
            assert link.send_c_echo().Status == 0
            link.abort()
    until(lambda: "The association of 'NUL' at 127.0.0.1 was aborted" in service.log)
    with socket.create_connection(("127.0.0.1", service.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
    until(lambda: "ended without a valid request" in service.log)
    from pynetdicom import AE

    camera = AE("VIDEO")
    camera.add_requested_context(PHOTOGRAPH, uid.MPEG2MPML)
    assert not camera.associate("127.0.0.1", service.port).is_established
    until(lambda: "Rejected every context from 'VIDEO'" in service.log)


def test_other_objects_are_taken_and_dropped_with_a_count(service, eyes, tmp_path):
    left, right = eyes(24)
    document = eyes(24, "pdf", SOPClassUID=uid.EncapsulatedPDFStorage, Modality="DOC")[0]
    done = storescu(service, [save(image, tmp_path / str(i)) for i, image in enumerate([left, document, right])])
    assert done.returncode == 0, done.stderr
    service.answer(24, "no referral")
    assert "dropped: 1 Encapsulated PDF Storage" in service.log and len(service.rows(24, "results.csv")) == 2


def test_what_could_not_be_decoded_or_would_not_fit_is_turned_away_at_once(service, clinic):
    with calling(service.port, syntax=uid.JPEGExtended12Bit) as link:
        assert [context.abstract_syntax for context in link.rejected_contexts] == [PHOTOGRAPH]
    until(lambda: "as 'JPEG Extended" in service.log)
    huge, stream = ophthalmic(clinic[1]), io.BytesIO()
    Image.new("L", (12_000, 12_000)).save(stream, "JPEG")
    huge.PixelData, huge.file_meta.TransferSyntaxUID = encapsulate([stream.getvalue()]), uid.JPEGBaseline8Bit
    huge.Rows = huge.Columns = 12_000
    with calling(service.port, syntax=uid.JPEGBaseline8Bit) as link:
        answer = link.send_c_store(huge)
    assert answer.Status == 0xA700 and "decompressed" in answer.ErrorComment


def _short_of_memory(flag):
    def score(*arguments, original=Predictor.score, **options):
        if flag.exists():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return original(*arguments, **options)

    Predictor.score = score


def test_a_machine_that_is_out_of_memory_blames_no_image(start, eyes, tmp_path):
    (flag := tmp_path / "full").touch()
    with start(tmp_path / "out", "--device", "cpu", prepare=partial(_short_of_memory, flag)) as service:
        service.send(*eyes(1))
        until(lambda: service.log.count("out of memory") > 5)
        assert {path.stem[-2:] for path in (service.out / "incoming").glob("*.dcm")} <= {"-0", "-1"}
        flag.unlink()
        service.answer(1, "no referral")
        until(lambda: not list((service.out / "incoming").glob("[0-9]*")))


def _with_a_clock_that_goes_back(flag):
    time.time = lambda now=time.time: now() - 3600 * flag.exists()


def test_a_clock_that_goes_back_holds_up_no_answer(start, clinic, tmp_path):
    flag = tmp_path / "winter"
    with start(tmp_path / "out", "--wait", 3, prepare=partial(_with_a_clock_that_goes_back, flag)) as service:
        service.send(photograph(clinic[2], 1, "L"))
        until(lambda: service.rows(1, "results.csv"))
        flag.touch()
        service.answer(1, "refer")


def _scoring_stops_at(flag):
    from fas_monai.deploy.serve.worker import Worker

    Worker._score_next = lambda self, score=Worker._score_next: not flag.exists() and score(self)
    Worker._answer_visits = lambda self, answer=Worker._answer_visits: flag.with_name("held").exists() or answer(self)


def test_a_new_model_goes_on_with_what_waits(start, trained, clinic, eyes, command, tmp_path):
    command("export", trained, "--out", tmp_path / "new", "--name", "Rétine", "--version", "2.0.0")
    flag, out = tmp_path / "stop", tmp_path / "out"
    with Archive(is_up=False) as archive:
        with start(out, "--forward", archive.address, prepare=partial(_scoring_stops_at, flag)) as old:
            old.send(*eyes(1), photograph(clinic[2], 2, "L"))
            old.answer(1, "no referral"), old.answer(2, "refer")
            flag.with_name("held").touch()
            old.send(eyes(3)[0])
            until(lambda: old.rows(3, "results.csv"))
            flag.touch()
            old.send(eyes(3)[1], *eyes(4), eyes(2)[1])
            old.process.kill()
        archive.start()
        flags = "--forward", archive.address, "--threshold", clinic[0].rule.threshold
        with Service(FORKS, tmp_path / "new", out, *flags) as new:
            expected = {1: ("no referral", "1.2.3"), 3: ("no referral", "2.0.0"), 4: ("no referral", "2.0.0")}
            until(lambda: "another model scored" in new.rows(2)[0]["note"])
            for patient, (referral, version) in (expected | {2: ("refer", "1.2.3")}).items():
                assert new.answer(patient, referral)["model"].startswith(f"Rétine {version}+")
                until(lambda patient=patient, referral=referral: archive.answers(patient)[-1:] == [referral])
                assert f"Rétine {version}+" in comments(archive.of(patient)[-1])
            assert "earlier results are by Rétine 1.2.3" in new.log
    assert [row["model"][7:12] for row in new.rows(3, "results.csv")] == ["1.2.3", "2.0.0", "2.0.0"]
    command("monitor", out, "--out", tmp_path / "monitor")
    assert table(tmp_path / "monitor" / "models.csv")[["visits", "is_current"]].values.tolist() == [
        ["2", "False"],
        ["2", "True"],
    ]


def test_fields_says_how_many_images_clear_an_eye(start, eyes, tmp_path):
    with start(tmp_path / "out", "--fields", 2) as service:
        service.send(*eyes(1), eyes(1, "second")[0])
        note = service.answer(1, "retake")["note"]
        assert note.startswith("Take the right eye again: it has gradable images of 1 of the 2 fields")
        service.send(eyes(1, "second")[1])
        service.answer(1, "no referral")
