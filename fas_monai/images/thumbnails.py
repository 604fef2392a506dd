"""Small pictures of images, for a page."""

import base64
import io
import math

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

_SIDE = 256
_B_SCANS = (0.25, 0.5, 0.75)


def thumbnail(image: torch.Tensor) -> np.ndarray:
    """From channel first to (rows, columns, 1 or 3). A volume gives a few of its B-scans, side by side."""
    image = image.reshape(*[1] * (3 - image.ndim), *image.shape)
    planes = image[None] if image.ndim == 3 else image[:, [int(at * image.shape[1]) for at in _B_SCANS]].movedim(1, 0)
    planes = planes[:, : 3 if len(image) == 3 else 1].float()
    if (longest := max(planes.shape[2:])) > _SIDE:
        size = [math.ceil(length * _SIDE / longest) for length in planes.shape[2:]]
        planes = F.interpolate(planes, size, mode="bilinear", antialias=True)
    return torch.cat(list(planes), dim=2).movedim(0, -1).numpy()


def data_url(pixels: np.ndarray, black: float = 0, white: float = 1, *, lossless: bool = False) -> str:
    """Of a thumbnail. A JPEG keeps a page of many photographs small."""
    levels = np.rint(255 * ((pixels - black) / (white - black or 1)).clip(0, 1)).astype(np.uint8)
    picture, kind = Image.fromarray(levels if levels.shape[-1] == 3 else levels[..., 0]), "png" if lossless else "jpeg"
    picture.save(file := io.BytesIO(), kind, compress_level=1, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
