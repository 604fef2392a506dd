"""Finds the images under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from fas_monai.data.decode import ARRAYS, NIFTI, PICTURES, has_suffix, is_dicom, natural_order
from fas_monai.errors import InputError


def _is_image(path: Path) -> bool:
    try:
        return has_suffix(path, PICTURES + ARRAYS + NIFTI) or (path.name != "DICOMDIR" and is_dicom(path))
    except OSError:
        return True  # It gets a row that says why it cannot be read.


def _is_one_frame(path: Path) -> bool:
    import pydicom
    from PIL import Image

    try:
        if has_suffix(path, (".tif", ".tiff")):
            with Image.open(path) as file:
                return getattr(file, "n_frames", 1) == 1
        if has_suffix(path, PICTURES + ARRAYS + NIFTI):
            return has_suffix(path, PICTURES)
        return int(pydicom.dcmread(path, stop_before_pixels=True).get("NumberOfFrames") or 1) == 1
    except (OSError, ValueError, pydicom.errors.InvalidDicomError):
        return False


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


def find_images(root: Path, spatial_dims: int) -> list[Path]:
    """Every image file. For a 3D model, a folder that holds only single pictures is one volume."""
    found = []
    for folder, files in walk(root, hidden=False):
        images = list(filter(_is_image, files))
        is_volume = spatial_dims == 3 and len(images) > 1 and all(map(_is_one_frame, images))
        found += [folder] if is_volume else images
    if not found:
        raise InputError(f"There are no images under {root}.")
    return sorted(found, key=natural_order)
