"""Finds the retina in an OCT B-scan, and makes a network's input of its band. Depth runs down the rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

if TYPE_CHECKING:
    from torch import Tensor

GRID = (128, 64)
_WHITE = 0.95  # of the scan's highest value, which leaves room for JPEG's ringing
_TISSUE = 0.25  # of the way from the background to the brightest layers
_MARGIN = 0.1  # of the band's height, on either side


class Scan(NamedTuple):
    """`pixels` has the background's level in place of wedges and print. The other two are of shape `GRID`.

    `level` is the brightness without speckle, from 0 for the background to 1 for the brightest layers.
    """

    pixels: np.ndarray
    level: np.ndarray
    tissue: np.ndarray


def resized(plane: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """It averages where an axis shrinks, so that speckle does not alias."""
    picture = Image.fromarray(plane.astype(np.float32))
    return np.array(picture.resize((size[1], size[0]), Image.Resampling.BILINEAR))


def as_grey(image: np.ndarray) -> np.ndarray:
    """Lines and print in colour on a grey scan, channel first, take the grey of the pixels beside them."""
    grey, coloured = image.mean(axis=0), np.ptp(image, axis=0) > 0.15 * image.max()
    # A scan in false colours is coloured all over its retina.
    if not 0 < coloured.mean() < 0.1:
        return grey
    nearest = ndimage.distance_transform_edt(ndimage.maximum_filter(coloured, 3), None, False, True)
    return grey[tuple(nearest)]


def _wedges(is_white: np.ndarray) -> np.ndarray:
    """An export that aligns its scans fills the frame with white, from the top or the bottom of a column."""
    return np.logical_and.accumulate(is_white) | np.logical_and.accumulate(is_white[::-1])[::-1]


def _without(scan: np.ndarray, marks: np.ndarray) -> np.ndarray:
    if not marks.any():
        return scan
    marks = ndimage.maximum_filter(marks, 5)
    return np.where(marks, 0 if marks.all() else np.quantile(scan[~marks], 0.3), scan).astype(np.float32)


def _tissue(level: np.ndarray) -> np.ndarray:
    """The bright regions that are wide. Shadows and fluid may part a retina, and print is narrow or thin."""
    regions, _ = ndimage.label(level > _TISSUE)
    areas = np.bincount(regions.ravel(), minlength=2)[1:]
    return np.isin(regions, 1 + np.flatnonzero(areas >= 0.15 * areas.max()))


def find_tissue(scan: np.ndarray) -> Scan:
    is_white = scan > _WHITE * scan.max()
    scan = _without(scan, _wedges(is_white))
    smooth = ndimage.median_filter(resized(scan, GRID), (5, 3))
    background, brightest = np.quantile(smooth, [0.3, 0.99])
    level = (smooth - background) / max(brightest - background, 1e-12)
    tissue = _tissue(level)
    is_near = resized(ndimage.maximum_filter(tissue, (9, 3)), scan.shape) > 0
    return Scan(_without(scan, is_white & ~is_near & (scan > brightest)), level, tissue)


def band(tissue: np.ndarray, rows: int) -> slice:
    """The rows that hold the retina, in a scan with so many. `tissue` is that of one scan, or of several stacked."""
    found = np.flatnonzero(tissue.reshape(-1, *GRID).any(axis=(0, 2)))
    if not len(found):
        return slice(0, rows)
    ends = np.array([found[0], found[-1] + 1]) * rows / GRID[0]
    top, bottom = (ends + np.array([-_MARGIN, _MARGIN]) * np.ptp(ends)).clip(0, rows)
    return slice(int(top), int(np.ceil(bottom)))


def prepare_bscan(scan: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The retina's band, from -2 for the background to 2 for the brightest layers, as ImageNet's pictures range.

    The retina is not flattened, since that gave no measurable gain at a site that was left out of training.
    """
    found = find_tissue(scan)
    crop = resized(found.pixels[band(found.tissue, len(scan))], size)
    low, high = np.quantile(crop, [0.1, 0.995])  # The margins are background, and a sixth of the crop.
    return (4 * ((crop - low) / max(high - low, 1e-12)).clip(0, 1) - 2).astype(np.float32)


def prepare_bscans(scans: "Tensor", size: Sequence[int]) -> "Tensor":
    """From (N, rows, columns) to (N, *size). Each B-scan is prepared on its own, and a blank one gives -2."""
    import torch

    return torch.from_numpy(np.stack([prepare_bscan(scan, size) for scan in scans.float().numpy()]))
