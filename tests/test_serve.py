"""`fas-monai serve`, with synthetic images and on loopback alone."""

import logging
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from dicom_files import in_stack, ophthalmic, save
from hospital import FORWARD, SERVICE_PORT, Hospital, lacking, until
from pydicom import uid
from test_deploy import as_jpeg, results  # It skips without MONAI Deploy.
from test_referrals import deploy, scored

pytest.importorskip("pynetdicom")

from pynetdicom import evt

from fas_monai import InputError
from fas_monai.deploy import tables
from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.serve import forwarder, inbox, worker
from fas_monai.deploy.serve.command import serve_folder
from fas_monai.deploy.serve.inbox import Inbox
from fas_monai.deploy.serve.listener import listening
from fas_monai.deploy.serve.options import ServeOptions
from fas_monai.deploy.serve.tls import toward_callers
from fas_monai.images.kinds import kind_named
from tests.clinic import Archive, calling, photograph

WORKLIST = "1.2.840.10008.5.1.4.31"


@pytest.fixture(scope="module")
def pixels(pictures):
    return [np.load(pictures.parent / name) for name in pd.read_csv(pictures)["image"][::10]]


@contextmanager
def listener(folder, **flags):
    """The server alone, so that what it takes stays in its inbox."""
    options = ServeOptions(port=0, **flags)
    with listening(
        options, toward_callers(options), kind_named("fundus").sop_classes, Inbox(folder, options.max_backlog)
    ) as port:
        yield port


@contextmanager
def service(bundle, out, caplog, **flags):
    stop, caplog_start = threading.Event(), len(caplog.text)
    with ThreadPoolExecutor(1) as thread, caplog.at_level(logging.INFO, "fas_monai"):
        job = thread.submit(serve_folder, bundle, out, ServeOptions(**{"port": 0, "wait": 0.3} | flags), stop)
        try:
            port = until(lambda: re.search(r"port (\d+)", caplog.text[caplog_start:]) or job.done())
            yield job.result() if job.done() else int(port[1])
        finally:
            stop.set()
        job.result()


def referrals(out):
    path = out / "referrals.csv"
    return pd.read_csv(path, dtype=str) if path.exists() else pd.DataFrame(columns=["left", "right", "referral"])


