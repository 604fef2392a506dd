"""Makes a network's input of a whole OCT volume, of shape (B-scans, rows, columns)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fas_monai.images.bscans import band, find_tissue, resized


def retinal_band(volume: Tensor) -> Tensor:
    """The rows that hold the retina in any B-scan, without white wedges, and with nothing below the background."""
    scans = [find_tissue(scan) for scan in volume.numpy()]
    # In a B-scan that a blink has emptied, noise passes for tissue at any depth.
    contrast = np.array([resized(scan.pixels, (16, 8)).std() for scan in scans])
    tissue = np.stack([scan.tissue for scan in scans])[contrast >= 0.5 * np.median(contrast)]
    rows = band(tissue, volume.shape[1])
    background = np.quantile([scan.pixels[::2, ::4] for scan in scans], 0.2)
    return torch.from_numpy(np.stack([scan.pixels[rows] for scan in scans])).float().clamp(min=float(background))


def standardised(volume: Tensor, size: Sequence[int]) -> Tensor:
    """Resized, with a channel first, and of mean 0 and variance 1."""
    # Averaging first keeps speckle from aliasing where an axis shrinks.
    shrunk = F.adaptive_avg_pool3d(volume[None], tuple(map(min, volume.shape, size)))  # type: ignore[arg-type]
    scaled = F.interpolate(shrunk[None], size=tuple(size), mode="trilinear")[0]
    return (scaled - scaled.mean()) / scaled.std().clamp(min=1e-12)
