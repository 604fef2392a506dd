"""A synthetic clinic on loopback: photographs, a camera, an archive, and `fas-monai serve` in a process of its own."""

import os
import re
import socket
import zlib
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from pydicom import uid
from pynetdicom import AE, evt
from pynetdicom.sop_class import Verification

from fas_monai.cli import main
from tests.dicom_files import ophthalmic
from tests.hospital import until

PHOTOGRAPH = uid.OphthalmicPhotography8BitImageStorage
REPORT_CLASSES = uid.Comprehensive3DSRStorage, uid.EncapsulatedPDFStorage


def retaken(pixels, *key):
    """Another photograph of the same retina: the lowest bit of a few pixels differs, by the key."""
    pixels, middle = pixels.copy(), len(pixels) // 2
    bits = np.unpackbits(np.array([zlib.crc32(ascii(key).encode())], np.uint32).view(np.uint8))
    pixels[middle, middle - 16 : middle + 16, 0] ^= bits
    return pixels


def photograph(pixels, patient, eye, name=None, **changes):
    """Its pixels and its UID follow from `name`, so a correction keeps the name."""
    name = name or f"{patient}{eye}"
    who = {"PatientID": f"SECRET{patient}", "PatientName": "Secret^Name", "StudyInstanceUID": f"1.2.{patient}"}
    which = {"SOPInstanceUID": f"1.4.{zlib.crc32(name.encode())}", "SeriesInstanceUID": f"1.3.{patient}"}
    return ophthalmic(retaken(pixels, name), ImageLaterality=eye, **who | which | changes)


@contextmanager
def calling(port, title="CAMERA", source="127.0.0.1", tls=None, kind=PHOTOGRAPH, syntax=uid.ExplicitVRLittleEndian):
    camera = AE(title)
    camera.add_requested_context(Verification)
    camera.add_requested_context(kind, syntax)
    link = camera.associate("127.0.0.1", port, bind_address=(source, 0), tls_args=tls and (tls, "127.0.0.1"))
    try:
        yield link
    finally:
        link.release()


def table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False) if path.exists() else None


def recommendation(report):
    """The answer in a visit's SR or PDF, or None for the report of an image."""
    if report.SOPClassUID == uid.EncapsulatedPDFStorage:
        return report.DocumentTitle.rpartition(": ")[2].lower()
    items = (item for element in report.iterall() if element.keyword == "ContentSequence" for item in element.value)
    found = (
        item for item in items if item.ValueType == "CODE" and item.ConceptNameCodeSequence[0].CodeValue == "121075"
    )
    return next((item.ConceptCodeSequence[0].CodeMeaning.lower() for item in found), None)


class Archive(AbstractContextManager):
    """It stores what it is sent, in order, unless `status` gives a failure. It keeps its port while it is down."""

    def __init__(self, classes=REPORT_CLASSES, tls=None, is_up=True):
        self.classes, self.tls, self.stored, self.offered, self.status = classes, tls, [], [], lambda report: 0
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port, self._entity = probe.getsockname()[1], None
        self.address = f"ARCHIVE@127.0.0.1:{self.port}"
        if is_up:
            self.start()

    def _store(self, event):
        self.offered.append(report := event.dataset)
        if (status := self.status(report)) == 0 or status >> 12 == 0xB:
            self.stored.append(report)
        return status

    def start(self):
        self.stop()
        self._entity = AE("ARCHIVE")
        for kind in self.classes:
            self._entity.add_supported_context(kind)
        self._entity.start_server(("127.0.0.1", self.port), False, self.tls, [(evt.EVT_C_STORE, self._store)])

    def stop(self):
        if self._entity:
            self._entity.shutdown()
        self._entity = None

    def __exit__(self, *_):
        self.stop()

    def of(self, patient, series=9001):
        return [one for one in self.stored if (one.PatientID, one.SeriesNumber) == (f"SECRET{patient}", series)]

    def answers(self, patient, series=9001):
        return list(map(recommendation, self.of(patient, series)))


def _run(words, log, prepare):
    os.dup2(descriptor := os.open(log, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(descriptor, 2)
    os.umask(0o022)
    from fas_monai.deploy.serve import forwarder, worker

    forwarder._PAUSE_AFTER_REFUSAL = forwarder._LONGEST_PAUSE = worker._PAUSE_AFTER_FAULT = 1
    if prepare:
        prepare()
    main(words)


class Service(AbstractContextManager):
    """The command, with shorter pauses after a fault. `prepare` runs in its process first."""

    def __init__(self, processes, bundle, out, *flags, prepare=None):
        self.out, self._log = Path(out), Path(out).with_suffix(".log")
        self._log.write_text("")
        words = list(
            map(
                str,
                [
                    "serve",
                    bundle,
                    "--out",
                    out,
                    "--port",
                    0,
                    *(flags if "--wait" in flags else [*flags, "--wait", 0.7]),
                ],
            )
        )
        self.process = processes.Process(target=_run, args=(words, self._log, prepare))
        self.process.start()
        until(lambda: "is listening" in self.log or not self.process.is_alive())
        self.port = int(found[1]) if (found := re.search(r"port (\d+)", self.log)) else None

    def __exit__(self, *_):
        self.process.terminate()
        self.process.join(60)
        self.process.kill()

    @property
    def log(self):
        return self._log.read_text()

    def send(self, *images):
        with calling(self.port) as link:
            assert [link.send_c_store(image).Status for image in images] == [0] * len(images)

    def rows(self, patient, name="referrals.csv"):
        rows = table(self.out / name)
        return [] if rows is None else rows[rows["patient_id"] == f"SECRET{patient}"].to_dict("records")

    def answer(self, patient, referral):
        """The patient's only row, once it has this answer."""
        try:
            until(lambda: [row["referral"] for row in self.rows(patient)] == [referral], 60, 0.2)
        except AssertionError:
            raise AssertionError(f"No {referral} in {self.rows(patient)}\n{self.log}") from None
        return self.rows(patient)[0]
