"""How a stored model reads NIfTI. One that learned from NIfTI files without their affine must see them so again."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from fas_monai.core.errors import InputError
from fas_monai.images.decode import AsStored, decoding, has_suffix
from fas_monai.images.nifti import NIFTI, reversed_axes
from fas_monai.runs.record import RunRecord


def stored_orientation(record: RunRecord, images: Callable[[], Sequence[Path]]) -> AsStored | None:
    """`images` gives the run's own, and raises `InputError` where they are not known, as for an export."""
    if record.states_orientation:
        return record.orientation
    if record.synthetic:
        return None
    spatial_dims, axes = record.settings["spatial_dims"], []
    with suppress(InputError), decoding():
        paths = images()
        if not (files := [path for path in paths if has_suffix(path, NIFTI)]):
            return None
        if 2 * len(files) > len(paths):
            axes = reversed_axes(files[0], spatial_dims)
    return {"flips": [axis in axes for axis in range(spatial_dims)]}
