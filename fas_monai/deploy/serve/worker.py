"""From the inbox to results, answers and tables."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence

from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.instances import BATCH_SIZES, Instance, Reader, is_out_of_memory, score
from fas_monai.deploy.ledger import transaction
from fas_monai.deploy.schema import LedgerImage
from fas_monai.deploy.serve.inbox import FAILED, SCORED, Arrival, Inbox

logger = logging.getLogger(__name__)

MOST_CRASHES = 4
_PAUSE, _PAUSE_OF_TABLES, _PAUSE_AFTER_FAULT = 0.2, 1, 5


def _counts(names: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(names.items()))


class Worker:
    """`wait` is the seconds without a new image after which a visit is taken to be complete."""

    def __init__(self, deployment: Deployment, inbox: Inbox, wait: float) -> None:
        self.deployment, self.inbox, self.wait = deployment, inbox, wait
        self._started, self._tables_due, self._tables_fault = time.monotonic(), 0.0, ""
        model = deployment.model.description.key
        inbox.score_again([image.uid for image in self._open_images() if image.model != model])

    def _open_images(self) -> list[LedgerImage]:
        with transaction(self.deployment.ledger, writes=False) as ledger:
            return ledger.open_images()

    def _given_up(self, arrival: Arrival) -> Instance:
        instance, path = Instance(arrival.name), self.inbox.path
        if arrival.crashes <= MOST_CRASHES:  # Even its header may be what crashes, so a last attempt does not open it.
            with self.inbox.counting_crashes([arrival]):
                instance = Reader([path(arrival)], lambda _: arrival.name, self.deployment.model).identify(
                    [path(arrival)]
                )
        instance.refuse(f"the service died {MOST_CRASHES} times while it decoded this image")
        logger.warning("An image is given up after %d crashes, and kept in %s.", MOST_CRASHES, self.inbox.folder)
        return instance

    def _results(self, arrivals: Sequence[Arrival]) -> list[Instance]:
        """Decode and score the files. Only a crash in decoding counts against a file."""
        model = self.deployment.model
        with self.inbox.counting_crashes(arrivals):
            names = {self.inbox.path(arrival): arrival.name for arrival in arrivals}
            reader = Reader(list(names), names.__getitem__, model)
            instances = [reader.read(paths) for paths in reader.images]
        size = BATCH_SIZES[model.kind.spatial_dims] if not arrivals[0].is_suspect else 1
        for start in range(0, len(instances), size):
            score(instances[start : start + size], model)
        return instances

    def _score(self, arrivals: Sequence[Arrival]) -> None:
        has_failed = min(arrival.crashes for arrival in arrivals) >= MOST_CRASHES
        try:
            rows = self.deployment.add(list(map(self._given_up, arrivals)) if has_failed else self._results(arrivals))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            advice = " Free some, or pass another --device." * arrivals[0].is_suspect
            logger.warning("Images that wait, since the machine is out of memory: %d.%s", len(arrivals), advice)
            for arrival in arrivals:
                arrival.not_before = time.monotonic() + _PAUSE_AFTER_FAULT * arrival.is_suspect
            return
        for arrival in arrivals:
            self.inbox.finish(arrival, FAILED if has_failed else SCORED)
        # A refusal's reason may quote the header, so it is in results.csv alone.
        logger.info("Images: %s. Waiting: %d.", _counts(Counter(row["status"] for row in rows)), len(self.inbox))

    def _score_next(self) -> bool:
        takes_volumes = self.deployment.model.takes_volumes
        arrivals = self.inbox.quiet_patient(self.wait) if takes_volumes else self.inbox.oldest(BATCH_SIZES[2])
        if lost := [arrival for arrival in arrivals if not self.inbox.path(arrival).exists()]:
            logger.warning("Files that were taken out of %s before they were scored: %d.", self.inbox.folder, len(lost))
            for arrival in lost:
                self.inbox.finish(arrival)
        elif arrivals:
            self._score(arrivals)
        return bool(arrivals)

    def _answer_visits(self) -> None:
        if time.monotonic() < self._started + self.wait:
            return  # A sender that a stop has cut off gets the same time to go on.
        quiet = 0 if self.deployment.model.takes_volumes else self.wait  # Volumes have had their wait in the inbox.
        if referrals := Counter(self.deployment.answer_visits(quiet, self.inbox.pending().cannot_affect)):
            logger.info("Visits: %s.", _counts(referrals))

    def write_tables(self) -> None:
        """This also restores a table that was moved or edited."""
        try:
            self.deployment.write_tables()
            self._tables_fault = ""
        except OSError as error:  # The ledger keeps the rows.
            if str(error) != self._tables_fault:
                logger.warning("A table waits, since it cannot be written: %s.", error)
            self._tables_fault = str(error)
        self._tables_due = time.monotonic() + _PAUSE_OF_TABLES

    def step(self) -> bool:
        """Returns whether there were images to score."""
        has_scored = self._score_next()
        self._answer_visits()
        if time.monotonic() >= self._tables_due:
            self.write_tables()
            self.inbox.release([image.uid for image in self._open_images()])
        return has_scored

    def run(self, stop: threading.Event) -> None:
        self.write_tables()
        while not stop.is_set():
            try:
                if not self.step():
                    stop.wait(_PAUSE)
            except (OSError, MemoryError) as error:  # As when the disk is full. What is in the inbox stays there.
                logger.warning("Scoring waits: %s", str(error) or "the machine is out of memory")
                stop.wait(_PAUSE_AFTER_FAULT)
        self.write_tables()
        self.inbox.release([image.uid for image in self._open_images()])
