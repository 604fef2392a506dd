"""A volume that was scored B-scan by B-scan."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fas_monai.core.files import digest
from fas_monai.images.admission import Verdict

# A volume is not cleared if more than this share of its B-scans have no result, or of those in its centre.
MOST_WITHHELD = 0.25
# The centre of a 6 mm macular volume is the 1 mm around the fovea, where oedema matters most.
_CENTRE = 1 / 6


class StackedScan(NamedTuple):
    """One B-scan, as in `images.stacks.BScan`. `logits` are None until it is scored, and where it is withheld."""

    number: int
    file: Path
    frame: int | None
    verdict: Verdict
    content: str = ""
    logits: np.ndarray | None = None
    early: np.ndarray | None = None


def ranges(numbers: Iterable[int]) -> str:
    """In a form that no spreadsheet takes for a date.

    >>> ranges([3, 4, 5, 9])
    '3 to 5; 9'
    """
    ordered = np.array(sorted(numbers), int)
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
    return "; ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if len(run))


@dataclass(frozen=True)
class Stack:
    """`scans` are in the order in which they were read, and `gap` says why the volume lacks some, if it does.

    `decisions.stacks.decided` sets the `deciding` B-scan, and the numbers of the `positive` ones.
    """

    scans: tuple[StackedScan, ...]
    gap: str = ""
    deciding: StackedScan | None = None
    positive: tuple[int, ...] = ()

    def with_scans(self, scans: Iterable[StackedScan]) -> Self:
        return replace(self, scans=tuple(scans))

    @property
    def scored(self) -> list[StackedScan]:
        return [scan for scan in self.scans if scan.logits is not None]

    @property
    def withheld(self) -> list[StackedScan]:
        return [scan for scan in self.scans if scan.verdict.reason]

    @property
    def content(self) -> str:
        contents = sorted(scan.content for scan in self.scans if scan.content)
        return digest(contents)[:32] if contents else ""

    @property
    def logits(self) -> np.ndarray:
        """Each output's highest."""
        return np.max([scan.logits for scan in self.scored], axis=0)  # type: ignore[arg-type]

    @property
    def has_several_files(self) -> bool:
        return len({scan.file for scan in self.scans}) > 1

    @property
    def verdict(self) -> Verdict:
        """It is `ok` if enough of the volume was seen to clear it."""
        count, withheld = len(self.scans), self.withheld
        usual = Counter(scan.verdict for scan in withheld).most_common(1)[0][0] if withheld else Verdict()
        if len(withheld) == count:
            return usual._replace(reason=f"none of its {count} B-scans has a result, mostly as {usual.reason}")
        if self.gap:
            return Verdict("ungradable", self.gap)
        if len(withheld) > MOST_WITHHELD * count:
            reason = f"{len(withheld)} of its {count} B-scans have no result, mostly as {usual.reason}"
            return Verdict("ungradable", reason)
        centre = [n for n in range(1, count + 1) if abs(n - (count + 1) / 2) <= max(_CENTRE * count / 2, 0.5)]
        central = [scan for scan in withheld if scan.number in centre]
        if len(central) > MOST_WITHHELD * len(centre):
            numbers = ranges(scan.number for scan in central)
            return Verdict("ungradable", f"its centre has no result (B-scan {numbers}), as {central[0].verdict.reason}")
        return Verdict()
