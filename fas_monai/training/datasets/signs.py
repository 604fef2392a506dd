"""The signs of a cohort's images, examined once for all the runs that share a cache."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from fas_monai.core import processes
from fas_monai.core.files import digest, write_text
from fas_monai.images.admission import ImageMeasurements, examine
from fas_monai.images.admission.examination import VERSION
from fas_monai.images.kinds.base import ImageKind
from fas_monai.training.datasets.cache import image_key

_SHARD = 512
WORTH_WORKERS = 200


def _examine(item: dict[str, Any], kind: ImageKind) -> ImageMeasurements:
    return examine([Path(item["image"])], kind, item.get("as_stored")).measurements


def signs_of(
    items: Sequence[dict[str, Any]], kind: ImageKind, cache: Path | None, workers: int
) -> list[ImageMeasurements]:
    """The processes and the cores share the work. The cache grows by whole files, so it needs no lock."""
    own = [items[place] for place in processes.share(items)]
    keys, known = (
        [f"{VERSION}-{kind.spatial_dims if kind.is_implied else kind.name}{image_key(item)}" for item in own],
        dict[str, ImageMeasurements](),
    )
    for path in cache.glob("signs_*.json") if cache else ():
        known |= {
            key: ImageMeasurements(**signs) for key, signs in json.loads(path.read_text(encoding="utf-8")).items()
        }
    lacking = {key: item for key, item in zip(keys, own, strict=True) if key not in known}
    work, new = partial(_examine, kind=kind), {}
    dataset: Any = list(lacking.values())
    loader = DataLoader(dataset, None, num_workers=workers * (len(lacking) > WORTH_WORKERS), collate_fn=work)
    with processes.progress_bar("Examining images", len(lacking)) as bar:
        for count, (key, signs) in enumerate(zip(lacking, loader, strict=True), 1):
            known[key] = signs
            if not signs.unreadable:  # A permission or a network drive may be back next time.
                new[key] = asdict(signs)
            if cache and new and (len(new) == _SHARD or count == len(lacking)):
                write_text(cache / f"signs_{digest(list(new))[:32]}.json", json.dumps(new))
                new = {}
            bar.update()
    return processes.gathered(known[key] for key in keys)
