"""The measures of a single OCT B-scan. None of them grows with the retina's thickness or with its fluid."""

import numpy as np
from scipy import ndimage

from fas_monai.images.bscans import GRID, find_tissue, resized

_SIDE = 128
# Shares of the frame's height. At the bottom only the choroid is lost at first, so the retina may come nearer.
_NEAR_TOP, _NEAR_BOTTOM = 0.15, 0.9


def _signal(picture: np.ndarray) -> float:
    """The share of the detail's variance that columns two apart have in common. Noise has none."""
    # Even an empty scan fades with depth.
    centred = picture - ndimage.uniform_filter1d(picture, len(picture) // 4 | 1, axis=0)
    return float((centred[:, 2:] * centred[:, :-2]).mean() / (centred.var() + 1e-30))


def layering(picture: np.ndarray) -> float:
    """From 1 where all edges run across the picture, through 0 where they run any way, to -1."""
    scale = min(_SIDE / min(picture.shape), 1)
    smooth = ndimage.gaussian_filter(resized(picture, [round(scale * side) for side in picture.shape]), 1.5)
    # Unsquared, so that one strong edge, such as a black bar's, does not outweigh all the rest.
    down, across = (np.abs(np.diff(smooth, axis=axis)).sum() for axis in (0, 1))
    return float((down - across) / (down + across + 1e-30))


def measure_bscan(scan: np.ndarray) -> dict[str, float]:
    """`empty` and `cut_off` are the shares of columns with no tissue, and whose retina the frame cuts off."""
    pixels, level, tissue = find_tissue(scan)
    picture = resized(pixels, [min(_SIDE, *scan.shape)] * 2)
    weights = np.square(level * tissue)
    centres = (np.arange(GRID[0]) + 0.5) / GRID[0] @ weights / (weights.sum(axis=0) + 1e-12)
    # Oedema may lift the retina's surface out of the frame, and leaves its centre well inside.
    is_cut = (tissue[0] & (centres < _NEAR_TOP)) | (centres > _NEAR_BOTTOM)
    return {
        "signal": _signal(picture),
        "empty": float(1 - tissue.any(axis=0).mean()),
        "cut_off": float(is_cut.mean()),
    }
