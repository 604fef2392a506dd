"""A fundus photograph as its retina's local contrast, or in its own colours."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional as F

from fas_monai.core.errors import InputError
from fas_monai.images.retina import bounds, find_retina

_BLUR_GRID = 80
_BLUR_SIGMA = 2.0  # of the 80 cells: 8 pixels in a picture of 320
_RIM = 0.0125


def _resize(image: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    return F.interpolate(image[None], size=tuple(size), mode="bilinear", antialias=True)[0]


def _square(image: torch.Tensor, size: Sequence[int], mask: np.ndarray | None) -> torch.Tensor:
    """The square around the retina, on black: three colours and the mask."""
    mask = find_retina(image.numpy()).mask if mask is None else mask
    if not mask.any():
        raise InputError("the image is blank")
    rows, columns = bounds(mask)
    if min(rows.stop - rows.start, columns.stop - columns.start) < 16:
        raise InputError("no retina of 16 pixels or more was found")
    inside = torch.from_numpy(mask[rows, columns].astype(np.float32))[None]
    layers = torch.cat([image[:, rows, columns].expand(3, -1, -1) * inside, inside])
    tall, wide = (max(layers.shape[1:]) - length for length in layers.shape[1:])
    return _resize(F.pad(layers, (wide // 2, wide - wide // 2, tall // 2, tall - tall // 2)), size)


def natural_fundus(image: torch.Tensor, size: Sequence[int], mask: np.ndarray | None = None) -> torch.Tensor:
    """Crop to a square around the retina and even out the exposure. The colours stay, from 0 to 1."""
    layers = _square(image, size, mask)
    bright = layers[:3].amax(dim=0)[layers[3] >= layers[3].max() / 2].quantile(0.99)
    return (layers[:3] * 0.9 / bright.clamp(min=1e-12)).clamp(0, 1)


def prepare_fundus(image: torch.Tensor, size: Sequence[int], mask: np.ndarray | None = None) -> torch.Tensor:
    """Crop to a square around the retina, subtract a blur, mask the rim and scale to unit contrast."""
    layers = _square(image, size, mask)
    # Blurring the mask too, and dividing by it, keeps the dark surround from leaving a halo.
    coarse = ndimage.gaussian_filter(_resize(layers, (_BLUR_GRID, _BLUR_GRID)).numpy(), _BLUR_SIGMA, axes=(1, 2))
    blurred = _resize(torch.from_numpy(coarse), size)
    background = blurred[:3] / blurred[3].clamp(min=1e-3)
    rim = 2 * max(round(_RIM * size[0]), 1) + 1
    keep = torch.from_numpy(ndimage.minimum_filter(layers[3].numpy() > 0.99, rim, mode="constant"))
    if not keep.any():
        raise InputError("no retina was found")
    contrast = (layers[:3] - background) * keep
    area = 3 * keep.sum()
    # The floor keeps the noise of a featureless picture from being blown up. It scales with the exposure.
    scale = (contrast.square().sum() / area).sqrt() + 0.01 * (background * keep).sum() / area
    return (contrast / scale.clamp(min=1e-12)).clamp(-8, 8)
