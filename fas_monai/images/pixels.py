"""What all readers share: the size limit, and values from 0 to 1."""

import math
from collections.abc import Sequence

import numpy as np

from fas_monai.core.errors import InputError, listing

MAX_VALUES = 500_000_000


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise InputError(f"its shape {tuple(shape)} is over the limit of {MAX_VALUES:,} values")
    if not math.prod(shape):
        raise InputError("the image is empty")


def without_gaps(values: np.ndarray, marked: np.ndarray | None = None) -> np.ndarray:
    """Give a scan's "no data" the level of its background. That is NaN, or one value far beyond all others."""
    if values.dtype.kind not in "uif" or (values.dtype.itemsize == 1 and marked is None):
        return values
    valid = np.isfinite(values) if marked is None else ~marked
    # A mark fills whole edges of a scan, so a sample shows where the true values end.
    sample = np.unique(values.ravel()[:: values.size // 200_003 * 2 + 1].astype(float))
    sample = sample[np.isfinite(sample)][1:-1]
    if len(sample) >= 16:
        reach = 20 * (sample[-1] - sample[0])
        far = valid & ((values < sample[0] - reach) | (values > sample[-1] + reach))
        if len(np.unique(values[far])) <= 2:
            valid &= ~far
    if valid.all():
        return values
    if valid.mean() < 0.25:
        raise InputError(f"{1 - valid.mean():.0%} of it is marked as holding no data")
    return np.where(valid, values, np.quantile(values[valid], 0.25, method="lower"))


def unit_range(values: np.ndarray, fixed_scale: bool = False) -> np.ndarray:
    """8 and 16 unsigned bits are divided by their type's maximum. Other types state no range, and get the image's own.

    With `fixed_scale` a value means the same in every image: integers are divided as unsigned ones of 8 or 16 bits
    are, and floats stay as they are. The result may then lie outside 0 to 1.
    """
    if values.dtype.kind not in "buif":
        raise InputError(f"it holds {values.dtype} values, not real numbers")
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        return values.astype(np.float32) / np.iinfo(values.dtype).max
    kind, size, values = values.dtype.kind, values.dtype.itemsize, values.astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError("it holds NaN or infinite values")
    if fixed_scale:
        return values if kind in "bf" else values / (255 if size == 1 else 65535)
    values -= min(values.min(), 0)
    top = values.max()
    return values / (1 if top <= 1 else max(top, 255))


def over_black(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :3] * pixels[..., 3:] if pixels.shape[-1] == 4 else pixels


def stack(frames: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {frame.shape for frame in frames}) > 1:
        raise InputError(f"its frames differ in size: {listing(sorted(shapes))}")
    return np.stack(frames)
