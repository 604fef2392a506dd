"""The measurements of a cohort's images, taken once for all the runs that share a cache."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from fas_monai.core import processes
from fas_monai.core.backends import single_thread
from fas_monai.core.files import digest, write_text
from fas_monai.images.admission import ImageMeasurements
from fas_monai.images.admission.examination import VERSION
from fas_monai.images.kinds.base import ImageKind
from fas_monai.training.datasets.cache import PreparedImages, image_key

_SHARD = 512
WORTH_WORKERS = 200  # For fewer images, starting the workers takes longer than they save.


class MeasurementCache:
    """Measurements by `image_key`. The cache grows by whole files, so it needs no lock.

    Args:
        folder: the cache, or None to keep nothing.
    """

    def __init__(self, kind: ImageKind, folder: Path | None) -> None:
        self.folder = folder
        self._prefix = f"{VERSION}-{kind.spatial_dims if kind.is_implied else kind.name}"

    def read(self, keys: Sequence[str]) -> dict[str, ImageMeasurements]:
        """The measurements of those images that it holds."""
        stored: dict[str, Any] = {}
        for path in self.folder.glob("signs_*.json") if self.folder else ():
            stored |= json.loads(path.read_text(encoding="utf-8"))
        return {key: ImageMeasurements(**stored[self._prefix + key]) for key in keys if self._prefix + key in stored}

    def add(self, images: Mapping[str, ImageMeasurements]) -> None:
        """An unreadable image is left out, since a permission or a network drive may be back next time."""
        shard = {self._prefix + key: asdict(image) for key, image in images.items() if not image.unreadable}
        if self.folder and shard:
            write_text(self.folder / f"signs_{digest(list(shard))[:32]}.json", json.dumps(shard))


def measure_images(
    items: Sequence[dict[str, Any]], images: PreparedImages, cache: MeasurementCache, workers: int
) -> list[ImageMeasurements]:
    """Each item's measurements. A new image is decoded once, for them and for the cache of `images`.

    The processes and the cores share the work.
    """
    share = [items[index] for index in processes.share(items)]
    keys = [image_key(item) for item in share]
    known, new = cache.read(keys), {}
    lacking = {key: item for key, item in zip(keys, share, strict=True) if key not in known}
    dataset: Any = list(lacking.values())
    workers *= len(lacking) > WORTH_WORKERS
    loader = DataLoader(dataset, None, num_workers=workers, collate_fn=images.measure_and_cache)  # type: ignore[arg-type]
    with single_thread(), processes.progress_bar("Examining images", len(lacking)) as bar:
        for count, (key, image) in enumerate(zip(lacking, loader, strict=True), 1):
            known[key] = new[key] = image
            if len(new) == _SHARD or count == len(lacking):
                cache.add(new)
                new = {}
            bar.update()
    return processes.gathered(known[key] for key in keys)
