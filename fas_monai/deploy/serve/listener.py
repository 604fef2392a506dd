"""The DICOM storage server: who may call, what it takes, and the status that it answers with."""

import ipaddress
import logging
import math
import socketserver
import ssl
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

from pydicom import Dataset, uid
from pydicom.pixels import get_decoder
from pynetdicom import AE, _config, build_context, evt
from pynetdicom.events import Event
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification, uid_to_service_class  # type: ignore[attr-defined]
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

from fas_monai.core.errors import InputError, listing
from fas_monai.deploy.origin import Origin, text_of
from fas_monai.deploy.schema import LONGEST_UID
from fas_monai.deploy.serve.inbox import FullError, Inbox
from fas_monai.deploy.serve.options import ServeOptions

logger = logging.getLogger(__name__)

# PS3.4, table B.2-1.
OUT_OF_RESOURCES, DOES_NOT_MATCH, CANNOT_UNDERSTAND, TAKEN_WITH_A_FAULT = 0xA700, 0xA900, 0xC000, 0xB007
_CALLER_NOT_RECOGNISED = 1, 1, 3  # PS3.8, table 9-21.
_LARGEST_PDU = 2**20
_TITLES = slice(4, 36)  # In the body of an A-ASSOCIATE-RQ. PS3.8, table 9-11.
_IDLE_SECONDS, _HANDSHAKE_SECONDS = 60, 10
# The first that a caller offers is chosen, so lossy ones come last. A deflated file could grow past any limit,
# and no decoder that we may depend on reads 12-bit JPEG.
_SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.RLELossless),
    *(uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    *(uid.JPEG2000, uid.JPEGLSNearLossless, uid.JPEGBaseline8Bit),
)


class _Connection(RequestHandler):
    server: "_Server"

    def handle(self) -> None:
        # pynetdicom would shake hands in the thread that accepts, where one silent caller stops all others.
        if self.server.tls:
            self.request.settimeout(_HANDSHAKE_SECONDS)
            try:
                self.request = self.server.tls.wrap_socket(self.request, server_side=True)
            except OSError as error:
                logger.warning("TLS failed with %s: %s", self.client_address[0], error)
                return
        self.request.settimeout(_IDLE_SECONDS)
        super().handle()


class _Server(ThreadedAssociationServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, *args: Any, options: ServeOptions, tls: ssl.SSLContext | None, **kwargs: Any) -> None:
        self.options, self.tls = options, tls
        super().__init__(*args, **kwargs)

    def titles_at(self, host: str) -> list[str]:
        address = ipaddress.ip_address(host)
        address = getattr(address, "ipv4_mapped", None) or address
        return [caller.title for caller in self.options.callers if address in caller.network]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        if self.options.callers and not self.titles_at(client_address[0]):
            logger.warning("Closed a connection from %s, which is not in --callers.", client_address[0])
            return False
        # Some connections past the limit are let in, to be told why they are rejected.
        if not (has_room := len(self.active_associations) < 2 * self.options.max_connections + 8):
            logger.warning("Closed a connection from %s, since --max_connections are in use.", client_address[0])
        return has_room

    def check_caller(self, event: Event) -> bool:
        caller = event.assoc.requestor
        title = caller.primitive.calling_ae_title  # type: ignore[union-attr]
        if self.options.callers and title not in self.titles_at(str(caller.address)):
            logger.warning("Rejected %a at %s, which is not in --callers.", title, caller.address)
            event.assoc.acse.send_reject(*_CALLER_NOT_RECOGNISED)
            event.assoc.kill()
            return False
        return True


