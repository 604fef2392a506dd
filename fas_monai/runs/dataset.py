"""Images for the bundles' loaders."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose, Transform

from fas_monai.errors import InputError
from fas_monai.files import replacing, stamp


class Cachedd(Transform):
    """Runs the decoding and preprocessing once for each image, and keeps the result on disk in half precision.

    MONAI's caches hold float32 in memory, or miss that a file has changed.
    """

    def __init__(self, transforms: Sequence[Callable], folder: Path, settings: Any) -> None:
        self.transforms, self.folder, self.settings = transforms, folder, repr(settings)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        stamps = stamp(Path(data["image"]))
        stored = self.folder / f"{hashlib.sha256(ascii((self.settings, stamps)).encode()).hexdigest()}.npy"
        if not stored.exists():
            prepared = data
            for transform in self.transforms:
                prepared = transform(prepared)
            with replacing(stored) as scratch:
                np.save(scratch, prepared["image"].half().numpy())
        return {**data, "image": torch.from_numpy(np.load(stored)).float()}


class ImageDataset(Dataset):
    """Gives an image that cannot be read as zeros and a `problem`, so that one bad file does not hide the next."""

    def __init__(self, data: Sequence[dict[str, Any]], transform: Callable, shape: Sequence[int]) -> None:
        super().__init__(data, transform)
        self.shape = tuple(shape)
        # Compose would log every refusal with a dump of its input.
        self._steps = self.transform.flatten().transforms if isinstance(self.transform, Compose) else ()

    def _transform(self, index: int) -> dict[str, Any]:
        item = self.data[index]
        try:
            for transform in self._steps:
                item = transform(item)
        except InputError as error:
            return {**item, "image": torch.zeros(self.shape), "problem": str(error)}
        return {**item, "image": torch.as_tensor(item["image"]).as_subclass(torch.Tensor), "problem": ""}
