"""The DICOM storage server: who may call, what it takes, and the status that it answers with."""

import ipaddress
import logging
import socketserver
import ssl
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pydicom import Dataset, uid
from pydicom.pixels import get_decoder
from pynetdicom import AE, evt
from pynetdicom.events import Event
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

from fas_monai.deploy.origin import Origin
from fas_monai.errors import InputError
from fas_monai.serve.inbox import FullError, Inbox
from fas_monai.serve.options import ServeOptions

logger = logging.getLogger(__name__)

# PS3.4, table B.2-1.
OUT_OF_RESOURCES, DOES_NOT_MATCH, CANNOT_UNDERSTAND = 0xA700, 0xA900, 0xC000
_CALLER_NOT_RECOGNISED = 1, 1, 3  # PS3.8, table 9-21.
_LARGEST_PDU = 2**20
_IDLE_SECONDS, _HANDSHAKE_SECONDS = 60, 10
# The first that a caller offers is chosen, so lossy ones come last. A deflated file could grow past any limit.
_SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.RLELossless),
    *(uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    *(uid.JPEG2000, uid.JPEGLSNearLossless, uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit),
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
        return len(self.active_associations) < 2 * self.options.max_connections + 8

    def check_caller(self, event: Event) -> None:
        caller = event.assoc.requestor
        title = caller.primitive.calling_ae_title  # type: ignore[union-attr]
        if self.options.callers and title not in self.titles_at(str(caller.address)):
            logger.warning("Rejected %a at %s, which is not in --callers.", title, caller.address)
            event.assoc.acse.send_reject(*_CALLER_NOT_RECOGNISED)
            event.assoc.kill()


def _bound_memory(event: Event, limit: int) -> None:
    """pynetdicom holds a PDU and a message whole, however long. Keep just enough of one to see that it is too long."""
    transport, held = event.assoc.dul.socket, 0
    assert transport
    receive = transport.recv

    def receive_pdu(nr_bytes: int) -> bytearray:
        if nr_bytes > _LARGEST_PDU:
            raise OSError("The PDU is longer than was agreed.")
        return receive(nr_bytes)

    def drop_excess(event: Event) -> None:
        nonlocal held
        for item in event.pdu.presentation_data_value_items if isinstance(event.pdu, P_DATA_TF) else ():
            fragment = item.presentation_data_value or b"\0"  # Its first byte says whether it is the last.
            if held > limit:
                item.presentation_data_value = fragment[:1]
            held = 0 if fragment[0] & 2 else held + len(fragment) - 1

    transport.recv = receive_pdu  # type: ignore[method-assign]
    event.assoc.bind(evt.EVT_PDU_RECV, drop_excess)


def _refusal(event: Event, code: int, reason: str) -> Dataset:
    caller, status = event.assoc.requestor, Dataset()
    logger.warning("Refused an instance from %a at %s with %04X: %s.", caller.ae_title, caller.address, code, reason)
    status.Status, status.ErrorComment = code, reason[:64]
    return status


def _store(event: Event, inbox: Inbox, limit: int) -> Dataset | int:
    request: Any = event.request
    if len(event.encoded_dataset(include_meta=False)) > limit:
        return _refusal(event, OUT_OF_RESOURCES, f"it is over the limit of {limit / 1e6:g} MB")
    try:
        names = event.dataset.SOPClassUID, event.dataset.SOPInstanceUID
    except Exception:  # pydicom raises one of many types, whose text may hold a value of the header.
        return _refusal(event, CANNOT_UNDERSTAND, "it cannot be parsed, or lacks its SOP UIDs")
    if names != (request.AffectedSOPClassUID, request.AffectedSOPInstanceUID):
        return _refusal(event, DOES_NOT_MATCH, "its SOP UIDs are not those of the request")
    try:
        inbox.add(event.encoded_dataset(), Origin.of(event.dataset).study, str(names[1]))
    except FullError as error:
        return _refusal(event, OUT_OF_RESOURCES, str(error))
    except OSError as error:
        return _refusal(event, OUT_OF_RESOURCES, f"it cannot be saved: {error.strerror}")
    return 0


def _log_rejection(event: Event) -> None:
    logger.warning("Rejected %s, since --max_connections are in use.", event.assoc.requestor.address)


@contextmanager
def listening(
    options: ServeOptions, tls: ssl.SSLContext | None, classes: Sequence[uid.UID], inbox: Inbox
) -> Iterator[int]:
    """Put instances of these SOP classes into the inbox. Yields the port."""
    entity, limit = AE(options.ae_title), round(options.max_megabytes * 1e6)
    entity.maximum_associations, entity.maximum_pdu_size = options.max_connections, _LARGEST_PDU
    entity.network_timeout, entity.acse_timeout = _IDLE_SECONDS, _HANDSHAKE_SECONDS
    entity.add_supported_context(Verification)
    for kind in classes:
        entity.add_supported_context(kind, [syntax for syntax in _SYNTAXES if get_decoder(syntax).is_available])
    address, own = (options.host, options.port), {"options": options, "tls": tls, "request_handler": _Connection}
    try:
        server: Any = entity.make_server(address, server_class=_Server, **own)  # type: ignore[arg-type]
    except OSError as error:
        raise InputError(f"It cannot listen on {options.host}, port {options.port}: {error.strerror}.") from error
    server.bind(evt.EVT_CONN_OPEN, _bound_memory, [limit])
    server.bind(evt.EVT_REQUESTED, server.check_caller)
    server.bind(evt.EVT_REJECTED, _log_rejection)
    server.bind(evt.EVT_C_STORE, _store, [inbox, limit])
    threading.Thread(target=server.serve_forever, args=[0.2], daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        socketserver.BaseServer.shutdown(server)  # pynetdicom's own is for a server that it started itself.
        server.server_close()
        for association in server.active_associations:
            with suppress(OSError):
                association.abort()
