"""A page of a run's images: a sample of each class as the network sees it, and the withheld ones as they came."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fas_monai.audit.page import render
from fas_monai.core.errors import InputError, listing
from fas_monai.core.private import replacing_privately
from fas_monai.images.thumbnails import data_url, thumbnail
from fas_monai.runs.outcome import label_of
from fas_monai.runs.record import RunRecord
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.splits import SHARES
from fas_monai.tables.tasks.binary import Binary
from fas_monai.training.datasets.cache import image_item
from fas_monai.training.datasets.cohort import Cohort

_COLUMNS = {2: 6, 3: 2}  # By the images' dimensions. A volume takes the room of three slices.
_MOST_REASONS = 12
_CLIPPED = 0.005


class Tile(NamedTuple):
    """`pixels` is None for a file that cannot be decoded."""

    caption: str
    pixels: np.ndarray | None


class Section(NamedTuple):
    """`tiles` are a sample of the `total` images."""

    title: str
    total: int
    tiles: list[Tile]


def _classes(manifest: Manifest, finding: str | None) -> dict[str, np.ndarray]:
    """A mask of the manifest's rows for each grade, class or finding, by its heading."""
    task, targets = manifest.task, manifest.targets
    if task.name == Binary.name and task.outputs == 1:
        label = label_of(manifest)
        positive, negative = (
            f"{label.column} = {listing(values or [])}" for values in (label.positive, label.negative)
        )
        of_finding = f" for {finding}" * bool(finding)
        return {f"Positive{of_finding}: {positive}": targets[:, 0] == 1, f"Negative: {negative}": targets[:, 0] == 0}
    steps = targets[:, : task.ordered_outputs].sum(axis=1)
    classes = {f"Grade {grade}": steps == step for step, grade in enumerate(task.scale)}
    classes |= {
        task.output_names[output]: targets[:, output] == 1 for output in range(task.ordered_outputs, task.outputs)
    }
    return classes if task.scale else classes | {"None of the findings": ~(targets == 1).any(axis=1)}


def _tile(cohort: Cohort, row: int, *, prepared: bool) -> Tile:
    manifest, path, verdict = cohort.manifest, cohort.manifest.paths[row], cohort.verdicts[row]
    remark = f", {verdict}" * bool(verdict.reason) if prepared else f", {cohort.split[row]} split"
    caption = f"{path.name}, row {manifest.rows[row]}{remark}"
    try:
        if prepared:
            return Tile(caption, thumbnail(cohort.prepared(image_item(path, cohort.as_stored))["image"]))
        return Tile(caption, thumbnail(torch.from_numpy(cohort.prepared.kind.decode(path, cohort.as_stored))))
    except InputError:
        return Tile(caption, None)


def _section(cohort: Cohort, title: str, rows: Sequence[int], most: int, *, prepared: bool) -> Section:
    sample = np.sort(np.random.default_rng(0).permutation(rows)[:most])
    return Section(title, len(rows), [_tile(cohort, row, prepared=prepared) for row in sample])


def _withheld(cohort: Cohort) -> list[tuple[str, list[int]]]:
    """The rows that the network does not get, from the most common reason."""
    rows = defaultdict(list)
    for split in SHARES:
        for row in np.setdiff1d(cohort.rows(split), cohort.admitted_rows(split)):
            rows[str(cohort.verdicts[row])].append(row)
    return sorted(rows.items(), key=lambda reason: -len(reason[1]))


def write_contact_sheet(cohort: Cohort, record: RunRecord, path: Path) -> None:
    """The classes come from the training split alone, so the page shows no test label."""
    training, columns = cohort.admitted_rows("train"), _COLUMNS[cohort.prepared.kind.spatial_dims]
    masks = _classes(cohort.manifest, (record.settings.get("finding") or {}).get("name"))
    classes = {name: rows for name, mask in masks.items() if len(rows := training[mask[training]])}
    each, reasons = columns * (2 if len(classes) == 2 else 1), _withheld(cohort)
    with torch.random.fork_rng(devices=[]):  # A user's own preprocessing may draw random numbers.
        seen = [_section(cohort, name, rows, each, prepared=True) for name, rows in classes.items()]
    withheld = [_section(cohort, reason, rows, columns, prepared=False) for reason, rows in reasons[:_MOST_REASONS]]
    # One scale for all, so that a class that is brighter than another looks it.
    values = [tile.pixels.ravel()[::7] for section in seen for tile in section.tiles if tile.pixels is not None]
    page = render(
        "training/contact_sheet.html",
        synthetic=record.synthetic,
        seen=seen,
        withheld=withheld,
        others=sum(len(rows) for _, rows in reasons[_MOST_REASONS:]),
        scale=np.quantile(np.concatenate(values), [_CLIPPED, 1 - _CLIPPED]) if values else (0, 1),
        columns=columns,
        is_volume=cohort.prepared.kind.spatial_dims == 3,
        as_png=partial(data_url, lossless=True),
    )
    with replacing_privately(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
