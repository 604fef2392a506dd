"""From the rows of a table to the images, eyes or patients that the metrics count."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from fas_monai.audit.cases import Cases, OneClassError
from fas_monai.audit.wording import count
from fas_monai.core.errors import InputError
from fas_monai.runs.decisions.visits import judge_units, needs_retake
from fas_monai.stats.bootstrap import Threshold
from fas_monai.stats.groups import UNKNOWN
from fas_monai.tables.attributes import compact
from fas_monai.tables.units import Units


def _mixed(units: Units, codes: np.ndarray) -> np.ndarray:
    """The patients of the units whose rows are in several groups."""
    return units.patients()[(units.groups(codes) == UNKNOWN) & (units.highest(codes) != UNKNOWN)]


def _merged(cases: Cases, units: Units) -> Cases:
    """A row for each unit."""

    def shared(threshold: Threshold) -> Threshold:
        if not isinstance(threshold, np.ndarray):
            return threshold
        if len(mixed := units.patients()[units.varies(threshold)]):
            raise InputError(
                f"The rows of one {units.unit} must share a threshold, and these patients' do not: "
                f"{cases.name_patients(mixed)}. Cross-validation must keep each patient in one fold."
            )
        return units.highest(threshold)

    assert cases.patients is not None
    if (label := units.labels(cases.label)).all():
        raise OneClassError(f"Every {units.unit} is positive. An AUC needs both classes.")
    return replace(
        cases,
        scores=list(map(units.scores, cases.scores)),
        thresholds=list(map(shared, cases.thresholds)),
        decisions=[None if decided is None else judge_units(units, decided) for decided in cases.decided],
        incomplete=needs_retake(units, cases.scores[0]),
        rule_score=None if cases.rule_score is None else units.scores(cases.rule_score),
        label=label,
        patients=pd.Categorical.from_codes(units.patients(), cases.patients.categories),
        attributes=[
            compact(units.groups(column.codes), column.names, column.name, column.remarks)
            for column in cases.attributes
        ],
        units=None,
    )


def _with_all_images(merged: Cases, rows: Cases, units: Units) -> Cases:
    """A clinic's answer rests on every image of an eye or a patient, whether or not anyone labelled it."""
    is_counted = units.highest(rows.usable)
    return replace(
        merged,
        decisions=[None if decided is None else judge_units(units, decided)[is_counted] for decided in rows.decided],
        incomplete=needs_retake(units, rows.scores[0])[is_counted],
        rule_score=None if rows.rule_score is None else units.scores(rows.rule_score)[is_counted],
    )


def units_of(cases: Cases) -> Units | None:
    """How these usable cases are merged, if they are."""
    if not len(cases.label) or cases.units is None or cases.patients is None:
        return None
    return replace(cases.units, patient=cases.patient)


def _about_the_eyes(cases: Cases, units: Units, has_one_eye: np.ndarray) -> Iterator[str]:
    if units.eye_column is None and units.unit == "eye":
        yield "No column of eyes was used, so each row counted as an eye of its own."
    elif units.eye_column is None:
        yield "No column of eyes was used, so a patient could be cleared without images of both, unlike in deployment."
    else:
        yield f"The column '{units.eye_column}' said which eye each row shows."
        if unknown := int((units.side == "").sum()):
            effect = "counted as an eye of its own" if units.unit == "eye" else "could refer, and cleared no eye"
            yield f"The eye is unknown in {count(unknown, 'row')}, and each of those {effect}."
        if units.unit == "patient" and (alone := int(has_one_eye.sum())):
            yield f"Only one eye was counted for {count(alone, 'patient')}, who need a retake unless it refers them."
    if differing := int(replace(units, unit="eye").varies(cases.label).sum()):
        yield f"In {count(differing, 'eye')} the images' labels differ, and the eye counted as positive."


def _about_the_units(cases: Cases, units: Units, has_one_eye: np.ndarray) -> Iterator[str]:
    yield f"The metrics count {count(units.codes.max() + 1, units.unit)}, from {count(len(units.codes), 'row')}."
    if units.has_eyes:
        yield from _about_the_eyes(cases, units, has_one_eye)
    for attribute in cases.attributes:
        if len(mixed := _mixed(units, attribute.codes)):
            yield f"'{attribute.name}' varies within {count(len(mixed), units.unit)}, whose group counted as unknown."


def counted_cases(cases: Cases) -> tuple[Cases, list[str]]:
    """The cases that the metrics count, and sentences on the rows that were left out or merged."""
    phrases = [f"{count(amount, 'row')} {reason}" for reason, amount in cases.exclusions.items()]
    counted, notes = merged_cases(cases)
    return counted, [f"Left out of every metric: {'; '.join(phrases)}."] * bool(phrases) + notes


def merged_cases(cases: Cases) -> tuple[Cases, list[str]]:
    """The cases that the metrics count, and sentences on how they were merged."""
    notes = []
    given, total, cases = cases, len(cases.label), replace(cases.take(cases.usable), left_out={})
    if units := units_of(cases):
        whole = units_of(given)
        assert whole
        is_counted = whole.highest(given.usable)
        if unlabelled := int((is_counted[whole.codes] & ~given.usable).sum()):
            notes.append(
                f"Of those left out, {count(unlabelled, 'row')} still took part in the decision on their {units.unit}, "
                "as in deployment."
            )
        notes += _about_the_units(cases, units, ~whole.varies(whole.eyes)[is_counted])
        cases = replace(_with_all_images(_merged(cases, units), given, whole), noun=units.unit)
    for label, kind in enumerate(("negative", "positive")):
        if label not in cases.label[cases.ranked]:
            raise OneClassError(
                f"Of the {total:,} rows, no {kind} case has a score: the images are ungradable or refused. "
                "An AUC needs both classes."
            )
    return cases, notes
