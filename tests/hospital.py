"""A hospital on one machine: Orthanc as the archive, dcmtk's storescu as the cameras, and `fas-monai serve`.

Orthanc 1.10 opens its DICOM port on every interface. So all three run in a network namespace that has only loopback.
"""

import json
import re
import shutil
import subprocess
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path

import pydicom

SERVICE_PORT, ARCHIVE_PORT = "11112", "4242"
FORWARD = f"ARCHIVE@127.0.0.1:{ARCHIVE_PORT}"
_ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]


def program(name):
    """pynetdicom installs a storescu and an echoscu of its own beside Python, so the system's folders come first."""
    return shutil.which(name, path="/usr/bin:/usr/sbin:/sbin")


def lacking():
    """Why a hospital cannot run here, if it cannot."""
    if absent := [name for name in ("Orthanc", "storescu", "ip", "unshare", "nsenter", "setpriv") if not program(name)]:
        return f"{', '.join(absent)} must be installed."
    refused = subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode
    return "This user may not make a network namespace." if refused else ""


def until(condition, seconds=120, pause=0.15):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "It did not happen in time."
        time.sleep(pause)
    return result


def _instances(items):
    elements = (element for item in items for element in item.iterall())
    return {element.value for element in elements if element.keyword == "ReferencedSOPInstanceUID"}


def cited(report):
    evidence = "CurrentRequestedProcedureEvidenceSequence", "PertinentOtherEvidenceSequence"
    return _instances(item for keyword in evidence for item in report.get(keyword, ()))


def predecessors(report):
    return _instances(report.get("PredecessorDocumentsSequence", ()))


def chain(reports):
    """One visit's reports from first to last. Each must name all before it, so that only the last holds."""
    ordered = sorted(reports, key=lambda report: report.InstanceNumber)
    uids = [report.SOPInstanceUID for report in ordered]
    is_chain = all(predecessors(report) & set(uids) == set(uids[:index]) for index, report in enumerate(ordered))
    return ordered if is_chain else []


class Hospital(AbstractContextManager):
    def __init__(self, root):
        self.root, self.out, self.log, self._processes = Path(root), Path(root, "out"), Path(root, "serve.log"), []
        script = f"{program('ip')} link set lo up && echo up && read line"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._namespace = subprocess.Popen([*_ISOLATED, "sh", "-c", script], **pipes)
        assert self._namespace.stdout.readline() == b"up\n"

    def __exit__(self, *_):
        for process in (*self._processes, self._namespace):
            process.kill()
            process.wait()

    def start(self, *words, **streams):
        enter = ["nsenter", "--target", self._namespace.pid, "--user", "--net", "--preserve-credentials"]
        enter += ["setpriv", "--pdeathsig", "KILL"]  # Even a test that is killed leaves nothing running.
        self._processes.append(subprocess.Popen(list(map(str, [*enter, *words])), **streams))
        return self._processes[-1]

    def answers(self, port):
        return not self.start(program("echoscu"), "127.0.0.1", port, stderr=subprocess.DEVNULL).wait()

    def start_archive(self):
        store = str(self.root / "archive")
        config = {"StorageDirectory": store, "IndexDirectory": store, "HttpServerEnabled": False}
        config |= {"DicomAet": "ARCHIVE", "DicomPort": int(ARCHIVE_PORT)}
        (self.root / "orthanc.json").write_text(json.dumps(config))
        archive = self.start(program("Orthanc"), self.root / "orthanc.json", stderr=subprocess.DEVNULL)
        until(lambda: self.answers(ARCHIVE_PORT))
        return archive

    def start_service(self, bundle, *flags):
        def starts():
            return self.log.read_text().count("is listening")

        with self.log.open("a") as log:
            before, words = starts(), ["-m", "fas_monai", "serve", bundle, "--out", self.out, "--port", SERVICE_PORT]
            service = self.start(sys.executable, *words, *flags, stdout=log, stderr=log)
        until(lambda: starts() > before or service.poll() is not None, 600)
        assert service.poll() is None, self.log.read_text()
        return service

    def send(self, paths, *flags):
        """The files that the service confirmed."""
        words = [program("storescu"), "--verbose", "--required", *flags, "127.0.0.1", SERVICE_PORT, *paths]
        said = self.start(*words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).communicate()[0]
        parts = (part.partition("\n") for part in said.split("Sending file: ")[1:])
        return [Path(name) for name, _, rest in parts if re.search(r"Store Response \(Success\)", rest)]

    def archive_files(self):
        return [path for path in (self.root / "archive").glob("*/*/*") if path.is_file()]

    def archived(self):
        """Orthanc keeps each instance as a plain file, beside a cache of its header for some."""
        files = filter(pydicom.misc.is_dicom, self.archive_files())
        return [pydicom.dcmread(path) for path in files]
