"""From the inbox to results, answers and tables."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence

from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.instances import BATCH_SIZES, Instance, Reader, score
from fas_monai.errors import InputError
from fas_monai.serve.inbox import Arrival, Inbox

logger = logging.getLogger(__name__)

MOST_CRASHES = 4
_PAUSE, _PAUSE_AFTER_FAULT = 0.2, 5


def _counts(names: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(names.items()))


class Worker:
    """`wait` is the seconds without a new image after which a visit is taken to be complete."""

    def __init__(self, deployment: Deployment, inbox: Inbox, wait: float) -> None:
        self.deployment, self.inbox, self.wait = deployment, inbox, wait
        self._started = time.monotonic()
        self._are_tables_stale, self._tables_due = True, 0.0

    def _results(self, arrivals: Sequence[Arrival]) -> list[Instance]:
        model, instances = self.deployment.model, []
        names = {self.inbox.path(arrival): arrival.name for arrival in arrivals}
        if min(arrival.crashes for arrival in arrivals) > MOST_CRASHES:
            # Even its header may be what crashes, so a last attempt does not open it.
            is_opened = min(arrival.crashes for arrival in arrivals) == MOST_CRASHES + 1
            for path, name in names.items():
                instances.append(
                    Reader([path], names.__getitem__, model).identify([path]) if is_opened else Instance(name)
                )
                instances[-1].refusal = f"the service stopped {MOST_CRASHES} times while it read this image"
            return instances
        reader = Reader(list(names), names.__getitem__, model)
        for start in range(0, len(reader.images), size := BATCH_SIZES[model.spatial_dims]):
            score(batch := [reader.read(paths) for paths in reader.images[start : start + size]], model)
            instances += batch
        return instances

    def _score_next(self) -> bool:
        dims = self.deployment.model.spatial_dims
        arrivals = self.inbox.oldest(BATCH_SIZES[dims]) if dims == 2 else self.inbox.quiet_study(self.wait)
        if lost := [arrival for arrival in arrivals if not self.inbox.path(arrival).exists()]:
            logger.warning("Files that were taken out of %s before they were scored: %d.", self.inbox.folder, len(lost))
            self.inbox.remove(lost)
        elif arrivals:
            with self.inbox.risking(arrivals):
                instances = self._results(arrivals)
            rows = self.deployment.add(instances)
            self.inbox.remove(arrivals)
            self._are_tables_stale = True
            # A refusal's reason may quote the header, so it is in results.csv alone.
            logger.info("Images: %s. Waiting: %d.", _counts(Counter(row.status for row in rows)), len(self.inbox))
        return bool(arrivals)

    def _answer_visits(self) -> None:
        if time.monotonic() < self._started + self.wait:
            return  # A sender that a stop has cut off gets the same time to go on.
        # Volumes have had their wait in the inbox.
        before = time.time() - self.wait * (self.deployment.model.spatial_dims == 2)
        if referrals := Counter(self.deployment.answer_visits(before, self.inbox.lacks)):
            self._are_tables_stale = True
            logger.info("Visits: %s.", _counts(referrals))

    def write_tables(self) -> None:
        """Long tables are written less often, so that they take a twentieth of the time at most."""
        start = time.monotonic()
        try:
            self.deployment.write_tables()
            self._are_tables_stale, pause = False, 1.0
        except (InputError, OSError) as error:  # As while a spreadsheet holds one. The ledger keeps the rows.
            cause = error if isinstance(error, OSError) else "one was edited, and is no longer such a table"
            logger.warning("results.csv and referrals.csv wait, since they cannot be written: %s.", cause)
            pause = _PAUSE_AFTER_FAULT
        self._tables_due = time.monotonic() + max(pause, 20 * (time.monotonic() - start))

    def step(self) -> bool:
        """Returns whether there were images to score."""
        has_scored = self._score_next()
        self._answer_visits()
        if self._are_tables_stale and time.monotonic() >= self._tables_due:
            self.write_tables()
        return has_scored

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                if not self.step():
                    time.sleep(_PAUSE)
            except OSError as error:  # As when the disk is full. What is in the inbox stays there.
                logger.warning("Scoring waits: %s", error)
                time.sleep(_PAUSE_AFTER_FAULT)
        self.write_tables()