@pytest.mark.slow
def test_from_storescu_to_orthanc_through_a_kill_and_an_outage(exported, pixels, tmp_path):
    if reason := lacking():
        pytest.skip(reason)
    paths = [save(photograph(own, i // 2, "LR"[i % 2]), tmp_path / "in" / str(i)) for i, own in enumerate(pixels)]
    jpeg = as_jpeg(pixels[0])
    jpeg.PatientID, jpeg.StudyDate = "SECRET9", "SECRET9"  # pydicom would quote this date in a warning.
    paths.append(save(jpeg, tmp_path / "in" / "jpeg"))
    with Hospital(tmp_path) as hospital:
        flags = "--forward", FORWARD, "--wait", 2
        first = hospital.start_service(exported, *flags)
        assert hospital.answers(SERVICE_PORT) and hospital.send(paths[:9]) == paths[:9]
        first.kill()
        first.wait()
        second = hospital.start_service(exported, *flags)
        assert hospital.send(paths[8:], "--propose-jpeg8") == paths[8:]
        until(lambda: len(referrals(hospital.out)) == 7 and "Reports wait" in hospital.log.read_text())
        hospital.start_archive()
        reports = {path.stem for path in hospital.out.rglob("2.25.*.dcm") if path.parent.name != "superseded"}
        until(lambda: sum(map(int, re.findall(r"sent to .*: (\d+)", hospital.log.read_text()))) == len(reports))
        second.send_signal(signal.SIGTERM)
        assert second.wait(60) == 0
        assert sorted(report.SOPInstanceUID for report in hospital.archived()) == sorted(reports)
        assert sum(report.SOPClassUID == uid.EncapsulatedPDFStorage for report in hospital.archived()) == 7
    expected = {own.sop_instance_uid: own.probability for own in scored(tmp_path / "in", ExportedModel(exported))}
    rows = results(hospital.out).set_index("sop_instance_uid")["probability"].astype(float)
    assert len(rows) == len(list(hospital.out.glob("*.dcm"))) == 13 and rows.to_dict() == pytest.approx(
        expected, abs=1e-5
    )
    assert (referrals(hospital.out)[["left", "right"]] == "missing").sum().tolist() == [1, 0]
    assert not list((hospital.out / "incoming").glob("[0-9]*"))
    assert not re.search("(?i)secret|synth.tic\\^|Traceback", hospital.log.read_text())


def test_limits_are_refused_with_their_status_and_nothing_of_them_is_kept(pixels, tmp_path, monkeypatch):
    small, large = photograph(pixels[0], 1, "L"), ophthalmic(np.zeros((2000, 2000), np.uint8))
    held = []
    monkeypatch.setattr(
        evt.Event,
        "encoded_dataset",
        lambda event, original=evt.Event.encoded_dataset, **flags: held.append(original(event, **flags)) or held[-1],
    )
    with listener(tmp_path, max_megabytes=1, max_backlog=2, max_connections=1) as port, calling(port) as link:
        answer = link.send_c_store(large)
        assert answer.Status == 0xA700 and "limit of 1 MB" in answer.ErrorComment and len(held[0]) < 2.2e6
        with monkeypatch.context() as patch:
            patch.setattr(inbox, "RESERVE", 10**18)
            assert "disk" in link.send_c_store(small).ErrorComment
        assert [link.send_c_store(small).Status for _ in range(3)] == [0, 0, 0xA700]
        with calling(port) as other:
            assert other.is_rejected and other.acceptor.primitive.reason_str == "Local limit exceeded"
            assert other.acceptor.primitive.result_str == "Rejected Transient"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_no_value_of_a_header_becomes_a_path_and_other_services_are_turned_away(pixels, tmp_path, monkeypatch):
    (folder := tmp_path / "a" / "inbox").mkdir(parents=True)
    odd = photograph(pixels[0], 1, "L", SOPInstanceUID="../x", StudyInstanceUID="../y", PatientID="../z")
    wrong = photograph(pixels[0], 1, "L")
    wrong.save_as(tmp_path / "wrong", enforce_file_format=True)
    content = (tmp_path / "wrong").read_bytes()
    (tmp_path / "wrong").write_bytes(content.replace(own := wrong.SOPInstanceUID.encode(), b"9" * len(own), 1))
    monkeypatch.setattr("pynetdicom._config.STORE_SEND_CHUNKED_DATASET", True)  # It takes the UID of the file's meta.
    with listener(folder) as port, calling(port) as link, calling(port, kind=WORKLIST) as camera:
        assert link.send_c_store(odd).Status == 0 and link.send_c_store(tmp_path / "wrong").Status == 0xA900
        assert [context.abstract_syntax for context in camera.rejected_contexts] == [WORKLIST]
    (kept,) = filter(lambda path: path.is_file(), (tmp_path / "a").rglob("*"))
    assert kept.parent == folder and re.fullmatch(r"[0-9a-f-]+\.dcm", kept.name)


def test_only_a_listed_title_at_its_own_address_may_call(tmp_path):
    with listener(tmp_path, callers="CAMERA@127.0.0.2,PACS@127.0.1.0/24") as port:
        for title, source, expected in (
            ("CAMERA", "127.0.0.2", (True, False)),
            ("PACS", "127.0.1.7", (True, False)),
            ("PACS", "127.0.0.2", (False, True)),
            ("CAMERA", "127.0.0.1", (False, False)),
        ):
            with calling(port, title, source) as link:
                assert (link.is_established, link.is_rejected) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"host": "0.0.0.0"}, "list those that may with --callers"),
        ({"callers": "CAMERA"}, "AE@ADDRESS"),
        ({"forward": "127.0.0.1:104"}, "AE@HOST:PORT"),
        ({"ae_title": "A" * 17}, "16 characters"),
        ({"callers_ca": "ca.pem"}, "needs --certificate"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        ServeOptions(**flags)


def test_it_listens_on_loopback_and_says_when_its_port_is_taken(tmp_path):
    assert ServeOptions().host == "127.0.0.1"
    with listener(tmp_path) as port, pytest.raises(InputError, match="already in use"):
        listening(ServeOptions(port=port), None, [], Inbox(tmp_path, 1)).__enter__()


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on the PATH.")
def test_tls_in_both_directions(exported, pixels, tmp_path, caplog):
    def identity(name):
        words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -addext subjectAltName=IP:127.0.0.1"
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / name, "-subj", f"/CN={name}"]
        subprocess.run(["openssl", *words.split(), *files], check=True, capture_output=True)
        return tmp_path / name, tmp_path / f"{name}.key"

    def context(protocol, own):
        made = ssl.SSLContext(protocol)
        made.load_verify_locations(ours[0])
        made.load_cert_chain(*own)
        made.verify_mode = ssl.CERT_REQUIRED
        return made

    ours, theirs, stranger = map(identity, ("ours", "theirs", "stranger"))
    flags = {"certificate": ours[0], "key": ours[1], "callers_ca": theirs[0], "forward_ca": theirs[0]}
    with (
        Archive(tls=context(ssl.PROTOCOL_TLS_SERVER, stranger)) as archive,
        service(exported, tmp_path / "out", caplog, forward=archive.address, **flags) as port,
        socket.create_connection(("127.0.0.1", port)),  # A silent caller must hold up nobody.
    ):
        for tls in (None, context(ssl.PROTOCOL_TLS_CLIENT, stranger)):
            with calling(port, tls=tls) as link:
                assert not link.is_established
        with calling(port, tls=context(ssl.PROTOCOL_TLS_CLIENT, theirs)) as link:
            assert link.send_c_store(photograph(pixels[0], 1, "L")).Status == 0
        until(lambda: "not trusted" in caplog.text)
        assert not archive.stored
        archive.tls = context(ssl.PROTOCOL_TLS_SERVER, theirs)
        archive.start()
        until(lambda: len(archive.stored) == 3)
    with pytest.raises(InputError, match="matching pair"):
        toward_callers(ServeOptions(certificate=ours[0], key=theirs[1]))


def test_a_refused_report_is_offered_again_and_a_removed_one_is_made_again(
    exported, pixels, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(forwarder, "_PAUSE_AFTER_REFUSAL", 0)
    waiting(exported, tmp_path, [photograph(pixels[i], 1, eye) for i, eye in enumerate("LR")]).step()
    reports = {path.stem for path in tmp_path.rglob("2.25.*.dcm")}
    shutil.rmtree(tmp_path / "referrals")
    with Archive() as archive:
        archive.status = lambda report: 0xA700 * (len(archive.offered) == 1)
        with service(exported, tmp_path, caplog, forward=archive.address):
            until(lambda: len(archive.stored) == 4)
            with pytest.raises(InputError, match="Another fas-monai serve"):
                serve_folder(exported, tmp_path, ServeOptions(port=0), threading.Event())
    assert {report.SOPInstanceUID for report in archive.stored} == reports and len(archive.offered) == 5


def waiting(exported, tmp_path, images, wait=0):
    (folder := tmp_path / "incoming").mkdir(exist_ok=True)
    box = Inbox(folder, 99)
    for data in images:
        box.add(save(data, tmp_path / "sent").read_bytes(), data.PatientID, data.SOPInstanceUID)
    return worker.Worker(Deployment(tmp_path, ExportedModel(exported)), box, wait)


def test_a_visit_is_not_answered_while_one_of_its_images_waits(exported, pixels, tmp_path):
    images = [photograph(own, i, "L") for i, own in enumerate(pixels[:8])] + [photograph(pixels[8], 0, "R")]
    work = waiting(exported, tmp_path, images)
    assert work.step() and sorted(referrals(tmp_path)["study_uid"]) == [f"1.2.{i}" for i in range(1, 8)]
    assert work.step() and not work.step() and not (tmp_path / "superseded").exists()


@pytest.mark.parametrize("order", ["deploy serve serve", "serve deploy serve deploy"])
def test_an_image_has_one_row_whichever_way_it_comes(order, exported, pixels, tmp_path):
    save(image := photograph(pixels[0], 1, "L"), tmp_path / "in" / "IM1")
    (out := tmp_path / "out").mkdir()
    for way in order.split():
        deploy(tmp_path, ExportedModel(exported)) if way == "deploy" else waiting(exported, out, [image]).step()
    assert results(out).index.tolist() == ["IM1"] and len(list(out.rglob("2.25.*.dcm"))) == 3


def test_a_camera_that_reuses_a_uid_has_a_row_for_each_image_however_often_it_sends(exported, pixels, tmp_path):
    images = [photograph(pixels[i], 1, "L", SOPInstanceUID="1.9", StudyInstanceUID=f"1.2.{i // 2}") for i in range(3)]
    work = waiting(exported, tmp_path, images * 2)
    while work.step():
        work.write_tables()
    assert results(tmp_path)["study_uid"].tolist() == ["1.2.0", "1.2.0", "1.2.1"]
    assert len(list(tmp_path.glob("*.dcm"))) == 3 and "missing" not in referrals(tmp_path)["left"].tolist()


def test_an_image_that_crashes_the_service_is_given_up_and_the_others_are_scored(
    exported, pixels, tmp_path, monkeypatch
):
    images, read = [photograph(pixels[i], i, "L") for i in range(3)], worker.Reader.read

    def crash(reader, paths):
        if (instance := read(reader, paths)).sop_instance_uid == images[1].SOPInstanceUID:
            monkeypatch.setattr(Inbox, "_rename", lambda *_: None)  # A process that dies cleans nothing up.
            raise SystemExit
        return instance

    monkeypatch.setattr(worker.Reader, "read", crash)
    rename = Inbox._rename
    deployment = waiting(exported, tmp_path, images).deployment
    for _ in range(worker.MOST_CRASHES):
        work = worker.Worker(deployment, Inbox(tmp_path / "incoming", 9), 0)
        with pytest.raises(SystemExit):
            while work.step():
                pass
        monkeypatch.setattr(Inbox, "_rename", rename)
    work = worker.Worker(deployment, Inbox(tmp_path / "incoming", 9), 0)
    while work.step():
        work.write_tables()
    assert results(tmp_path)["status"].tolist() == ["ok", "refused", "ok"]
    assert referrals(tmp_path)["left"][1] == "ungradable" and len(list(tmp_path.glob("incoming/*.failed"))) == 1


def test_a_fault_of_the_network_ends_the_service_and_counts_against_no_image(exported, pixels, tmp_path, monkeypatch):
    work = waiting(exported, tmp_path, [photograph(pixels[0], 1, "L")])
    before = list(tmp_path.glob("incoming/*.dcm"))
    monkeypatch.setattr(work.deployment.model.predictor, "score", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        work.step()
    assert list(tmp_path.glob("incoming/*.dcm")) == before


def test_a_table_that_cannot_be_written_for_a_while_loses_no_row(exported, pixels, tmp_path, monkeypatch, caplog):
    work = waiting(exported, tmp_path, [photograph(pixels[0], 1, "L")])
    with monkeypatch.context() as patch:
        patch.setattr(tables, "replacing_privately", lambda path, like: open("/dev/null/full"))  # noqa: SIM115
        work.step()
    assert "A table waits" in caplog.text
    work.write_tables()
    assert len(results(tmp_path)) == len(referrals(tmp_path)) == 1


def test_a_volume_in_two_parts_is_scored_whole(exported_oct, tmp_path):
    expected = pd.read_csv(exported_oct.with_name("run") / "predictions.csv").iloc[0]
    whole, series = (
        np.load(exported_oct.with_name("run") / "phantoms" / expected["image"]),
        {"SeriesInstanceUID": "1.3", "StudyInstanceUID": "1.4"},
    )
    parts = [in_stack(ophthalmic(whole[i : i + 16], volume=True, **series), range(i + 1, i + 17)) for i in (16, 0)]
    assert not waiting(exported_oct, tmp_path, parts[:1], wait=99).step()
    assert waiting(exported_oct, tmp_path, parts[1:]).step()
    assert results(tmp_path)["probability"].astype(float).tolist() == pytest.approx(
        [expected["probability"]] * 2, abs=1e-4
    )
    assert waiting(exported_oct, tmp_path, parts[1:]).step()  # A part that comes again withdraws nothing.
    assert len(list(tmp_path.glob("*.dcm"))) == 1 and not (tmp_path / "superseded").exists()


def test_a_torchvision_of_another_build_is_named(exported, tmp_path, monkeypatch):
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    with pytest.raises(InputError, match="install both from one source"):
        ExportedModel(exported)
