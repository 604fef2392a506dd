"""Which kind of image a manifest holds: an OCT bundle follows it, and a bundle for another kind says so."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fas_monai.core.errors import InputError
from fas_monai.core.files import stamp
from fas_monai.core.flags import Encoding, Flags, ResolvedPath
from fas_monai.images.admission.bscan import layering
from fas_monai.images.bscans import as_grey
from fas_monai.images.decode import decode
from fas_monai.tables.eye_columns import image_rows
from fas_monai.tables.manifest import Layout, Manifest, image_paths
from fas_monai.training.settings.common import Columns

T = TypeVar("T")

_SAMPLE = 7
# The median `layering` of a sample is 0.43 for real B-scans, and about 0 for fundus and skin images. Between these two
# limits either bundle takes the images.
_LEAST_OF_BSCANS, _MOST_OF_PHOTOGRAPHS = 0.1, 0.2


class _Source(Flags):
    manifest: ResolvedPath | None
    dataset_dir: ResolvedPath | None
    image_column: Columns
    encoding: Encoding


def _sample(rows: Sequence[T]) -> list[T]:
    return list(rows[:: max(-(-len(rows) // _SAMPLE), 1)])


def _oct_kind_of(path: Path) -> str | None:
    """None for a file that cannot be read."""
    for name, spatial_dims in (("oct_volume", 3), ("bscan", 2)):
        with suppress(InputError):
            decode(path, spatial_dims)
            return name
    return None


@cache  # A study asks for each of its runs.
def _usual_kind(manifest: Path, root: Path, column: str, encoding: str | None, version: str) -> str:
    table, column = image_rows(Layout(image_column=column).read(manifest, encoding), column)
    cells = table.column(column)
    kinds = [_oct_kind_of(path) for path in image_paths(cells.iloc[_sample(range(len(cells)))], root)]
    return "bscan" if kinds.count("bscan") > kinds.count("oct_volume") else "oct_volume"


def oct_kind(**flags: Any) -> str:
    """`bscan` if most of a sample of the manifest's images are single, and else `oct_volume`.

    The arguments are the flags as they were typed. Training reads the manifest again, and reports its faults.
    """
    source = _Source(**flags)
    if source.manifest and source.manifest.is_file():
        root, column = source.dataset_dir or source.manifest.parent, source.image_column or "image"
        with suppress(InputError):
            return _usual_kind(source.manifest, root, column, source.encoding, repr(stamp(source.manifest)))
    return "oct_volume"


def check_not_mixed(manifest: Manifest, kind: str, unreadable: Sequence[int]) -> None:
    """Add a problem if one of the rows that could not be read as this kind of OCT image is of the other kind."""
    if kind not in ("bscan", "oct_volume"):
        return
    for index in unreadable:
        if _oct_kind_of(manifest.paths[index]) not in (None, kind):
            example = f"row {manifest.rows[index]} is {'a volume' if kind == 'bscan' else 'a single B-scan'}"
            manifest.problems.add(
                -1, f"it mixes volumes and single B-scans ({example}): give each a manifest of its own"
            )
            return


def check_bundle(paths: Sequence[Path], kind: str) -> None:
    """Refuse B-scans for a fundus bundle, and other pictures for an OCT bundle. Each would learn from them, badly."""
    if kind not in ("fundus", "bscan"):
        return
    values = []
    for path in _sample(paths):
        with suppress(InputError):
            values.append(layering(as_grey(decode(path, 2))))
    if values and kind == "fundus" and np.median(values) > _MOST_OF_PHOTOGRAPHS:
        raise InputError(
            "The manifest's images are OCT B-scans, and this bundle is for fundus images. "
            "Train on them with oct_resnet_fas or oct_densenet_fas."
        )
    if values and kind == "bscan" and np.median(values) < _LEAST_OF_BSCANS:
        raise InputError(
            "The manifest's images are no OCT B-scans: they show no layers that run from left to right. "
            "Use fundus_resnet_fas for fundus images, and general_resnet_fas for others."
        )
