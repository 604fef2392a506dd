"""The manifest: a table with a row for each image."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fas_monai.data.split import read_split
from fas_monai.errors import InputError, Problems, listing
from fas_monai.stats.groups import fold
from fas_monai.tables.attributes import Attribute, columns_of, read_crossed
from fas_monai.tables.columns import read_ids, read_labels
from fas_monai.tables.reading import Table, read_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """How a manifest is to be read. The patient and split columns are optional unless they are named."""

    image_column: str = "image"
    label_column: str = "label"
    patient_column: str | None = None
    split_column: str | None = None
    attribute: Sequence[str] = ()
    positive: Sequence[str] = ()
    unknown: Sequence[str] = ()

    def read(self, path: Path, encoding: str | None = None) -> Table:
        optional = [self.patient_column or "patient", self.split_column or "split"]
        columns = [self.image_column, self.label_column, *optional, *columns_of(self.attribute)]
        return read_table(path, columns, encoding=encoding)


def _optional(table: Table, named: str | None, default: str) -> pd.Series | None:
    return table.column(named or default) if named or table.find(default) else None


def image_paths(column: pd.Series, root: Path) -> list[Path]:
    """A path typed on Windows works elsewhere too."""
    return [(root / cell.replace("\\", "/")).resolve() for cell in column]


class Manifest:
    """A table read as labelled images. The faults of its rows are in `problems`, for the caller to add to and raise."""

    def __init__(self, table: Table, layout: Layout, root: Path) -> None:
        self.table, self.layout, self.root = table, layout, root
        self.rows: list[int] = table.frame.index.tolist()
        self.problems = problems = Problems(table.source)
        images = table.column(layout.image_column)
        self.paths = image_paths(images, root)
        first_row: dict[Path, int] = {}
        for row, cell, path in zip(self.rows, images, self.paths, strict=True):
            if cell and first_row.setdefault(path, row) != row:
                problems.add(row, f"{cell} is also in row {first_row[path]}")
        self.labels = read_labels(table.column(layout.label_column), layout.positive, problems)
        patients = _optional(table, layout.patient_column, "patient")
        self.patients = None if patients is None else read_ids(patients, problems)
        if patients is None:
            logger.warning("%s has no patient column, so each image counts as a patient of its own.", table.source)
        split = _optional(table, layout.split_column, "split")
        self.split = None if split is None else read_split(split, self.patients, problems)
        self.groups = Attribute(np.full(len(self.rows), -1), [], "")
        if layout.attribute:
            self.groups = read_crossed(table, layout.attribute, layout.unknown, problems)

    def people(self) -> np.ndarray:
        """Each row's patient, or its image where no column names patients."""
        return (self.table.column(self.layout.image_column) if self.patients is None else self.patients).to_numpy()

    def group_code(self, name: str) -> int:
        names = [fold(known) for known in self.groups.names]
        if fold(name) not in names:
            raise InputError(f"There is no group {name!r}. The groups are {listing(self.groups.names) or 'not named'}.")
        return names.index(fold(name))

    def add_image_problem(self, place: int, problem: str) -> None:
        cell = self.table.column(self.layout.image_column).iloc[place]
        self.problems.add(self.rows[place], f"{cell}: {problem}" if cell else f"{self.layout.image_column} is empty")
