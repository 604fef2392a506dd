"""A NIfTI image in the orientation of the DICOM that it was made from."""

from pathlib import Path
from typing import Any

import numpy as np

from fas_monai.core.errors import InputError
from fas_monai.images.pixels import check_size

NIFTI = (".nii", ".nii.gz")


def _open(path: Path) -> Any:
    import nibabel

    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image):
        raise InputError("it is not a NIfTI image")
    return image


def _by_dcm2niix(header: Any) -> bool:
    """It stores the rows from the bottom up. Where the DICOM has no geometry, it leaves its sform switched off."""
    if not (header["sform_code"] or header["qform_code"]):
        return bool(header["srow_y"][3] < 0 < header["srow_y"][1])
    affine = header.get_best_affine()
    return b"Time=" in header["descrip"].item() and np.linalg.det(affine) < 0 and affine[1, 1] >= 0


def _reversed(header: Any) -> list[bool]:
    """Which stored axes run against DICOM's: columns to the patient's left, and rows to the back of the eye."""
    from nibabel import aff2axcodes

    affine = header.get_best_affine()
    if _by_dcm2niix(header):
        return [False, True, False]
    # A script that knows no geometry writes none, or voxel sizes alone.
    plain = np.array_equal(affine, np.diag(np.abs(affine.diagonal())))
    if plain or not (header["sform_code"] or header["qform_code"]):
        return [False, False, False]
    columns, rows, _ = aff2axcodes(affine)
    mirrored = bool(np.linalg.det(affine) < 0)
    if rows not in ("A", "P"):
        return [False, mirrored, False]
    return [columns == "R", rows == "A", mirrored ^ (columns == "R") ^ (rows == "A")]


def _layout(image: Any, spatial_dims: int, by_affine: bool) -> tuple[bool, list[int]]:
    """Whether to transpose the array, and which axes to reverse after that."""
    kept = [axis for axis, length in enumerate(image.shape) if length > 1]
    shape = [image.shape[axis] for axis in kept]
    # Converters store (columns, rows, B-scans) and scripts often (B-scans, rows, columns).
    # A scan has fewer B-scans than columns, which tells the two apart.
    turn = len(shape) == 2 or (len(shape) == 3 == spatial_dims and shape[2] <= shape[0])
    if not by_affine:
        return turn, []
    turn |= len(shape) == 3 == spatial_dims and _by_dcm2niix(image.header)
    flags = [axis < 3 and _reversed(image.header)[axis] for axis in kept][:spatial_dims]
    return turn, np.flatnonzero(flags[::-1] if turn else flags).tolist()


def reversed_axes(path: Path, spatial_dims: int) -> list[int]:
    """The axes of the decoded image that its affine reverses."""
    return _layout(_open(path), spatial_dims, True)[1]


def read_nifti(path: Path, spatial_dims: int, by_affine: bool) -> np.ndarray:
    image = _open(path)
    check_size(image.shape)
    values, (turn, axes) = np.asarray(image.dataobj).squeeze(), _layout(image, spatial_dims, by_affine)
    return np.flip(values.T if turn else values, tuple(axes))
