"""Decoding and preprocessing as MONAI dictionary transforms."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from monai.config import KeysCollection
from monai.transforms import MapTransform

from fas_monai.images.kinds import kind_of

ANY_LENGTH = -1  # In the shape of a network's input, for the B-scans of `--volume slices`.


class LoadImageFiled(MapTransform):
    """Reads a path as a tensor from 0 to 1: (1 or 3, rows, columns), or (1, B-scans, rows, columns) in 3D."""

    def __init__(self, keys: KeysCollection, spatial_dims: int, image_kind: str | None = None) -> None:
        super().__init__(keys)
        self.kind = kind_of(image_kind, spatial_dims)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        images = {key: self.kind.decode(data[key], data.get("as_stored")) for key in self.keys}
        return {**data, **{key: torch.from_numpy(image) for key, image in images.items()}}


class PrepareRetinad(MapTransform):
    """Makes a network's input of the given `size`, in the way of its `image_kind`.

    Without a kind, two numbers mean a fundus photograph and three an OCT volume. Values are rounded to half precision,
    so that a cache of half the size gives exactly the same input. The key `retina`, if it is there, has the mask that
    admission found, and is removed. A volume with a `size` of two numbers keeps its number of B-scans.
    """

    def __init__(
        self, keys: KeysCollection, size: Sequence[int], preprocess: str = "contrast", image_kind: str | None = None
    ) -> None:
        super().__init__(keys)
        self.size, self.preprocess, self.kind = tuple(size), preprocess, kind_of(image_kind, len(size))
        self.shape = (self.kind.channels, *[ANY_LENGTH] * (self.kind.spatial_dims - len(size)), *size)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.keys:
            image, mask = torch.as_tensor(data[key]).as_subclass(torch.Tensor).float(), result.pop("retina", None)
            result[key] = self.kind.prepare(image, self.size, self.preprocess, mask).half().float()
        return result
