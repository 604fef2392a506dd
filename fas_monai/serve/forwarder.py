"""Sends each report to the archive, in order, until the archive has confirmed it."""

import logging
import ssl
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from pydicom import dcmread, uid
from pynetdicom import AE
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from fas_monai.deploy.ledger import LEDGER, Report, transaction
from fas_monai.serve.options import Archive

logger = logging.getLogger(__name__)

_LONGEST_PAUSE, _TIMEOUT = 30, 30
_PAUSE_AFTER_REFUSAL = 60
_AT_ONCE = 64


class Forwarder:
    """A report whose confirmation a kill has cut off is sent again, with the same UID and content."""

    def __init__(self, folder: Path, archive: Archive, title: str, tls: ssl.SSLContext | None) -> None:
        self.folder, self.archive, self.tls = folder, archive, tls
        self._entity, self._refused_until = AE(title), dict[str, float]()
        self._entity.connection_timeout = self._entity.dimse_timeout = self._entity.acse_timeout = _TIMEOUT
        self._entity.add_requested_context(
            uid.Comprehensive3DSRStorage, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
        )

    def _associate(self) -> Association:
        title, host, port = self.archive
        link = self._entity.associate(host, port, ae_title=title, tls_args=(self.tls, host) if self.tls else None)
        if link.is_rejected:
            raise ConnectionError(f"it rejects the association from {self._entity.ae_title}")
        if link.rejected_contexts:
            raise ConnectionError("it does not store Comprehensive 3D SR")
        if not link.is_established:
            raise ConnectionError("it does not answer" + ", or its certificate is not trusted" * bool(self.tls))
        return link

    def _fault(self, link: Association, report: Report) -> str:
        """Why this one report must be offered again, if it must."""
        places = (report._replace(is_superseded=has_moved).path(self.folder) for has_moved in (False, True))
        if not (path := next(filter(Path.exists, places), None)):
            logger.warning("The report %s cannot be sent, since its file was removed.", report.uid)
            return ""
        try:
            answer = link.send_c_store(dcmread(path))
        except Exception as error:  # Its file is damaged, which must not hold up the others.
            if not link.is_established:
                raise ConnectionError("it broke off") from error
            return f"its file cannot be read ({type(error).__name__})"
        if "Status" not in answer:
            raise ConnectionError("it broke off")
        is_stored = code_to_category(answer.Status) in ("Success", "Warning")
        return "" if is_stored else f"the archive refuses it with {answer.Status:04X}"

    def _send(self, reports: Sequence[Report], stop: threading.Event) -> None:
        link, sent = self._associate(), 0
        try:
            for report in reports:
                if stop.is_set():
                    break
                if fault := self._fault(link, report):
                    logger.warning("The report %s waits, since %s.", report.uid, fault)
                    self._refused_until[report.uid] = time.monotonic() + _PAUSE_AFTER_REFUSAL
                    continue
                with transaction(self.folder / LEDGER) as ledger:
                    ledger.mark_sent(report)
                self._refused_until.pop(report.uid, None)
                sent += 1
        finally:
            link.release()
            if sent:
                logger.info("Reports sent to %s: %d.", self.archive, sent)

    def run(self, stop: threading.Event) -> None:
        pause, last_fault = 0.0, ""
        while not stop.wait(pause):
            try:
                with transaction(self.folder / LEDGER) as ledger:
                    due = [own for own in ledger.unsent() if self._refused_until.get(own.uid, 0) <= time.monotonic()]
                if due:
                    self._send(due[:_AT_ONCE], stop)
                pause, last_fault = 0 if len(due) > _AT_ONCE else 1, ""
            except OSError as error:
                if str(error) != last_fault:
                    logger.warning("Reports wait for %s: %s.", self.archive, error)
                pause, last_fault = min(2 * pause + 0.5, _LONGEST_PAUSE), str(error)
