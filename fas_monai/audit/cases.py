"""A table of predictions as checked arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from fas_monai.audit.options import Options
from fas_monai.audit.wording import count
from fas_monai.data.split import default_split, find_split, names_a_split, read_split
from fas_monai.errors import InputError, Problems, listing
from fas_monai.stats.chance import varies_within
from fas_monai.stats.groups import MISSING, UNKNOWN, fold
from fas_monai.tables.attributes import CROSS, MAX_GROUPS, Attribute, columns_of, compact, cross, read_attribute
from fas_monai.tables.cells import folded
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.labels import UNGRADABLE, Classes, describe_labels
from fas_monai.tables.patients import describe_patients, find_patients, may_name_patients, read_patients
from fas_monai.tables.reading import Table, column_key, read_table
from fas_monai.tables.status import NOTE_COLUMNS, STATUS_COLUMNS, is_synthetic, read_status

Predictions: TypeAlias = pd.DataFrame | str | Path


@dataclass(frozen=True)
class Cases:
    """`scores` has an array for each model, with NaN where it gave no result. Without `patients`, each row is one.

    `left_out` marks the rows that belong in no metric, under the reason. `notes` say how the table was read.
    """

    scores: list[np.ndarray]
    label: np.ndarray
    patients: pd.Categorical | None
    attributes: list[Attribute]
    left_out: dict[str, np.ndarray] = field(default_factory=dict)
    has_status: bool = False
    synthetic: bool = False
    notes: tuple[str, ...] = ()

    @property
    def ranked(self) -> np.ndarray:
        """The rows that every model has scored."""
        return np.logical_and.reduce(~np.isnan(self.scores))

    @property
    def usable(self) -> np.ndarray:
        return ~np.any([np.zeros(len(self.label), bool), *self.left_out.values()], axis=0)

    @property
    def patient(self) -> np.ndarray:
        return np.arange(len(self.label)) if self.patients is None else self.patients.codes.astype(np.intp)

    def take(self, rows: np.ndarray) -> "Cases":
        return replace(
            self,
            scores=[score[rows] for score in self.scores],
            label=self.label[rows],
            patients=None if self.patients is None else self.patients[rows].remove_unused_categories(),
            attributes=[compact(own.codes[rows], own.names, own.name, own.remarks) for own in self.attributes],
            left_out={reason: marked[rows] for reason, marked in self.left_out.items()},
        )

    def name_patients(self, codes: np.ndarray) -> str:
        return "" if self.patients is None else listing(self.patients.categories[codes], most=3)


def open_table(data: Predictions, name: str, options: Options, *columns: str) -> Table:
    if isinstance(data, pd.DataFrame):
        return Table.from_frame(data, name)
    wanted = [*columns, options.label, options.patient or "", options.split_column or "", *columns_of(options.groups)]

    def may_be_needed(column: str, cells: list[str]) -> bool:
        is_ours = column_key(column) in map(column_key, (*STATUS_COLUMNS, *NOTE_COLUMNS, "split"))
        return is_ours or may_name_patients(column) or names_a_split(cells)

    return read_table(data, wanted, keep=may_be_needed, encoding=options.encoding)


def _patient_column(table: Table, score: str, options: Options) -> str | None:
    return find_patients(table, options.patient, "patient", [score, options.label, *columns_of(options.groups)])


def rows_of_split(table: Table, score: str, options: Options) -> tuple[Table, list[str]]:
    """The rows that a report is about, and a note on them. A model's own training rows would flatter it."""
    name = None if options.split == "all" else find_split(table, options.split_column)
    if name is None and options.split not in (None, "all"):
        raise InputError(f"--split {options.split} needs a column of train, val and test, and {table.source} has none.")
    if name is None or (not options.split and name in map(table.find, columns_of(options.groups))):
        return table, []
    problems, patient = Problems(table.source), _patient_column(table, score, options)
    patients = read_patients(table.column(patient), Problems(table.source)) if patient else None
    split = read_split(table.column(name), patients, problems)
    if problems.found:
        problems.add(-1, f"'{name}' was taken for the split: --split all reports on every row instead")
    problems.raise_any()
    chosen = options.split or default_split(split)
    rows = np.full(len(split), chosen == "all") | (split == chosen)
    if not rows.any():
        raise InputError(f"{table.source} has no rows in the {chosen} split.")
    if rows.all():
        return table, [f"By the column '{name}', every row is in the {split[0]} split."]
    others = f"The other {(~rows).sum():,} were left out: --split all takes them too."
    return table.select(rows), [f"By the column '{name}', {rows.sum():,} rows are in the {chosen} split. {others}"]


def _read_scores(
    column: pd.Series, optional: np.ndarray, status: np.ndarray | None, options: Options, problems: Problems
) -> np.ndarray:
    """NaN where the status withholds a row, or where a row that needs no score has none."""
    scored = ~optional if status is None else status == "ok"
    if status is None:
        scored[optional] = ~folded(column[optional]).isin(MISSING)
    scores = np.full(len(column), np.nan)
    scores[scored] = read_numbers(column[scored], problems)
    if (options.threshold or 0) > 1 and any(str(cell).endswith("%") for cell in column.head(100)):
        raise InputError(f"'{column.name}' holds percentages, which are read as shares: 50% is --threshold 0.5.")
    return scores


