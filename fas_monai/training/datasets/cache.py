"""Decoded and preprocessed images on disk."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import Transform

from fas_monai.core.errors import InputError
from fas_monai.core.files import digest, replacing, stamp
from fas_monai.images.admission import Examination, ImageMeasurements, examine
from fas_monai.images.decode import AsStored
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.transforms import Preparation
from fas_monai.images.transforms.dictionary import ANY_LENGTH
from fas_monai.images.transforms.preparation import example_shape

logger = logging.getLogger(__name__)

# Part of the key of all that is cached of an image. Raise it with any change to decoding or cropping.
VERSION = 3


def image_item(path: Path, as_stored: AsStored | None) -> dict[str, Any]:
    """An image as the item of a data list."""
    return {"image": str(path), **({"as_stored": as_stored} if as_stored else {})}


def image_key(item: Mapping[Any, Any]) -> str:
    """What an item's image is cached under. It changes with the file, and with how the file is read."""
    return digest((VERSION, item.get("as_stored"), stamp(Path(item["image"]))))[:32]


class PreparedImages(Transform):
    """Decodes and prepares each item's image once, and maps the result from disk in half precision.

    An entry is one file that appears whole, so any number of processes can build and read the cache without a lock.
    MONAI's caches hold float32 in memory, or miss that a file has changed.

    Args:
        folder: the cache, or None to use none.
    """

    def __init__(self, preparation: Preparation, kind: ImageKind, folder: Path | None) -> None:
        self.preparation, self.kind, self.folder = preparation, kind, folder
        self.key = preparation.key if kind.is_implied else (preparation.key, kind.name)
        self._key = repr(self.key)

    def _entry(self, item: Mapping[Any, Any]) -> Path | None:
        return self.folder and self.folder / f"{digest((self._key, image_key(item)))}.npy"

    def examine(self, item: Mapping[Any, Any]) -> Examination:
        return examine([Path(item["image"])], self.kind, item.get("as_stored"))

    def _prepare(self, item: Mapping[Any, Any], examination: Examination | None = None) -> torch.Tensor:
        """The item's `examination` saves decoding it again, unless the preparation needs another scale of values."""
        if examination and examination.pixels is not None and not self.preparation.fixed_scale:
            return self.preparation(examination.pixels, examination.retina)
        pixels = self.kind.decode(item["image"], item.get("as_stored"), self.preparation.fixed_scale)
        return self.preparation(pixels)

    def shape(self, items: Sequence[Mapping[str, Any]]) -> tuple[int, ...]:
        """That of a prepared image. For a user's transforms it is that of the first item that passes them, if any."""
        if step := self.preparation.standard_step:
            return step.shape
        for item in items:
            with suppress(InputError):
                return tuple(self._prepare(item).shape)
        return ()

    def count_uncached(self, items: Sequence[Mapping[str, Any]]) -> int:
        return sum(not (entry and entry.exists()) for entry in map(self._entry, items))

    def make_room(self, items: Sequence[Mapping[str, Any]], shape: Sequence[int]) -> None:
        """Log the size of these items' cache, and refuse if the disk lacks the room."""
        if self.folder:
            lacking = self.count_uncached(items)
            if ANY_LENGTH in shape:  # A few volumes stand for all.
                counts = []
                for item in items[:: max(len(items) // 8, 1)]:
                    with suppress(InputError):
                        counts.append(self.in_half_precision(item)["image"].shape[1])
                shape = example_shape(shape, round(np.mean(counts or [0])))
            self.folder.mkdir(parents=True, exist_ok=True)
            each, free = 2 * math.prod(shape) / 1e6, shutil.disk_usage(self.folder).free / 1e6
            sizes = f"{len(items) * each:,.0f} MB in {self.folder}, of which {lacking * each:,.0f} MB are new"
            if lacking * each > free:
                raise InputError(
                    f"The cache needs {sizes}, and the disk has {free:,.0f} MB free. "
                    "Move it with --cache_dir, or pass --cache false."
                )
            logger.info("The cache takes %s.", sizes)

    def measure_and_cache(self, item: Mapping[Any, Any]) -> ImageMeasurements:
        """Examine the item's image, and fill its entry of the cache from the same decoding."""
        examination = self.examine(item)
        if self.folder and examination.pixels is not None:
            with suppress(InputError):  # The cohort meets the error again, and reports it with the image's row.
                self.in_half_precision(item, examination)
        return examination.measurements

    def in_half_precision(self, data: Mapping[Any, Any], examination: Examination | None = None) -> dict[Any, Any]:
        if entry := self._entry(data):
            with suppress(FileNotFoundError, ValueError):  # It is new, or something has damaged it.
                # The copy closes the file at once, or a large batch would run out of file handles.
                return {**data, "image": torch.from_numpy(np.array(np.lib.format.open_memmap(entry, mode="r")))}
        image = self._prepare(data, examination)
        if entry:
            with replacing(entry) as scratch, scratch.open("wb") as file:
                np.save(file, image.numpy())
        return {**data, "image": image}

    def __call__(self, data: Mapping[Any, Any], examination: Examination | None = None) -> dict[Any, Any]:
        return {**data, "image": self.in_half_precision(data, examination)["image"].float()}
