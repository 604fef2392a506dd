"""Rows as images, eyes or patients. Training and the audit both count here, so a threshold means the same in both."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems
from fas_monai.stats.groups import MISSING, UNKNOWN, fold
from fas_monai.tables.eyes import NO_EYES, read_sides
from fas_monai.tables.patients import read_patients
from fas_monai.tables.reading import NONE, Table

Unit: TypeAlias = Literal["image", "eye", "patient"]


def _numbered(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _highest(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return pd.Series(values).groupby(codes).max().to_numpy()


@dataclass(frozen=True)
class Units:
    """Each row's `patient` as a code, and its `side`, which is empty if the eye is unknown.

    An image of unknown side counts as an eye of its own. The methods take a value for each row, and give one for
    each unit, in the order of `codes`. `fields` is the number of gradable images that clear an eye.

    >>> units = Units("patient", np.array([7, 7, 7, 9]), np.array(["left", "left", "right", ""]))
    >>> units.scores(np.array([0.25, 0.75, 0.375, 0.125])).tolist()
    [0.75, 0.125]
    """

    unit: Unit
    patient: np.ndarray
    side: np.ndarray
    eye_column: str | None = None
    fields: int | None = None
    has_eyes: bool = True

    def take(self, rows: np.ndarray) -> "Units":
        return replace(self, patient=self.patient[rows], side=self.side[rows])

    @cached_property
    def eyes(self) -> np.ndarray:
        """Each row's eye, as a code."""
        rows = len(self.side)
        within = np.where(self.side == "", rows + np.arange(rows), _numbered(self.side))
        return _numbered(_numbered(self.patient) * 2 * rows + within)

    @property
    def left_or_right(self) -> np.ndarray:
        """`side`, with codes such as 1 and 2 as left and right. Which is which does not matter to a patient."""
        codes = np.unique(self.side[self.side != ""])
        return np.select([self.side == "", np.isin(self.side, codes[:1])], ["", "left"], "right")

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's unit, from 0 without gaps."""
        if self.unit == "image":
            return np.arange(len(self.patient))
        return self.eyes if self.unit == "eye" else _numbered(self.patient)

    def scores(self, score: np.ndarray) -> np.ndarray:
        """The score of each unit's worst gradable image. NaN is ungradable.

        A patient with an ungradable eye is ungradable, since that eye may be the worse one.
        """
        if self.unit == "image":
            return score
        of_eyes = _highest(score, self.eyes)[self.eyes]
        return np.where(self.highest(np.isnan(of_eyes)), np.nan, self.highest(of_eyes))

    def without(self, excluded: np.ndarray) -> np.ndarray:
        """Marks the rows of the units that have no `excluded` row. The rest of such a unit could be the healthy eye."""
        return ~self.highest(excluded)[self.codes] if excluded.any() else ~excluded

    def highest(self, values: np.ndarray) -> np.ndarray:
        return _highest(values, self.codes)

    def labels(self, label: np.ndarray) -> np.ndarray:
        """The highest label or grade of each unit's rows."""
        return self.highest(label)

    def patients(self) -> np.ndarray:
        return self.highest(self.patient)

    def varies(self, values: np.ndarray) -> np.ndarray:
        """Whether each unit's rows have several values other than NaN."""
        return self.highest(values) > -self.highest(-values)

    def groups(self, codes: np.ndarray) -> np.ndarray:
        """The known group of each unit's rows. It is unknown if they have several."""
        return np.where(self.varies(np.where(codes == UNKNOWN, np.nan, codes)), UNKNOWN, self.highest(codes))


def _refuse_nameless(patients: pd.Categorical, flag: str) -> None:
    if nameless := [name for name in patients.categories if name and fold(name) in MISSING]:
        raise InputError(f"{flag} would take all the rows whose id is {nameless[0]!r} for one patient's. Fill it in.")


def read_units(
    table: Table,
    unit: Unit,
    patient_column: str | None,
    eye: str | None = None,
    images: str | None = None,
    eye_flag: str = "eye",
    fields: int | None = None,
) -> Units:
    """Without a `patient_column`, each row is a patient. `eye` and `images` name the columns of eyes and of files."""
    problems, rows = Problems(table.source), len(table.frame)
    if not patient_column or patient_column.casefold() == NONE:
        return Units(unit, np.arange(rows), np.full(rows, ""), None, fields, eye != NO_EYES)
    patients = pd.Categorical(read_patients(table.column(patient_column), problems))
    side, column = read_sides(table, NONE if unit == "image" else eye, problems, images, eye_flag)
    problems.raise_any()
    if unit != "image":
        _refuse_nameless(patients, f"--unit {unit}")
    if unit == "eye" and not eye and column is None and len(patients.categories) < rows:
        raise InputError(
            f"--unit eye needs to know which eye each row shows, and no column or file name of {table.source} says. "
            f"Name the column with --{eye_flag}, or pass --{eye_flag} {NONE} if each row is one eye."
        )
    return Units(unit, patients.codes.astype(np.intp), side, column, fields, eye != NO_EYES)