def _filter_input(event: Event, limit: int) -> None:
    """pynetdicom holds a PDU and a message whole, however long. Keep just enough of one to see that it is too long.

    It also aborts at an AE title that is padded with NUL, as some cameras' are, so those become spaces.
    """
    transport, held, reads = event.assoc.dul.socket, 0, 0
    assert transport
    receive = transport.recv

    def receive_pdu(nr_bytes: int) -> bytearray:
        nonlocal reads
        if nr_bytes > _LARGEST_PDU:
            raise OSError("The PDU is longer than was agreed.")
        content, reads = receive(nr_bytes), reads + 1
        if reads == 2:  # The first was the request's type and length.
            content[_TITLES] = content[_TITLES].replace(b"\0", b" ")
        return content

    def drop_excess(event: Event) -> None:
        nonlocal held
        for item in event.pdu.presentation_data_value_items if isinstance(event.pdu, P_DATA_TF) else ():
            fragment = item.presentation_data_value or b"\0"  # Its first byte says whether it is the last.
            if held > limit:
                item.presentation_data_value = fragment[:1]
            held = 0 if fragment[0] & 2 else held + len(fragment) - 1

    transport.recv = receive_pdu  # type: ignore[method-assign]
    event.assoc.bind(evt.EVT_PDU_RECV, drop_excess)


def _decompressed_size(header: Dataset) -> int:
    """In bytes. A header that does not say has its image refused later."""
    keywords = "Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "BitsAllocated"
    values = (text_of(header, keyword) for keyword in keywords)
    return math.prod(int(value) for value in values if value.isdecimal() and int(value)) // 8


@lru_cache
def _warn_once(message: str) -> None:
    logger.warning(message)


class _Call:
    """One connection. It takes objects of any other storage class too and drops them, since a sender would stop."""

    def __init__(self, event: Event, classes: Sequence[uid.UID], inbox: Inbox, limit: int) -> None:
        self.link, self.classes, self.inbox, self.limit = event.assoc, classes, inbox, limit
        self.dropped, self.has_request = Counter[str](), False
        _filter_input(event, limit)
        self.link.bind(evt.EVT_REQUESTED, self.offer)
        self.link.bind(evt.EVT_ACCEPTED, self.log_rejected_contexts)
        self.link.bind(evt.EVT_C_STORE, self.store)
        self.link.bind(evt.EVT_CONN_CLOSE, self.log_end)
        self.link.bind(evt.EVT_ABORTED, lambda _: logger.warning("The association of %s was aborted.", self.caller))

    @property
    def caller(self) -> str:
        return f"{self.link.requestor.ae_title!a} at {self.link.requestor.address}"

    def offer(self, event: Event) -> None:
        self.has_request, others = True, dict[Any, list[Any]]()
        if self.link._server.check_caller(event):  # type: ignore[union-attr]
            for context in self.link.requestor.requested_contexts:
                kind = context.abstract_syntax
                if kind and kind not in self.classes and uid_to_service_class(kind) is StorageServiceClass:
                    others.setdefault(kind, []).extend(context.transfer_syntax)
            self.link.acceptor.supported_contexts += [build_context(*item) for item in others.items()]

    def log_rejected_contexts(self, _: Event) -> None:
        """A caller proposes the same ones each time, so only a call that cannot go on has a line of its own."""
        accepted = {context.abstract_syntax for context in self.link.accepted_contexts}
        rejected = {context.context_id for context in self.link.rejected_contexts}
        asked = [one for one in self.link.requestor.requested_contexts if one.context_id in rejected]
        lost = [
            f"{one.abstract_syntax.name!a} as {one.transfer_syntax[0].name!a}"
            for one in asked
            if one.abstract_syntax and one.transfer_syntax and (one.abstract_syntax in self.classes or not accepted)
        ]
        if lost and not accepted:
            logger.warning("Rejected every context from %s: %s.", self.caller, listing(lost, 3))
        elif lost:
            _warn_once(f"Rejected a context from {self.caller}: {listing(lost, 3)}.")

    def log_end(self, _: Event) -> None:
        if self.dropped:
            counts = listing(f"{count} {name}" for name, count in self.dropped.items())
            logger.info("Objects from %s that the model does not take, and that were dropped: %s.", self.caller, counts)
            self.dropped.clear()
        if not self.has_request:
            logger.warning("A connection from %s ended without a valid request.", self.link.requestor.address)
            self.has_request = True

    def _status(self, code: int, reason: str) -> Dataset:
        logger.warning("Refused an instance from %s with %04X: %s.", self.caller, code, reason)
        status = Dataset()
        status.Status, status.ErrorComment = code, reason[:64]
        return status

    def store(self, event: Event) -> Dataset | int:
        request: Any = event.request
        if request.AffectedSOPClassUID not in self.classes:
            self.dropped[request.AffectedSOPClassUID.name] += 1
            return 0
        too_large = f"it is over the limit of {self.limit / 1e6:g} MB"
        if len(event.encoded_dataset(include_meta=False)) > self.limit:
            return self._status(OUT_OF_RESOURCES, too_large)
        try:
            sop_class, instance = event.dataset.SOPClassUID, str(event.dataset.SOPInstanceUID)
        except Exception:  # pydicom raises one of many types, whose text may hold a value of the header.
            return self._status(CANNOT_UNDERSTAND, "it cannot be parsed, or lacks its SOP UIDs")
        if _decompressed_size(event.dataset) > self.limit:
            return self._status(OUT_OF_RESOURCES, f"{too_large} once it is decompressed")
        # dcmtk cuts a UID that is too long in its request.
        is_long = len(instance) > LONGEST_UID
        if sop_class != request.AffectedSOPClassUID or not (is_long or instance == request.AffectedSOPInstanceUID):
            return self._status(DOES_NOT_MATCH, "its SOP UIDs are not those of the request")
        try:
            origin = Origin.of(event.dataset)
            self.inbox.add(
                event.encoded_dataset(), origin.patient or origin.study, text_of(event.dataset, "SOPInstanceUID")
            )
        except FullError as error:
            return self._status(OUT_OF_RESOURCES, str(error))
        except OSError as error:
            return self._status(OUT_OF_RESOURCES, f"it cannot be saved: {error.strerror}")
        # After a failure most senders stop, and after a warning they go on to the next image.
        return self._status(TAKEN_WITH_A_FAULT, "its SOP Instance UID is too long") if is_long else 0


