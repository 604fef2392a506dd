"""The images that were confirmed and whose visit has no answer yet. A name holds digests, and no value of a header."""

import re
import shutil
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fas_monai.core.files import sync_folder
from fas_monai.core.private import replacing_privately
from fas_monai.deploy.origin import masked
from fas_monai.deploy.schema import LedgerImage

RESERVE = 500 * 10**6
WAITING, SCORED, FAILED = "dcm", "scored", "failed"
_NAME = re.compile(rf"(\d+)-([0-9a-f]{{16}})-([0-9a-f]{{16}})-(\d+)\.({WAITING}|{SCORED})")


class FullError(Exception):
    """There is no room for an image now."""


@dataclass
class Arrival:
    """`patient` stands for the patient's id, or for the study where there is none.

    `crashes` counts the times that the process died while it decoded this image. After the machine has run out of
    memory with it, it waits until `not_before`.
    """

    number: int
    patient: str
    instance: str
    crashes: int
    time: float
    state: str = WAITING
    not_before: float = 0

    @property
    def name(self) -> str:
        """The file name in `results.csv`. It stays the same when the image is sent again."""
        return f"{self.instance}.dcm"

    @property
    def is_suspect(self) -> bool:
        return bool(self.crashes or self.not_before)


class Inbox:
    """Any thread may add to it, and one takes from it.

    A scored image stays until its visit is answered, so that a new model can score all of an open visit again.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity, self._lock = folder, capacity, threading.Lock()
        names = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
        found = [Arrival(int(name[1]), name[2], name[3], int(name[4]), time.monotonic(), name[5]) for name in names]
        found.sort(key=lambda arrival: arrival.number)
        self._waiting = {arrival.number: arrival for arrival in found if arrival.state == WAITING}
        self._scored = {arrival.instance: arrival for arrival in found if arrival.state == SCORED}
        self._last = found[-1].number if found else 0

    def __len__(self) -> int:
        return len(self._waiting)

    def path(self, arrival: Arrival) -> Path:
        return self.folder / f"{arrival.number}-{arrival.patient}-{arrival.instance}-{arrival.crashes}.{arrival.state}"

    def add(self, content: bytes, patient: str, instance: str) -> None:
        """Returns once the file would outlast a loss of power."""
        with self._lock:
            if len(self) >= self.capacity:
                raise FullError(f"the backlog is at its limit of {self.capacity:,} instances")
            if shutil.disk_usage(self.folder).free < RESERVE + len(content):
                raise FullError("the disk is nearly full")
            self._last += 1
            arrival = Arrival(self._last, masked(patient), masked(instance), 0, time.monotonic())
            with replacing_privately(self.path(arrival)) as scratch:
                scratch.write_bytes(content)
            sync_folder(self.folder)
            self._waiting[arrival.number] = arrival

    def _arrivals(self) -> list[Arrival]:
        with self._lock:
            return list(self._waiting.values())

    def pending(self) -> "Pending":
        return Pending({name for arrival in self._arrivals() for name in (arrival.patient, arrival.instance)})

    def _ready(self) -> Iterator[Arrival]:
        """The arrivals that may be scored now. A postponed one blocks later ones of its patient or instance."""
        now, held = time.monotonic(), set[str]()
        for arrival in self._arrivals():
            if arrival.not_before > now or held & {arrival.patient, arrival.instance}:
                held |= {arrival.patient, arrival.instance}
            else:
                yield arrival

    def oldest(self, count: int) -> list[Arrival]:
        """The next batch, of distinct instances in their order. One that was in a failed batch is scored alone."""
        chosen: list[Arrival] = []
        for arrival in self._ready():
            is_again = arrival.instance in {earlier.instance for earlier in chosen}
            if chosen and (len(chosen) == count or is_again or arrival.is_suspect or chosen[0].is_suspect):
                break
            chosen.append(arrival)
        return chosen

    def quiet_patient(self, seconds: float) -> list[Arrival]:
        """The files of the first patient who has had no new one for so long, since a volume may come in parts."""
        arrivals, before = list(self._ready()), time.monotonic() - seconds
        busy = {arrival.patient for arrival in arrivals if arrival.time > before}
        patient = next((arrival.patient for arrival in arrivals if arrival.patient not in busy), None)
        return [arrival for arrival in arrivals if arrival.patient == patient]

    def _rename(self, arrival: Arrival, crashes: int, state: str) -> None:
        self.path(arrival).rename(self.path(replace(arrival, crashes=crashes, state=state)))
        arrival.crashes, arrival.state = crashes, state

    @contextmanager
    def counting_crashes(self, arrivals: Sequence[Arrival]) -> Iterator[None]:
        """If the process dies in this block, as when a decoder crashes, the files' names will say so."""
        for arrival in arrivals:
            self._rename(arrival, arrival.crashes + 1, WAITING)
        try:
            yield
        finally:
            for arrival in arrivals:
                self._rename(arrival, arrival.crashes - 1, WAITING)

    def finish(self, arrival: Arrival, state: str = SCORED) -> None:
        """Take an image off the queue once its result is stored. A `FAILED` file is kept for the user."""
        self.release_one(arrival.instance)
        if self.path(arrival).exists():
            self._rename(arrival, arrival.crashes, state)
            self._scored |= {arrival.instance: arrival} if state == SCORED else {}
        with self._lock:
            del self._waiting[arrival.number]

    def release_one(self, instance: str) -> None:
        if arrival := self._scored.pop(instance, None):
            self.path(arrival).unlink(missing_ok=True)

    def release(self, needed: Collection[str]) -> None:
        """Delete the scored images, except those with these UIDs."""
        for instance in self._scored.keys() - set(map(masked, needed)):
            self.release_one(instance)

    def score_again(self, uids: Collection[str]) -> None:
        """Queue these scored images again, in their order of arrival."""
        for instance in self._scored.keys() & set(map(masked, uids)):
            self._rename(arrival := self._scored.pop(instance), 0, WAITING)
            with self._lock:
                self._waiting = dict(sorted((self._waiting | {arrival.number: arrival}).items()))


@dataclass(frozen=True)
class Pending:
    """The patients and instances that waited to be scored at one moment."""

    names: set[str]

    def has(self, uid: str) -> bool:
        return bool(self.names) and masked(uid) in self.names

    def cannot_affect(self, images: Sequence[LedgerImage]) -> bool:
        """Whether no pending file could add to these images or correct one of them."""
        return not any(
            self.has(value) for image in images for value in (image.patient, image.study, image.uid) if value
        )
