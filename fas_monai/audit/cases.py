"""A table of predictions as checked arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, zip_longest
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from fas_monai.audit.options import Options
from fas_monai.core.errors import InputError, Problems, listing, nearest
from fas_monai.core.text import split_option
from fas_monai.stats.bootstrap import Threshold, decide
from fas_monai.stats.groups import MISSING
from fas_monai.tables.attributes import CROSS, MAX_GROUPS, Attribute, columns_of, compact, cross, read_attribute
from fas_monai.tables.cells import folded
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.eyes import may_name_eyes
from fas_monai.tables.labels import UNGRADABLE, Classes, describe_labels, is_unlabelled, read_yes_or_no
from fas_monai.tables.patient_patterns import pattern_column, with_patients
from fas_monai.tables.patients import checked_patients, describe_patients, may_name_patients, read_patients
from fas_monai.tables.pigment import PIGMENT_NOTE, THIRD
from fas_monai.tables.reading import Table, column_key, may_name_files, read_table
from fas_monai.tables.splits import default_split, find_split, names_a_split, read_split
from fas_monai.tables.status import NOTE_COLUMNS, STATUS_COLUMNS, is_synthetic, read_status
from fas_monai.tables.units import Units, read_units

Predictions: TypeAlias = pd.DataFrame | str | Path
EXCLUDED = "that the model was trained or tuned on, or that are copies", "of the same eye or patient as those"
_ROUNDING = 0.005  # The rounding error of a probability that was saved with two decimals.


class OneClassError(InputError):
    """The rows that can be counted are all positive or all negative."""


@dataclass(frozen=True)
class Cases:
    """`scores` has an array for each model, with NaN where it gave no result. Without `patients`, each row is one.

    `left_out` marks the rows that belong in no metric, under the reason. `notes` say how the table was read.
    `thresholds` has each model's, and `decisions` those that no threshold gives. `units` say how the rows are to be
    merged, and `noun` what a row is. `in_folds` says that the rows are pooled from a cross-validation.
    """

    scores: list[np.ndarray]
    label: np.ndarray
    patients: pd.Categorical | None
    attributes: list[Attribute]
    left_out: dict[str, np.ndarray] = field(default_factory=dict)
    has_status: bool = False
    synthetic: bool = False
    notes: tuple[str, ...] = ()
    thresholds: list[Threshold] = field(default_factory=list)
    units: Units | None = None
    noun: str = "image"
    in_folds: bool = False
    decisions: list[np.ndarray | None] = field(default_factory=list)
    incomplete: np.ndarray | None = None  # The first model's eyes or patients that no threshold could clear.
    rule_score: np.ndarray | None = None  # What deployment's --threshold acts on, if that is not the first score.

    @property
    def ranked(self) -> np.ndarray:
        """The rows that every model has scored."""
        return np.logical_and.reduce(~np.isnan(self.scores))

    @property
    def decided(self) -> list[np.ndarray | None]:
        """Each model's decisions, if it makes any. NaN is a retake."""
        return [
            decide(score, threshold) if decisions is None and threshold is not None else decisions
            for score, threshold, decisions in zip_longest(self.scores, self.thresholds, self.decisions)
        ]

    @property
    def usable(self) -> np.ndarray:
        return ~np.any([np.zeros(len(self.label), bool), *self.left_out.values()], axis=0)

    @property
    def exclusions(self) -> dict[str, int]:
        """How many rows each reason leaves out. A row counts under its first reason."""
        amounts, gone = {}, np.zeros(len(self.label), bool)
        for reason, rows in self.left_out.items():
            amounts[reason] = int((rows & ~gone).sum())
            gone |= rows
        return {reason: amount for reason, amount in amounts.items() if amount}

    @property
    def patient(self) -> np.ndarray:
        return np.arange(len(self.label)) if self.patients is None else self.patients.codes.astype(np.intp)

    def take(self, rows: np.ndarray) -> "Cases":
        return replace(
            self,
            scores=[score[rows] for score in self.scores],
            label=self.label[rows],
            patients=None if self.patients is None else self.patients[rows].remove_unused_categories(),
            attributes=[
                compact(column.codes[rows], column.names, column.name, column.remarks) for column in self.attributes
            ],
            left_out={reason: marked[rows] for reason, marked in self.left_out.items()},
            thresholds=[
                threshold[rows] if isinstance(threshold, np.ndarray) else threshold for threshold in self.thresholds
            ],
            units=self.units and self.units.take(rows),
            decisions=[None if decided is None else decided[rows] for decided in self.decisions],
            incomplete=None if self.incomplete is None else self.incomplete[rows],
            rule_score=None if self.rule_score is None else self.rule_score[rows],
        )

    def name_patients(self, codes: np.ndarray) -> str:
        return "" if self.patients is None else listing(self.patients.categories[codes], most=3)


