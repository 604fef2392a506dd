"""Sends the archive each report that still holds, until the archive has confirmed it."""

import logging
import ssl
import threading
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from pydicom import Dataset, dcmread, uid
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from fas_monai.deploy.ledger import LEDGER, Ledger, transaction
from fas_monai.deploy.schema import Kind, Report
from fas_monai.deploy.serve.inbox import Inbox, Pending
from fas_monai.deploy.serve.options import Archive

logger = logging.getLogger(__name__)

# In order of preference. Our content is valid in each.
_SR = uid.Comprehensive3DSRStorage, uid.ComprehensiveSRStorage, uid.EnhancedSRStorage
CLASSES: dict[Kind, tuple[uid.UID, ...]] = {"image": _SR, "visit": _SR, "pdf": (uid.EncapsulatedPDFStorage,)}
_DUPLICATE = 0x0111  # PS3.7, C.5.
_PAUSE, _LONGEST_PAUSE, _TIMEOUT = 1, 30, 30
_PAUSE_AFTER_REFUSAL = 60
_AT_ONCE = 32


def _as_class(report: Dataset, sop_class: uid.UID) -> Dataset:
    """Its predecessors have gone to this archive in the same class."""
    for element in report.iterall():
        if element.keyword == "ReferencedSOPClassUID" and element.value == report.SOPClassUID:
            element.value = sop_class
    report.SOPClassUID = report.file_meta.MediaStorageSOPClassUID = sop_class
    return report


class Forwarder:
    """Of the reports that replace one another only the last is ever due, so none can arrive after its successor.

    A report whose confirmation a kill has cut off is sent again, with the same UID and content.
    """

    def __init__(self, folder: Path, inbox: Inbox, archive: Archive, title: str, tls: ssl.SSLContext | None) -> None:
        self.folder, self.inbox, self.archive, self.tls = folder, inbox, archive, tls
        self._entity, self._ledger = AE(title), folder / LEDGER
        self._paused_until, self._unaccepted = dict[str, float](), set[tuple[uid.UID, ...]]()
        self._entity.connection_timeout = self._entity.dimse_timeout = self._entity.acse_timeout = _TIMEOUT
        for sop_class in dict.fromkeys(sop_class for classes in CLASSES.values() for sop_class in classes):
            self._entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])

    def _is_paused(self, name: str) -> bool:
        return self._paused_until.get(name, 0) > time.monotonic()

    def _pause(self, name: str) -> None:
        """A report that was refused, or a kind of report that the archive does not take."""
        self._paused_until[name] = time.monotonic() + _PAUSE_AFTER_REFUSAL

    def _is_ready(self, ledger: Ledger, report: Report, pending: Pending) -> bool:
        """A report waits while anything that has been received could change it."""
        if self._is_paused(report.uid) or not ledger.is_filed(report):
            return False
        if report.kind == "image":
            return not pending.has(report.subject)
        return not ledger.is_open(report.subject) and pending.cannot_affect(ledger.images_of(report.subject))

    def _ready(self) -> list[Report]:
        self._paused_until = {name: end for name, end in self._paused_until.items() if self._is_paused(name)}
        pending, ready = self.inbox.pending(), list[Report]()
        with transaction(self._ledger, writes=False) as ledger:
            for kind in (kind for kind in CLASSES if not self._is_paused(kind)):
                ready += islice((one for one in ledger.due(kind) if self._is_ready(ledger, one, pending)), _AT_ONCE)
        return ready

    def _associate(self) -> Association:
        title, host, port = self.archive
        link = self._entity.associate(host, port, ae_title=title, tls_args=(self.tls, host) if self.tls else None)
        if link.is_rejected:
            raise ConnectionError(f"it rejects the association from {self._entity.ae_title}")
        if not link.is_established and not link.rejected_contexts:
            raise ConnectionError("it does not answer" + ", or its certificate is not trusted" * bool(self.tls))
        return link

    def _chosen_classes(self, link: Association) -> dict[Kind, uid.UID]:
        accepted = {context.abstract_syntax for context in link.accepted_contexts}
        chosen = {kind: fits[0] for kind, classes in CLASSES.items() if (fits := [c for c in classes if c in accepted])}
        for kind in CLASSES.keys() - chosen.keys():
            self._pause(kind)
        unaccepted = {classes for kind, classes in CLASSES.items() if kind not in chosen}
        for classes in unaccepted - self._unaccepted:
            names = " or ".join(sop_class.name for sop_class in classes)
            logger.warning("%s does not accept %s, so those reports wait.", self.archive, names)
        self._unaccepted = unaccepted
        return chosen

    def _claim(self, report: Report) -> Dataset | None:
        """Its content, if it still holds. From then on, the ledger reckons that the archive may have it."""
        pending, path = self.inbox.pending(), self.folder / report.file
        with transaction(self._ledger) as ledger:
            if ledger.reports([report.uid]) != [report] or not self._is_ready(ledger, report, pending):
                return None
            if not path.exists() and report.kind != "image":
                ledger.open_visit(report.subject)  # That makes its reports again.
            elif not path.exists():
                logger.warning("The report %s cannot be sent, since its file was removed.", report.uid)
                ledger.mark_done(report)
            else:
                ledger.mark_offered(report)
        return dcmread(path) if path.exists() else None

    def _offer(self, link: Association, report: Report, sop_class: uid.UID) -> bool:
        """Returns whether the archive now has it."""
        try:
            if (content := self._claim(report)) is None:
                return False
            answer = link.send_c_store(_as_class(content, sop_class))
        except Exception as error:  # Its file is damaged, which must not hold up the others.
            if not link.is_established:
                raise ConnectionError("it broke off") from error
            logger.warning("The report %s waits, since it cannot be read (%s).", report.uid, type(error).__name__)
            self._pause(report.uid)
            return False
        if "Status" not in answer:
            raise ConnectionError("it broke off")
        status = answer.Status
        is_stored = status == _DUPLICATE or code_to_category(status) in ("Success", "Warning")
        with transaction(self._ledger) as ledger:
            ledger.mark_done(report) if is_stored else ledger.mark_offered(report, report.was_offered)
        if not is_stored:
            logger.warning("The report %s waits, since the archive refuses it with %04X.", report.uid, status)
            self._pause(report.uid)
        elif status:
            said = "had it already" if status == _DUPLICATE else "has stored it with a warning"
            logger.warning("The report %s is delivered. The archive %s (%04X).", report.uid, said, status)
        return is_stored

    def _send(self, reports: Sequence[Report], stop: threading.Event) -> None:
        link, sent = self._associate(), 0
        try:
            classes = self._chosen_classes(link)
            for report in reports:
                if report.kind in classes and not stop.is_set():
                    sent += self._offer(link, report, classes[report.kind])
        finally:
            link.release()
            if sent:
                logger.info("Reports sent to %s: %d.", self.archive, sent)

    def step(self, stop: threading.Event) -> bool:
        """Returns whether there were reports to offer."""
        if reports := self._ready():
            self._send(reports, stop)
        return bool(reports)

    def run(self, stop: threading.Event) -> None:
        pause, last_fault = 0.0, ""
        while not stop.wait(pause):
            try:
                pause, last_fault = 0.2 if self.step(stop) else _PAUSE, ""
            except OSError as error:
                if str(error) != last_fault:
                    logger.warning("Reports wait for %s: %s.", self.archive, error)
                pause, last_fault = min(2 * pause + 0.5, _LONGEST_PAUSE), str(error)
