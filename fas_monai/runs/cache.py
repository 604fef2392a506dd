"""Decoded and preprocessed images on disk."""

import logging
import math
import shutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from fas_monai.admission.examination import VERSION
from fas_monai.data.decode import AsStored
from fas_monai.errors import InputError
from fas_monai.files import digest, replacing, stamp

logger = logging.getLogger(__name__)


def image_item(path: Path, as_stored: AsStored | None) -> dict[str, Any]:
    """An image as the item of a data list."""
    return {"image": str(path), **({"as_stored": as_stored} if as_stored else {})}


def image_key(item: Mapping[Any, Any]) -> str:
    """What an item's image is cached under. It changes with the file, and with how the file is read."""
    return digest((VERSION, item.get("as_stored"), stamp(Path(item["image"]))))[:32]


class Cachedd(Transform):
    """Runs the decoding and preprocessing once for each image, and maps the result from disk in half precision.

    An entry is one file that appears whole, so any number of processes can build and read the cache without a lock.
    MONAI's caches hold float32 in memory, or miss that a file has changed.

    Args:
        transforms: from a path to the prepared image.
        folder: the cache, or None to use none.
        settings: all else that the result depends on.
    """

    def __init__(self, transforms: Sequence[Callable], folder: Path | None, settings: Any) -> None:
        self.transforms, self.folder, self.settings = transforms, folder, repr(settings)

    def _entry(self, item: Mapping[Any, Any]) -> Path | None:
        return self.folder and self.folder / f"{digest((self.settings, image_key(item)))}.npy"

    def make_room(self, images: Sequence[Mapping[str, Any]], shape: Sequence[int]) -> int:
        """Say what these items take, and refuse if the disk lacks it. Returns how many are still to be decoded."""
        lacking = sum(not (entry and entry.exists()) for entry in map(self._entry, images))
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            each, free = 2 * math.prod(shape) / 1e6, shutil.disk_usage(self.folder).free / 1e6
            sizes = f"{len(images) * each:,.0f} MB in {self.folder}, of which {lacking * each:,.0f} MB are new"
            if lacking * each > free:
                raise InputError(
                    f"The cache needs {sizes}, and the disk has {free:,.0f} MB free. "
                    "Move it with --cache_dir, or pass --cache false."
                )
            logger.info("The cache takes %s.", sizes)
        return lacking

    def in_half_precision(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        if entry := self._entry(data):
            try:
                # The copy closes the file at once, or a large batch would run out of file handles.
                return {**data, "image": torch.from_numpy(np.array(np.lib.format.open_memmap(entry, mode="r")))}
            except (FileNotFoundError, ValueError):  # It is new, or something has damaged it.
                pass
        prepared = data
        for transform in self.transforms:
            prepared = transform(prepared)
        image = prepared["image"].as_subclass(torch.Tensor).half().contiguous()
        if entry:
            with replacing(entry) as scratch, scratch.open("wb") as file:
                np.save(file, image.numpy())
        return {**data, "image": image}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, "image": self.in_half_precision(data)["image"].float()}
