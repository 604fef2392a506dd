"""Looks for what predicts the label without the image: a column, the order of the ids, the files' size and format."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
import pandas as pd

from fas_monai.core.files import stamp
from fas_monai.images.admission import ImageMeasurements
from fas_monai.runs.leakage import Association, Leakage, Source
from fas_monai.stats.one_variable import PatientFolds, quantile_bins
from fas_monai.tables.cells import folded
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.ordering import natural_ranks
from fas_monai.tables.pigment import PIGMENT, THIRD
from fas_monai.tables.reading import column_key

_SITE: Final = "site"
_NUMBERS = re.compile(r"\d+")
_AXES = ("the images' width", "the images' height", "the number of B-scans")


class Variable(NamedTuple):
    """Only the order of its `values` counts."""

    source: Source
    name: str
    values: np.ndarray


def _of_ids(manifest: Manifest, rows: np.ndarray) -> Iterator[Variable]:
    """Folders and the words of a file's name are left out, since so many data sets name them after the class."""
    if manifest.patients is not None:
        yield Variable("ids", "the order of the patient ids", natural_ranks(manifest.patients.iloc[rows]))
    numbers = pd.Series(["n".join(_NUMBERS.findall(manifest.paths[row].name)) for row in rows]) + "n"
    yield Variable("ids", "the numbers in the file names", natural_ranks(numbers))


def _of_files(paths: Sequence[Path], images: Sequence[ImageMeasurements]) -> Iterator[Variable]:
    yield Variable("bytes", "the files' size in bytes", np.array([sum(f[2] for f in stamp(path)) for path in paths]))
    # A DICOM file is often named by its UID, whose last number is no extension.
    extensions = ("" if (suffix := path.suffix.lower())[1:].isdigit() else suffix for path in paths)
    formats = [f"{extension} {image.family}" for extension, image in zip(extensions, images, strict=True)]
    yield Variable("files", "the files' format", natural_ranks(pd.Series(formats)))
    for axis, name in enumerate(_AXES, 1):
        lengths = [image.shape[-axis] if len(image.shape) >= axis else 0 for image in images]
        yield Variable("files", name, np.array(lengths))


def _of_columns(manifest: Manifest, rows: np.ndarray) -> Iterator[Variable]:
    """The pigment is left out, as it is measured on the image."""
    layout, labels = manifest.layout, [view.label for view in manifest.task.views]
    roles = [layout.image_column, layout.patient_column, layout.patient_ids, layout.split_column, PIGMENT, THIRD]
    taken = set(map(column_key, [*roles, *labels]))
    for name, cells in manifest.table.frame.iloc[rows].items():
        if (key := column_key(name)) not in taken:
            yield Variable(_SITE if key == _SITE else "column", f"the column '{name}'", natural_ranks(cells))


def _targets(manifest: Manifest, rows: np.ndarray) -> dict[str, np.ndarray]:
    """The labels of each question that the report answers. The only question of a task needs no name."""
    task, targets = manifest.task, manifest.targets[rows]
    first, *others = task.views
    return {first.name * bool(others): task.labels(targets)} | {view.name: targets[:, view.output] for view in others}


def _sites(manifest: Manifest, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Each site's positions in `rows`, if there are several. Together, a large site would hide a small one's fault."""
    if not (name := manifest.table.find(_SITE)):
        return {}
    cells = manifest.table.column(name).iloc[rows]
    sites = cells.groupby(folded(cells).to_numpy()).indices
    return {str(cells.iloc[at[0]]).strip(): at for key, at in sites.items() if key} if len(sites) > 1 else {}


def find_leakage(manifest: Manifest, images: Sequence[ImageMeasurements], rows: np.ndarray) -> Leakage:
    """Test every variable against every target, on these `rows` of the manifest. `images` has all of its rows."""
    variables = [
        *_of_ids(manifest, rows),
        *_of_files([manifest.paths[row] for row in rows], [images[row] for row in rows]),
        *_of_columns(manifest, rows),
    ]
    patient, targets = pd.factorize(manifest.people()[rows], sort=True)[0], _targets(manifest, rows)
    aucs = []
    for site, at in ({"": np.arange(len(rows))} | _sites(manifest, rows)).items():
        patients, tested = len(np.unique(patient[at])), (v for v in variables if not (site and v.source == "column"))
        binned = [(variable, quantile_bins(variable.values[at], patients)) for variable in tested]
        for target, labels in targets.items():
            known = labels[at] >= 0
            if (folds := PatientFolds(labels[at][known], patient[at][known])).has_both_classes:
                aucs += [(v, target, site, folds.auc(bins[known])) for v, bins in binned if np.ptp(bins[known])]
    best: dict[tuple[str, str], Association] = {}
    for variable, target, site, auc in aucs:
        low, high = auc.interval(len(aucs))
        new = Association(
            source=variable.source, variable=variable.name, target=target, site=site, auc=auc.value, low=low, high=high
        )
        old = best.setdefault((variable.name, site), new)
        best[variable.name, site] = max(old, new, key=lambda association: (association.beats_chance, association.auc))
    kept = [association for association in best.values() if association.beats_chance or not association.site]
    kept.sort(key=lambda association: -association.low)
    return Leakage(images=len(rows), patients=int(patient.max()) + 1, tests=len(aucs), associations=kept)