def open_table(data: Predictions, name: str, options: Options, *columns: str) -> Table:
    table = Table.from_frame(data, name) if isinstance(data, pd.DataFrame) else _read_file(data, options, columns)
    if not options.patient_pattern:
        return table
    return with_patients(table, options.patient or _file_names(table), options.patient_pattern)


def _file_names(table: Table) -> str:
    names = [name for name in table.frame.columns if may_name_files(name)]
    if name := table.find("image") or (names[0] if len(names) == 1 else None):
        return name
    raise InputError(
        f"Which column of {table.source} has the file names for --patient_pattern? Name it with --patient."
    )


def _read_file(data: str | Path, options: Options, columns: Sequence[str]) -> Table:
    wanted = [*columns, options.label, options.patient or "", options.split_column or "", *columns_of(options.groups)]
    wanted += [name for name in (options.eye, options.threshold, options.decision) if isinstance(name, str)]

    def may_be_needed(column: str, cells: list[str]) -> bool:
        is_ours = column_key(column) in map(column_key, (*STATUS_COLUMNS, *NOTE_COLUMNS, "split", "fold"))
        return is_ours or may_name_patients(column) or may_name_eyes(column) or names_a_split(cells)

    return read_table(data, wanted, keep=may_be_needed, encoding=options.encoding)


def patient_column(table: Table, score: str, options: Options) -> str | None:
    if options.patient_pattern:
        return pattern_column(options.patient)
    used = [score, options.label, *columns_of(options.groups)]
    return checked_patients(table, options.patient, "patient", used, table.find("image"))


def rows_of_split(table: Table, score: str, options: Options) -> tuple[Table, list[str]]:
    """The rows that a report is about, and a note on them. A model's own training rows would flatter it."""
    name = None if options.split == "all" else find_split(table, options.split_column)
    if name is None and options.split not in (None, "all"):
        raise InputError(f"--split {options.split} needs a column of train, val and test, and {table.source} has none.")
    if name is None or (not options.split and name in map(table.find, columns_of(options.groups))):
        return table, []
    problems, patient = Problems(table.source), patient_column(table, score, options)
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


def _read_scores(column: pd.Series, optional: np.ndarray, status: np.ndarray | None, problems: Problems) -> np.ndarray:
    """NaN where the status withholds a row, or where a row that needs no score has none."""
    scored = ~optional if status is None else status == "ok"
    if status is None:
        scored[optional] = ~folded(column[optional]).isin(MISSING)
    scores = np.full(len(column), np.nan)
    scores[scored] = read_numbers(column[scored], problems)
    return scores


def _score_columns(table: Table, score: str) -> list[pd.Series]:
    names = [score] if table.find(score) else split_option(score) or [score]
    columns = [table.column(name) for name in names]
    if len({column.name for column in columns}) < len(columns):
        raise InputError(f"--score names a column twice: {score}.")
    return columns


def _added(scores: list[np.ndarray], columns: list[pd.Series], problems: Problems) -> np.ndarray:
    """The probability of any of several classes. Logits have no such sum, nor have those of "grade 2 or more"."""
    if len(scores) == 1:
        return scores[0]
    total = np.sum(scores, axis=0).round(12)  # So that 0.1 + 0.7 reaches a threshold of 0.8.
    names = " + ".join(str(column.name) for column in columns)
    is_odd = (np.min(scores, axis=0) < 0) | (total > 1 + _ROUNDING * len(scores))
    for row in columns[0].index[is_odd]:
        problems.add(row, f"{names} is not a sum of classes' probabilities, which are never negative and add up to 1")
    return np.minimum(total, 1)


