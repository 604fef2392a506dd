"""`fas-monai serve`: its three parts, its log and its end."""

import logging
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fas_monai.core.errors import InputError, require_extra
from fas_monai.core.files import locked
from fas_monai.deploy.serve.options import ServeOptions
from fas_monai.deploy.serve.tls import toward_archive, toward_callers

logger = logging.getLogger(__name__)

INBOX = "incoming"


def _start_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", force=True)
    # These quote the values of a header that they object to.
    warnings.simplefilter("ignore")
    for library in ("pydicom", "pynetdicom", "highdicom"):
        logging.getLogger(library).propagate = False
        logging.getLogger(library).addHandler(logging.NullHandler())


def serve_folder(bundle: Path, out: Path, options: ServeOptions, stop: threading.Event) -> None:
    """Run until `stop` is set."""
    server_tls, client_tls = toward_callers(options), toward_archive(options)
    from fas_monai.deploy.folder import Deployment
    from fas_monai.deploy.model import ExportedModel
    from fas_monai.deploy.serve.forwarder import Forwarder
    from fas_monai.deploy.serve.inbox import Inbox
    from fas_monai.deploy.serve.listener import listening
    from fas_monai.deploy.serve.worker import Worker

    model = ExportedModel(bundle, options.threshold, options.device, options.fields, options.group)
    deployment = Deployment(out, model)
    if previous := deployment.previous:
        logger.info(
            "The folder's earlier results are by %s, at the threshold %s.", previous.label, previous.shown_threshold
        )
    (out / INBOX).mkdir(mode=0o700, exist_ok=True)
    with locked(out / INBOX, f"Another fas-monai serve is writing into {out}."), ThreadPoolExecutor(2) as threads:
        inbox = Inbox(out / INBOX, options.max_backlog)
        worker = Worker(deployment, inbox, options.wait)
        with listening(options, server_tls, model.kind.sop_classes, inbox) as port:
            logger.info(
                "%s is listening on %s, port %d%s. It answers a visit %g s after its last image. Images waiting: %d.",
                *(options.ae_title, options.host, port, ", with TLS" * bool(server_tls), options.wait, len(inbox)),
            )
            jobs = [threads.submit(worker.run, stop)]
            if options.forward:
                forwarder = Forwarder(out, inbox, options.forward, options.ae_title, client_tls)
                jobs.append(threads.submit(forwarder.run, stop))
            for job in jobs:  # A service with a dead part must not go on confirming images.
                job.add_done_callback(lambda _: stop.set())
            jobs[0].exception()
    for job in jobs:
        job.result()
    logger.info("Stopped. The next start scores the images that wait (%d), and answers the open visits.", len(inbox))


def run_service(bundle: str, out: str, options: ServeOptions) -> None:
    require_extra("serve", "fas-monai serve, which runs on Linux,", "pynetdicom", "highdicom", "fpdf", "uharfbuzz")
    if not out:
        raise InputError("--out needs a folder.")
    _start_log()
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    serve_folder(Path(bundle).expanduser(), Path(out).expanduser().resolve(), options, stop)
