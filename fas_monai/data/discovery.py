"""Finds the images under a folder."""

import os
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


def find_images(root: Path, spatial_dims: int) -> list[Path]:
    """Every image file. For a 3D model, a folder that holds only single pictures is one volume."""
    if not root.is_dir():
        raise InputError(f"There is no folder {root}.")
    found, walked = [], set()
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        walked.add(folder.resolve())
        folders[:] = [f for f in folders if f[0] != "." and (folder / f).resolve() not in walked]
        images = [folder / file for file in files if file[0] != "." and _is_image(folder / file)]
        is_volume = spatial_dims == 3 and len(images) > 1 and all(map(_is_one_frame, images))
        found += [folder] if is_volume else images
    if not found:
        raise InputError(f"There are no images under {root}.")
    return sorted(found, key=natural_order)
