"""Finds the images under a folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fas_monai.core.errors import InputError
from fas_monai.images.decode import PICTURES, b_scan_files, decoding, has_suffix, is_dicom_file, pages
from fas_monai.images.dicom import read_header
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.series import Part, natural_order, volumes_of
from fas_monai.images.vendors import without_heyex_pictures


class Source(NamedTuple):
    """One input: the path that names it, and those that `decode` reads. Only a DICOM volume has several."""

    name: Path
    paths: tuple[Path, ...]


def walk(root: Path, *, hidden: bool) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder once, through links too, with its files. One that cannot be opened stands as its own only file."""
    if not root.is_dir():
        raise InputError(f"There is no folder {root}.")
    walked = {root.resolve()}
    errors: list[OSError] = []
    for name, folders, files in os.walk(root, onerror=errors.append, followlinks=True):
        targets = {Path(name, f).resolve(): f for f in sorted(folders, reverse=True) if hidden or f[0] != "."}
        folders[:] = [folder for target, folder in targets.items() if target not in walked]
        walked |= set(targets)
        yield Path(name), [Path(name, file) for file in files if hidden or file[0] != "."]
    yield from ((Path(error.filename), [Path(error.filename)]) for error in errors)


def group_volumes(files: Sequence[Path], kind: ImageKind, b_scans: int) -> list[tuple[Path, ...]]:
    """The DICOM files of each volume together, and every other file alone."""
    parts = []
    for file in files:
        with suppress(InputError), decoding():  # A file that fails here is refused on its own later.
            if is_dicom_file(file):
                kind.check_header(header := read_header(file))
                parts.append(Part.of(file, header))
    grouped = {part.path for part in parts}
    volumes = [tuple(part.path for part in volume) for volume in volumes_of(parts, b_scans)]
    return volumes + [(file,) for file in files if file not in grouped]


def _is_one_picture(path: Path) -> bool:
    with suppress(InputError), decoding():
        if has_suffix(path, (".tif", ".tiff")):
            with Image.open(path) as file:
                return len(pages(file)) == 1
    return has_suffix(path, PICTURES)


def find_images(root: Path, kind: ImageKind, b_scans: int = 0) -> list[Source]:
    """Every file that is not hidden. For a 3D model, a folder of single images is one volume, as is a DICOM series."""
    folders = dict(walk(root, hidden=False))
    found, loose = [], []
    for folder, files in folders.items():
        files = without_heyex_pictures(folder, files) if kind.spatial_dims == 3 else files
        pictures = set(filter(_is_one_picture, files)) if kind.spatial_dims == 3 else set()
        if len(pictures) > 1 and pictures == set(b_scan_files(folder)):
            found.append(Source(folder, (folder,)))
            files = [file for file in files if file not in pictures]
        loose += files
    loose.sort(key=natural_order)
    for paths in group_volumes(loose, kind, b_scans) if kind.spatial_dims == 3 else ((file,) for file in loose):
        fills_folder = len(paths) > 1 and set(paths) == set(b_scan_files(paths[0].parent))
        found.append(Source(paths[0].parent if fills_folder else paths[0], paths))
    if not found:
        raise InputError(f"There are no images under {root}.")
    return sorted(found, key=lambda source: natural_order(source.name))
