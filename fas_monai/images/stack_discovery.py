"""Tells the B-scans of one volume from single scans, for a model that takes both."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from fas_monai.core.errors import InputError
from fas_monai.images.decode import b_scan_files, decoding, is_dicom_file
from fas_monai.images.dicom import read_header
from fas_monai.images.discovery import Source, walk
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.series import FEWEST_B_SCANS, Part, natural_order, volumes_of
from fas_monai.images.stacks import is_single_picture
from fas_monai.images.vendors import heyex_exports, without_heyex_pictures
from fas_monai.stats.roc import observed

logger = logging.getLogger(__name__)

_COMPARED, _SMALL = 256, (32, 64)
# How often two neighbours are more alike than two other B-scans. Unrelated scans give 0.5, and volumes 0.7 to 1.
_NEIGHBOURS_ALIKE = 0.65


def _is_a_stack(parts: Sequence[Part]) -> bool:
    """For single-frame instances of one eye and size. They are of one series, or else each has a series of its own."""
    distinct = list({(part.instance, part.number): part for part in parts}.values())
    has_positions = len({tuple(part.positions) for part in distinct} - {()}) == len(distinct)
    if len({part.series for part in distinct}) == 1:
        return len(distinct) >= (2 if has_positions else FEWEST_B_SCANS)
    has_numbers = len({part.number for part in distinct} - {None}) == len(distinct)
    return len(distinct) >= FEWEST_B_SCANS and (has_positions or has_numbers)


def group_b_scans(files: Sequence[Path], kind: ImageKind) -> list[tuple[Path, ...]]:
    """The DICOM files of each volume together, and every other file alone."""
    studies: dict[tuple[str, bool], list[Part]] = defaultdict(list)
    for file in files:
        with suppress(InputError), decoding():  # A file that fails here is refused on its own later.
            if is_dicom_file(file):
                kind.check_header(header := read_header(file))
                part = Part.of(file, header)
                is_single = part.frames == 1 and not header.get("ConcatenationUID")
                studies[str(header.get("StudyInstanceUID", "")), is_single].append(part)
    volumes = [
        tuple(part.path for part in volume)
        for (_, is_single), parts in studies.items()
        for volume in volumes_of(parts)
        if not is_single or _is_a_stack(volume)
    ]
    grouped = {path for volume in volumes for path in volume}
    return volumes + [(file,) for file in files if file not in grouped]


def _are_numbered_in_a_row(files: Sequence[Path]) -> bool:
    """Whether their names differ in one number alone, which rises by one."""
    names = [re.split(r"(\d+)", file.name.casefold()) for file in files]
    varying = [part for part in zip(*names, strict=False) if len(set(part)) > 1]
    if len(set(map(len, names))) > 1 or len(varying) != 1 or not varying[0][0].isdecimal():
        return False
    return bool(np.all(np.diff(list(map(int, varying[0]))) == 1))


def _neighbours_are_alike(files: Sequence[Path], kind: ImageKind) -> bool:
    """A file that cannot be read is passed over."""
    shapes, small = set(), []
    for file in files[:_COMPARED]:
        with suppress(InputError):
            if np.ptp(pixels := kind.decode(file).mean(axis=0)):
                shapes.add(pixels.shape)
                small.append(np.asarray(Image.fromarray(pixels).resize(_SMALL, Image.Resampling.BOX)).ravel())
    if len(shapes) != 1 or len(small) < FEWEST_B_SCANS:
        return False
    first, second = np.triu_indices(len(small), 1)
    likeness = np.nan_to_num(np.corrcoef(small)[first, second])
    return bool(observed(likeness, (second - first == 1) * 1, np.arange(len(first))).auc()[0] >= _NEIGHBOURS_ALIKE)


def is_folder_of_a_volume(folder: Path, kind: ImageKind) -> bool:
    """A data set's unrelated pictures may be numbered too, and each of those must get a result of its own."""
    with suppress(InputError), decoding():
        files = b_scan_files(folder)
        are_pictures = len(files) >= FEWEST_B_SCANS and all(map(is_single_picture, files))
        return are_pictures and _are_numbered_in_a_row(files) and _neighbours_are_alike(files, kind)
    return False


def find_scans(root: Path, kind: ImageKind) -> list[Source]:
    """Each volume under a folder, and every other file that is not hidden."""
    found, loose = [], []
    for folder, files in walk(root, hidden=False):
        if heyex_exports(folder):
            files = without_heyex_pictures(folder, files)
        elif is_folder_of_a_volume(folder, kind):
            found.append(Source(folder, (folder,)))
            files = list(set(files) - set(b_scan_files(folder)))
        loose += files
    if found:
        advice = "To score their pictures one by one, list those in a --manifest."
        logger.info("Folders of pictures that are each taken for one volume: %d. %s", len(found), advice)
    for paths in group_b_scans(sorted(loose, key=natural_order), kind):
        fills_folder = len(paths) > 1 and set(paths) == set(b_scan_files(paths[0].parent))
        found.append(Source(paths[0].parent if fills_folder else paths[0], paths))
    if not found:
        raise InputError(f"There are no images under {root}.")
    return sorted(found, key=lambda source: natural_order(source.name))