def _read_threshold(
    table: Table, score: pd.Series, scored: np.ndarray, given: float | str | None, problems: Problems
) -> Threshold:
    """A column gives NaN in the rows that have no score."""
    threshold: Threshold
    if isinstance(given, str):
        if table.find(given) is None:
            hint = nearest(given, table.header)
            raise InputError(f"--threshold is {given!r}: neither a number nor a column of {table.source}.{hint}")
        threshold = np.full(len(scored), np.nan)
        threshold[scored] = read_numbers(table.column(given)[scored], problems)
    else:
        threshold = given
    if threshold is not None and np.any(threshold > 1) and any(str(cell).endswith("%") for cell in score.head(100)):
        raise InputError(f"'{score.name}' holds percentages, which are read as shares: 50% is --threshold 0.5.")
    return threshold


def distinct_specs(table: Table, specs: Sequence[str]) -> list[str]:
    """The attributes without repeats, in the order in which `read_attributes` returns them."""
    return list({table.find(spec) or spec: spec for spec in specs}.values())


def read_attributes(table: Table, options: Options, problems: Problems) -> list[Attribute]:
    specs = distinct_specs(table, options.groups)
    attributes = [read_attribute(table, spec, options.unknown, problems, options.known) for spec in specs]
    names = [attribute.name for attribute in attributes]
    return [replace(a, name=s) if names.count(a.name) > 1 else a for a, s in zip(attributes, specs, strict=True)]


def _exclusions(excluded: np.ndarray, units: Units | None) -> dict[str, np.ndarray]:
    others = ~units.without(excluded) & ~excluded if units else np.zeros_like(excluded)
    return dict(zip(EXCLUDED, (excluded, others), strict=True))


def _read_decisions(column: pd.Series, scored: np.ndarray, problems: Problems) -> np.ndarray:
    decisions = np.full(len(scored), np.nan)
    decisions[scored] = read_yes_or_no(column[scored], problems)
    return decisions


def read_cases(table: Table, score: str, options: Options, problems: Problems) -> Cases:
    """Raises one error with every bad cell, and with what `problems` already holds."""
    columns = _score_columns(table, score)
    status, labels = read_status(table, columns[0]), table.column(options.label)
    empty = is_unlabelled(labels, [*options.positive, *options.negative])
    label = Classes(options.positive, options.negative, options.ungradable).read(labels, problems)
    left_out = {"without a label": empty, "whose label is ungradable": label == UNGRADABLE}
    scores = _added(
        [_read_scores(column, label == UNGRADABLE, status, problems) for column in columns], columns, problems
    )
    threshold = _read_threshold(table, columns[0], ~np.isnan(scores), options.threshold, problems)
    decisions = (
        _read_decisions(table.column(options.decision), ~np.isnan(scores), problems) if options.decision else None
    )
    patient = patient_column(table, score, options)
    patients = read_patients(table.column(patient), problems) if patient else None
    attributes = read_attributes(table, options, problems)
    problems.raise_any()
    if not {0, 1} <= set(np.unique(label)):
        kind = "positive" if 1 in label else "negative" if 0 in label else "ungradable"
        kind += " or empty" * bool(empty.any())
        raise OneClassError(f"Every row of {table.source} is {kind} in '{options.label}'. An AUC needs both classes.")
    people = None if patients is None else pd.Categorical(patients)
    units = (
        None
        if options.unit == "image"
        else read_units(table, options.unit, patient, options.eye, fields=options.fields)
    )
    if status is not None:
        left_out |= _exclusions(status == "excluded", units)
    notes = [describe_patients(patient, options.patient_pattern), describe_labels(labels, label)]
    notes += [f"The score is the sum of {listing(repr(column.name) for column in columns)}."] * (len(columns) > 1)
    notes += [PIGMENT_NOTE] * (column_key(THIRD) in map(column_key, columns_of(options.groups)))
    if in_folds := table.find("fold") is not None and table.column("fold").nunique() > 1:
        notes.append("The column 'fold' suggests cross-validation, so the interval of an AUC near 0.5 is widened.")
    return Cases(
        [scores],
        label,
        people,
        attributes,
        left_out,
        has_status=status is not None,
        synthetic=is_synthetic(table),
        notes=tuple(dict.fromkeys([*notes, *(remark for attribute in attributes for remark in attribute.remarks)])),
        thresholds=[threshold],
        units=units,
        in_folds=in_folds,
        decisions=[decisions],
    )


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
