"""The measures of a single OCT B-scan. None of them grows with the retina's thickness or with its fluid."""

import numpy as np
from scipy import ndimage

from fas_monai.images.bscans import GRID, find_tissue, resized

_SIDE = 128
_EDGE = 0.15  # of the frame's height


def _signal(picture: np.ndarray) -> float:
    """The share of the variance that neighbouring columns have in common. Noise has none."""
    centred = picture - picture.mean()
    return float((centred[:, 2:] * centred[:, :-2]).mean() / (centred.var() + 1e-30))


def _layering(picture: np.ndarray) -> float:
    """From 1 where all edges run across the picture, through 0 where they run any way, to -1."""
    down, across = np.gradient(ndimage.gaussian_filter(picture, 1.5))
    # Unsquared, so that one strong edge, such as a black bar's, does not outweigh all the rest.
    down, across = np.abs(down).sum(), np.abs(across).sum()
    return float((down - across) / (down + across + 1e-30))


def measure_bscan(scan: np.ndarray) -> dict[str, float]:
    """docs/admission.md defines each measure."""
    pixels, level, tissue = find_tissue(scan)
    picture = resized(pixels, [min(_SIDE, *scan.shape)] * 2)
    weights = np.square(level * tissue)
    centres = (np.arange(GRID[0]) + 0.5) / GRID[0] @ weights / (weights.sum(axis=0) + 1e-12)
    # Oedema may lift the retina's surface out of the frame, and leaves its centre well inside.
    is_cut = (tissue[0] & (centres < _EDGE)) | (tissue[-1] & (centres > 1 - _EDGE))
    return {
        "signal": _signal(picture),
        "layering": _layering(picture),
        "empty": float(1 - tissue.any(axis=0).mean()),
        "cut_off": float(is_cut.mean()),
    }
