"""A table of predictions as checked arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from fas_monai.audit.wording import count
from fas_monai.errors import InputError, Problems, listing
from fas_monai.flags import Flags, Replicates, Seed, Values
from fas_monai.stats.chance import varies_within
from fas_monai.stats.groups import UNKNOWN, fold
from fas_monai.tables.attributes import CROSS, MAX_GROUPS, Attribute, columns_of, compact, cross, read_attribute
from fas_monai.tables.columns import read_ids, read_labels, read_numbers
from fas_monai.tables.reading import Table, read_table
from fas_monai.tables.status import NOTE_COLUMNS, STATUS_COLUMNS, is_synthetic, read_status

Predictions: TypeAlias = pd.DataFrame | str | Path

_PATIENT_WORDS = ("patient", "subject", "participant", "person", "mrn")


class Options(Flags):
    """What `audit` and `compare` share."""

    score: str
    label: str
    groups: Values
    patient: str | None
    threshold: float | None
    positive: Values
    unknown: Values
    worse_eye: bool
    replicates: Replicates
    seed: Seed
    title: str | None
    encoding: str | None = None


@dataclass(frozen=True)
class Cases:
    """`scores` has an array for each model, with NaN where it gave no result. Without `patients`, each row is one.

    `left_out` marks the rows that belong in no metric, under the reason.
    """

    scores: list[np.ndarray]
    label: np.ndarray
    patients: pd.Categorical | None
    attributes: list[Attribute]
    left_out: dict[str, np.ndarray] = field(default_factory=dict)
    has_status: bool = False
    synthetic: bool = False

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
            attributes=[compact(own.codes[rows], own.names, own.name) for own in self.attributes],
            left_out={reason: marked[rows] for reason, marked in self.left_out.items()},
        )

    def name_patients(self, codes: np.ndarray) -> str:
        return "" if self.patients is None else listing(self.patients.categories[codes], most=3)


def open_table(data: Predictions, name: str, options: Options, *columns: str) -> Table:
    if isinstance(data, pd.DataFrame):
        return Table.from_frame(data, name)
    wanted = [*columns, options.label, options.patient or "", *columns_of(options.groups)]
    wanted += [*STATUS_COLUMNS, *NOTE_COLUMNS]
    return read_table(data, wanted, keep_others=False, encoding=options.encoding)


def read_cases(table: Table, score: str, options: Options, problems: Problems) -> Cases:
    """Raises one error with every bad cell, and with what `problems` already holds."""
    status = read_status(table, table.column(score))
    scored = np.ones(len(table.frame), bool) if status is None else status == "ok"
    scores = np.full(len(scored), np.nan)
    scores[scored] = read_numbers(table.column(score)[scored], problems)
    label = read_labels(table.column(options.label), options.positive, problems)
    patients = read_ids(table.column(options.patient), problems) if options.patient else None
    specs = list({table.find(spec) or spec: spec for spec in options.groups}.values())
    attributes = [read_attribute(table, spec, options.unknown, problems) for spec in specs]
    problems.raise_any()
    if label.min() == label.max():
        kind = "positive" if label[0] else "negative"
        raise InputError(f"Every row of {table.source} is {kind} in '{options.label}'. An AUC needs both classes.")
    names = [attribute.name for attribute in attributes]
    attributes = [replace(a, name=s) if names.count(a.name) > 1 else a for a, s in zip(attributes, specs, strict=True)]
    return Cases(
        [scores],
        label,
        None if patients is None else pd.Categorical(patients),
        attributes,
        left_out={} if status is None else {"whose image was refused": status == "refused"},
        has_status=status is not None,
        synthetic=is_synthetic(table),
    )


def counted_cases(cases: Cases, worse_eye: bool) -> tuple[Cases, list[str]]:
    """The cases that the metrics count, and a phrase for each kind of row that is left out."""
    phrases = [f"{count(int(rows.sum()), 'row')} {reason}" for reason, rows in cases.left_out.items() if rows.any()]
    total, cases = len(cases.label), replace(cases.take(cases.usable), left_out={})
    cases = by_worse_eye(cases) if worse_eye and len(cases.label) else cases
    for label, kind in enumerate(("negative", "positive")):
        if label not in cases.label[cases.ranked]:
            raise InputError(
                f"Of the {total:,} rows, no {kind} case has a score: the images are ungradable or refused. "
                "An AUC needs both classes."
            )
    return cases, phrases


def patient_caution(table: Table, options: Options, *used: str) -> list[str]:
    """A warning if the table seems to name patients and the options do not."""
    taken = {fold(name) for name in (*used, options.score, options.label, *columns_of(options.groups))}
    likely = [c for c in table.header if fold(c) not in taken and any(word in fold(c) for word in _PATIENT_WORDS)]
    if options.patient or not likely:
        return []
    return [
        f"Each row counts as a patient, but the table has the column '{likely[0]}'. "
        "If a patient has several rows, the intervals are too narrow: name the column with --patient."
    ]


def by_worse_eye(cases: Cases) -> Cases:
    """One row for each patient, with the highest of their scores and of their labels.

    A patient with an ungradable image is ungradable, since that eye may be the worse one.
    """
    if cases.patients is None:
        raise InputError("--worse_eye needs --patient, the column that says which rows are one patient's.")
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
