"""Which files make one OCT volume, and in what order."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from fas_monai.core.errors import InputError, listing
from fas_monai.images.dicom import frame_count, stack_positions, stacks
from fas_monai.images.headers import read_eye

FEWEST_B_SCANS = 5  # The smallest raster that devices offer. A cross or a repeat has fewer.


class Part(NamedTuple):
    """What one DICOM file says of its volume. Files can share one only if they agree on `scan` and `series`."""

    path: Path
    instance: str
    scan: tuple
    series: tuple
    number: int | None
    frames: int
    positions: list[int]

    @classmethod
    def of(cls, path: Path, header: Dataset) -> "Part":
        def text(*keywords: str) -> tuple[str, ...]:
            return tuple(str(header.get(keyword, "")) for keyword in keywords)

        localizer, frames = "LOCALIZER" in (header.get("ImageType") or ()), frame_count(header)
        scan = (*text("PatientID", "SOPClassUID", "Rows", "Columns"), read_eye(header), localizer)
        series = (str(header.get("SeriesInstanceUID") or path.parent), *text("ConcatenationUID"))
        series += (*sorted(stacks(header)),) if frames > 1 else ()
        number = header.get("InConcatenationNumber") or header.get("InstanceNumber")
        instance = str(header.get("SOPInstanceUID") or path)
        return cls(
            path, instance, scan, series, number if isinstance(number, int) else None, frames, stack_positions(header)
        )


def natural_order(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path).casefold()))]


def _distinct(parts: Sequence[Part]) -> list[Part]:
    """A file that was sent twice counts once. One UID on several B-scans of a folder is a writer's slip."""
    numbered = {(part.instance, part.number): part for part in reversed(parts)}
    sloppy = len(numbered) == 1 and len(parts) > 2 and parts[0].frames == 1
    return list(parts) if sloppy else list(numbered.values())[::-1]


def _positions(parts: Sequence[Part]) -> list[int]:
    """Every frame's In-Stack Position Number, or nothing unless each frame has a distinct one."""
    positions = [position for part in parts for position in part.positions]
    return positions if len(set(positions)) == sum(part.frames for part in parts) else []


def _is_one_volume(parts: Sequence[Part], b_scans: int) -> bool:
    if all(part.frames == 1 for part in parts) or _positions(parts) or parts[0].series[1]:
        return True
    # Repeated scans each number their frames from 1. Without numbers, parts are shorter than the model's volumes.
    return not any(part.positions for part in parts) and max(part.frames for part in parts) < 0.75 * b_scans


def volumes_of(parts: Sequence[Part], b_scans: int = 0) -> list[list[Part]]:
    """The files of each volume. `b_scans` is how many a whole one is expected to have."""
    series: dict[tuple, list[Part]] = defaultdict(list)
    for part in parts:
        series[part.scan, part.series].append(part)
    found: dict[tuple, list[Part]] = defaultdict(list)
    for key, members in series.items():
        whole = _is_one_volume(_distinct(members), b_scans)
        for part in members:
            # Some anonymisers give every B-scan a series of its own. Their folder then holds them together.
            alone = len(members) == 1 and part.frames == 1
            found[(part.scan, part.path.parent) if alone else key if whole else (*key, part.instance)].append(part)
    return list(found.values())


def check_count(numbers: Sequence[int], what: str) -> None:
    """Numbers that rise by one nearly everywhere have lost a B-scan where they do not."""
    steps = np.diff(ordered := sorted(numbers))
    if len(steps) > 1 and np.median(steps) == 1 and steps.max() > 1:
        raise InputError(f"its {what} have a gap after {ordered[(steps > 1).argmax()]}, so B-scans are missing")


def frame_order(parts: Sequence[Part]) -> tuple[list[Path], np.ndarray]:
    """The files of one volume, and the order of all their frames when each file gives its frames in stack order."""
    parts = _distinct(sorted(parts, key=lambda part: natural_order(part.path)))
    numbers = [part.number for part in parts]
    if positions := _positions(parts):
        if missing := sorted(set(range(min(min(positions), 1), max(positions))) - set(positions)):
            raise InputError(f"it is part of a volume, whose B-scans {listing(missing, most=3)} are missing")
        order = np.argsort([position for part in parts for position in sorted(part.positions)])
        return [part.path for part in parts], order
    if None not in numbers and len(set(numbers)) == len(parts):
        parts = sorted(parts, key=lambda part: part.number or 0)
        check_count([part.number or 0 for part in parts], "Instance Numbers")
    elif None not in numbers and len(set(numbers)) > 1:
        raise InputError("its Instance Numbers repeat, so it holds more than one volume")
    return [part.path for part in parts], np.arange(sum(part.frames for part in parts))


def check_whole(headers: Mapping[Path, Dataset]) -> None:
    first = next(iter(headers.values()))
    total, present = first.get("InConcatenationTotalNumber"), {h.get("InConcatenationNumber") for h in headers.values()}
    if total and len(present) < total:
        raise InputError(f"it is {len(present)} of the {total} instances of a volume")


def check_names(files: Sequence[Path]) -> None:
    """The B-scans of one volume are named alike and numbered once."""
    patterns = [re.sub(r"\d+", "#", file.name.casefold()) for file in files]
    usual, count = Counter(patterns).most_common(1)[0]
    if count < 3:
        return
    if odd := [file.name for file, pattern in zip(files, patterns, strict=True) if pattern != usual]:
        raise InputError(f"{listing(odd, most=3)} is not named like its B-scans: keep one volume in each folder")
    fields = zip(*(re.findall(r"\d+", file.name) for file in files), strict=True)
    if not (counters := [numbers for numbers in fields if len(set(numbers)) == len(files)]):
        raise InputError("its files are numbered as several series: keep one volume in each folder")
    check_count(list(map(int, counters[-1])), "files' numbers")


def check_ends(frames: np.ndarray, names: Sequence[str]) -> None:
    """A localizer among the B-scans comes first or last, and is unlike its neighbour where all others are alike."""
    if len(frames) < 6:
        return
    profiles = frames[:, :, ::2].mean(axis=(2, 3))
    profiles = profiles - profiles.mean(axis=1, keepdims=True)
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True) + 1e-12
    alike = [float(a @ b) for a, b in pairwise(profiles)]
    for end in (0, -1):
        # The test of brightness spares a B-scan that a blink has emptied.
        if alike[end] < 0.6 and np.median(alike) > 0.95 and frames[end].mean() > frames[len(frames) // 2].mean():
            raise InputError(f"{names[end]} is unlike the B-scans beside it: take a localizer out of the volume")


def check_one_volume(parts: Sequence[Part]) -> None:
    """To name a folder is to say that its instances belong together, unless their headers disagree."""
    if len(found := volumes_of(parts, b_scans=2**31)) > 1:
        starts = listing((volume[0].path.name for volume in found), most=3)
        raise InputError(f"the folder holds {len(found)} series or eyes ({starts}): give each a folder of its own")