def read_cases(table: Table, score: str, options: Options, problems: Problems) -> Cases:
    """Raises one error with every bad cell, and with what `problems` already holds."""
    status = read_status(table, table.column(score))
    label = Classes(options.positive, options.negative, options.ungradable).read(table.column(options.label), problems)
    left_out = {"whose label is ungradable": label == UNGRADABLE}
    if status is not None:
        left_out["whose image was refused"] = status == "refused"
    scores = _read_scores(table.column(score), label == UNGRADABLE, status, options, problems)
    patient = _patient_column(table, score, options)
    patients = read_patients(table.column(patient), problems) if patient else None
    specs = list({table.find(spec) or spec: spec for spec in options.groups}.values())
    attributes = [read_attribute(table, spec, options.unknown, problems, options.known) for spec in specs]
    problems.raise_any()
    if not {0, 1} <= set(np.unique(label)):
        kind = "positive" if 1 in label else "negative" if 0 in label else "ungradable"
        raise InputError(f"Every row of {table.source} is {kind} in '{options.label}'. An AUC needs both classes.")
    names = [attribute.name for attribute in attributes]
    attributes = [replace(a, name=s) if names.count(a.name) > 1 else a for a, s in zip(attributes, specs, strict=True)]
    notes = [describe_patients(patient), describe_labels(table.column(options.label), label)]
    return Cases(
        [scores],
        label,
        None if patients is None else pd.Categorical(patients),
        attributes,
        left_out,
        has_status=status is not None,
        synthetic=is_synthetic(table),
        notes=tuple(dict.fromkeys([*notes, *(remark for own in attributes for remark in own.remarks)])),
    )


def counted_cases(cases: Cases, worse_eye: bool) -> tuple[Cases, list[str]]:
    """The cases that the metrics count, and a phrase for each kind of row that is left out."""
    phrases, gone = [], np.zeros(len(cases.label), bool)
    for reason, rows in cases.left_out.items():
        phrases += [f"{count(amount, 'row')} {reason}"] if (amount := int((rows & ~gone).sum())) else []
        gone |= rows
    total, cases = len(cases.label), replace(cases.take(cases.usable), left_out={})
    cases = by_worse_eye(cases) if worse_eye and len(cases.label) else cases
    for label, kind in enumerate(("negative", "positive")):
        if label not in cases.label[cases.ranked]:
            raise InputError(
                f"Of the {total:,} rows, no {kind} case has a score: the images are ungradable or refused. "
                "An AUC needs both classes."
            )
    return cases, phrases


def by_worse_eye(cases: Cases) -> Cases:
    """One row for each patient, with the highest of their scores and of their labels.

    A patient with an ungradable image is ungradable, since that eye may be the worse one.
    """
    if cases.patients is None:
        raise InputError("--worse_eye needs --patient, the column that says which rows are one patient's.")
    if nameless := [name for name in cases.patients.categories if fold(name) in MISSING]:
        raise InputError(
            f"--worse_eye would take all the rows whose id is {nameless[0]!r} for one patient's. Fill it in."
        )
    patient = cases.patient

    def highest(values: np.ndarray) -> np.ndarray:
        return pd.Series(values).groupby(patient).max().to_numpy()

    def worse(score: np.ndarray) -> np.ndarray:
        return np.where(highest(np.isnan(score)), np.nan, highest(score))

    attributes = []
    for attribute in cases.attributes:
        known = attribute.codes != UNKNOWN
        if known.any() and len(mixed := varies_within(attribute.codes[known], patient[known])):
            raise InputError(
                f"--worse_eye needs one '{attribute.name}' for each patient, "
                f"and these have several: {cases.name_patients(mixed)}."
            )
        attributes.append(replace(attribute, codes=highest(attribute.codes)))
    label = highest(cases.label)
    if label.all():
        raise InputError("With --worse_eye every patient is positive. An AUC needs both classes.")
    patients = pd.Categorical(cases.patients.categories, cases.patients.categories)
    return replace(cases, scores=list(map(worse, cases.scores)), label=label, patients=patients, attributes=attributes)


def crossed_pairs(attributes: Sequence[Attribute]) -> tuple[list[Attribute], list[str]]:
    """Every pair of attributes that gives new groups, and a note on each pair that gives too many."""
    plain = [attribute for attribute in attributes if CROSS not in attribute.name]
    asked = [set(attribute.name.split(CROSS)) for attribute in attributes]
    crosses, notes = [], []
    for first, second in combinations(plain, 2):
        both = cross(first, second)
        if len(both.names) > MAX_GROUPS:
            notes.append(f"{both.name} is left out: it has {len(both.names)} groups and the limit is {MAX_GROUPS}.")
        elif len(both.names) > max(len(first.names), len(second.names)) and {first.name, second.name} not in asked:
            crosses.append(both)
    return crosses, notes