def _log_rejection(event: Event) -> None:
    logger.warning("Rejected %s, since --max_connections are in use.", event.assoc.requestor.address)


@contextmanager
def listening(
    options: ServeOptions, tls: ssl.SSLContext | None, classes: Sequence[uid.UID], inbox: Inbox
) -> Iterator[int]:
    """Put instances of these SOP classes into the inbox. Yields the port."""
    _config.VALIDATORS["UI"] = lambda _: (True, "")  # Or pynetdicom would abort at a UID that is too long.
    entity, limit = AE(options.ae_title), round(options.max_megabytes * 1e6)
    entity.maximum_associations, entity.maximum_pdu_size = options.max_connections, _LARGEST_PDU
    entity.network_timeout, entity.acse_timeout = _IDLE_SECONDS, _HANDSHAKE_SECONDS
    entity.add_supported_context(Verification)
    for kind in classes:
        entity.add_supported_context(kind, [syntax for syntax in _SYNTAXES if get_decoder(syntax).is_available])
    address = options.host, options.port
    server_options = {"options": options, "tls": tls, "request_handler": _Connection}
    try:
        server: Any = entity.make_server(address, server_class=_Server, **server_options)  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"It cannot listen on {options.host}, port {options.port}: {error.strerror}.") from error
    server.bind(evt.EVT_CONN_OPEN, lambda event: _Call(event, classes, inbox, limit))
    server.bind(evt.EVT_REJECTED, _log_rejection)
    threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        socketserver.BaseServer.shutdown(server)  # pynetdicom's own is for a server that it started itself.
        server.server_close()
        for association in server.active_associations:
            with suppress(OSError):
                association.abort()
