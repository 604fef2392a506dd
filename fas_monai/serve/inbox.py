"""The images that were confirmed and have no result yet. A file's name holds digests, and no value of its header."""

import re
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fas_monai.deploy.origin import received_name
from fas_monai.files import replacing, sync_folder

RESERVE = 500 * 10**6
_NAME = re.compile(r"(\d+)-([0-9a-f]{16})-([0-9a-f]{16})-(\d+)\.dcm")


class FullError(Exception):
    """There is no room for an image now."""


@dataclass
class Arrival:
    """`crashes` counts the times that the process ended while this image was being scored."""

    number: int
    study: str
    instance: str
    crashes: int
    time: float

    @property
    def name(self) -> str:
        """For `results.csv` and the log. An image that is sent again has the same."""
        return f"{self.instance}.dcm"


class Inbox:
    """Any thread may add to it, and one takes from it."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity, self._lock = folder, capacity, threading.Lock()
        names = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
        found = [Arrival(int(name[1]), name[2], name[3], int(name[4]), time.monotonic()) for name in names]
        self._waiting = {arrival.number: arrival for arrival in sorted(found, key=lambda own: own.number)}
        self._last = max(self._waiting, default=0)

    def __len__(self) -> int:
        return len(self._waiting)

    def path(self, arrival: Arrival) -> Path:
        return self.folder / f"{arrival.number}-{arrival.study}-{arrival.instance}-{arrival.crashes}.dcm"

    def add(self, content: bytes, study: str, instance: str) -> None:
        """Returns once the file would outlast a loss of power."""
        with self._lock:
            if len(self) >= self.capacity:
                raise FullError(f"the backlog is at its limit of {self.capacity:,} instances")
            if shutil.disk_usage(self.folder).free < RESERVE + len(content):
                raise FullError("the disk is nearly full")
            self._last += 1
            arrival = Arrival(self._last, received_name(study), received_name(instance), 0, time.monotonic())
            with replacing(self.path(arrival)) as scratch:
                scratch.write_bytes(content)
            sync_folder(self.folder)
            self._waiting[arrival.number] = arrival

    def _arrivals(self) -> list[Arrival]:
        with self._lock:
            return list(self._waiting.values())

    def lacks(self, study: str) -> bool:
        key = received_name(study)
        return all(arrival.study != key for arrival in self._arrivals())

    def oldest(self, count: int) -> list[Arrival]:
        """Different instances, in their order. One that was there at a crash goes alone."""
        chosen: list[Arrival] = []
        for arrival in self._arrivals()[:count]:
            if chosen and (arrival.crashes or chosen[0].crashes or arrival.instance in {a.instance for a in chosen}):
                break
            chosen.append(arrival)
        return chosen

    def quiet_study(self, seconds: float) -> list[Arrival]:
        """The files of the first study that has had no new one for so long, since a volume may come in parts."""
        arrivals, before = self._arrivals(), time.monotonic() - seconds
        busy = {arrival.study for arrival in arrivals if arrival.time > before}
        study = next((arrival.study for arrival in arrivals if arrival.study not in busy), None)
        return [arrival for arrival in arrivals if arrival.study == study]

    def _count_crash(self, arrivals: Sequence[Arrival], step: int) -> None:
        for arrival in arrivals:
            self.path(arrival).rename(self.path(replace(arrival, crashes=arrival.crashes + step)))
            arrival.crashes += step

    @contextmanager
    def risking(self, arrivals: Sequence[Arrival]) -> Iterator[None]:
        """If the process dies in this block, as when a decoder crashes, the files' names will say so."""
        self._count_crash(arrivals, 1)
        yield
        self._count_crash(arrivals, -1)

    def remove(self, arrivals: Sequence[Arrival]) -> None:
        for arrival in arrivals:
            self.path(arrival).unlink(missing_ok=True)
            with self._lock:
                del self._waiting[arrival.number]
