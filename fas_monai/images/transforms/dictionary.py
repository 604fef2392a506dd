"""Decoding and preprocessing as MONAI dictionary transforms."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform
from torch.nn import functional as F

from fas_monai.core.errors import InputError
from fas_monai.images.decode import decode
from fas_monai.images.transforms.fundus import natural_fundus, prepare_fundus


class LoadImageFiled(MapTransform):
    """Reads a path as a tensor from 0 to 1: (1 or 3, rows, columns), or (1, B-scans, rows, columns) in 3D."""

    def __init__(self, keys: KeysCollection, spatial_dims: int) -> None:
        super().__init__(keys)
        self.spatial_dims = spatial_dims

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        images = {key: decode(data[key], self.spatial_dims, data.get("as_stored")) for key in self.keys}
        return {**data, **{key: torch.from_numpy(image) for key, image in images.items()}}


def _prepare_oct(volume: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    if volume.min() == volume.max():
        raise InputError("the volume is blank")
    # Averaging first keeps speckle from aliasing where an axis shrinks.
    shrunk = F.adaptive_avg_pool3d(volume, tuple(map(min, volume.shape[1:], size)))  # type: ignore[arg-type]
    volume = F.interpolate(shrunk[None], size=tuple(size), mode="trilinear")[0]
    return (volume - volume.mean()) / volume.std().clamp(min=1e-12)


class PrepareRetinad(MapTransform):
    """Makes a network's input of the given `size`: a fundus photograph for two numbers, an OCT volume for three.

    Values are rounded to half precision, so that a cache of half the size gives exactly the same input.
    The key `retina`, if it is there, has the mask that admission found, and is used up.
    """

    def __init__(self, keys: KeysCollection, size: Sequence[int], preprocess: str = "contrast") -> None:
        super().__init__(keys)
        self.size, self.preprocess = tuple(size), preprocess
        self.shape = (3 if len(size) == 2 else 1, *size)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        fundus, result = {"contrast": prepare_fundus, "colour": natural_fundus}[self.preprocess], dict(data)
        for key in self.keys:
            image, mask = torch.as_tensor(data[key]).as_subclass(torch.Tensor).float(), result.pop("retina", None)
            image = fundus(image, self.size, mask) if len(self.size) == 2 else _prepare_oct(image, self.size)
            result[key] = image.half().float()
        return result
