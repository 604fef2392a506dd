"""Grades in order. Each output is the logit of "this grade or more"."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fas_monai.errors import InputError, Problems, listing
from fas_monai.stats.groups import fold
from fas_monai.tables.cells import report_cells
from fas_monai.tables.labels import FAULTY, UNGRADABLE, describe_labels, label_keys
from fas_monai.tables.reading import Table
from fas_monai.tasks.base import Agreement, Task, View

_MOST_GRADES = 20
_HIGHEST_STEP = 9
_INTERNATIONAL_SCALE = range(5)
_NAMES_ON_THAT_SCALE = {2: "referable", 3: "vision-threatening"}


def _whole_numbers(values: Any, flag: str) -> list[int]:
    if not values or not all(fold(value).isdecimal() for value in values):
        example = (
            "such as --positive 2,3,4, the grades that are referred" if flag == "positive" else "such as 0,1,2,3,4"
        )
        raise InputError(
            f"--task grades needs whole numbers in --{flag}, {example}. It has {listing(values) or 'none'}."
        )
    return sorted({int(fold(value)) for value in values})


class Grades(Task):
    name = "grades"
    is_ordered = True
    default_target = ("sensitivity", 0.85)

    @property
    def grades(self) -> list[int]:
        return _whole_numbers(self.levels, "levels")

    @property
    def referred_from(self) -> int:
        lowest = _whole_numbers(self.classes.positive, "positive")[0]
        if not self.grades[0] < lowest <= self.grades[-1]:
            raise InputError(f"--positive must refer some of the grades {listing(self.grades)}, and not all of them.")
        return min(grade for grade in self.grades if grade >= lowest)

    def _read(self, table: Table, problems: Problems) -> np.ndarray:
        """Each row's grade, or `UNGRADABLE` or `FAULTY`."""
        column, lowest = table.column(self.column), _whole_numbers(self.classes.positive, "positive")[0]
        referred, keys = self.classes.read(column, problems), label_keys(column)
        grades = pd.to_numeric(keys.where(keys.str.fullmatch(r"[0-9]{1,6}")), errors="coerce").to_numpy(float)
        report_cells(column[(referred >= 0) & np.isnan(grades)], problems, "not a whole number, as a grade must be")
        if len(padded := column[(referred >= 0) & keys.str.fullmatch(r"0[0-9]+")]):
            report_cells(padded, problems, "written with a leading zero, which a grade must not have")
        elif above := sorted(set(grades[(referred == 0) & (grades > lowest)].astype(int))):
            problems.add(
                -1, f"grade {lowest} is referred, and {listing(above)} is not: add it to --positive or --ungradable"
            )
        return np.where(referred < 0, referred, np.nan_to_num(grades, nan=FAULTY)).astype(int)

    def fitted(self, table: Table) -> Self:
        if self.levels:
            return self
        problems = Problems(table.source)
        found = np.unique(self._read(table, problems))
        problems.raise_any()
        if not 2 <= len(found := found[found >= 0]) <= _MOST_GRADES:
            raise InputError(f"--task grades takes 2 to {_MOST_GRADES} grades, and '{self.column}' has {len(found):,}.")
        return replace(self, levels=tuple(map(str, found)))

    @property
    def outputs(self) -> int:
        return len(self.grades) - 1

    def _view(self, grade: int, score: str) -> View:
        sides = ([str(own) for own in self.grades if (own >= grade) == side] for side in (True, False))
        is_international = self.grades[-1] == 4 and set(self.grades) <= set(_INTERNATIONAL_SCALE)
        known = _NAMES_ON_THAT_SCALE.get(grade) if is_international else None
        name = f"grade {grade} or more" + (f" ({known})" if known else "")
        classes = replace(self.classes, **dict(zip(("positive", "negative"), sides, strict=True)))
        return View(name, self.grades.index(grade) - 1, score, self.column, classes)

    @property
    def views(self) -> list[View]:
        """The referral, and on the international scale of 0 to 4 also referable and vision-threatening disease."""
        others = (grade for grade in _NAMES_ON_THAT_SCALE if grade in self.grades[1:] and grade != self.referred_from)
        named = [self._view(grade, f"probability_{grade}") for grade in others]
        return [self._view(self.referred_from, "probability"), *(view for view in named if view.name.endswith(")"))]

    @property
    def output_names(self) -> list[str]:
        return [f"grade {grade} or more" for grade in self.grades[1:]]

    @property
    def agreement(self) -> Agreement:
        """A grade that the data lack keeps its place on the scale. Codes such as ETDRS's 10, 20, 35 are no scale."""
        grades = range(self.grades[0], self.grades[-1] + 1) if self.grades[-1] <= _HIGHEST_STEP else self.grades
        return Agreement(self.column, "predicted_grade", list(map(str, grades)), ordered=True)

    def read(self, table: Table, problems: Problems) -> np.ndarray:
        grades = self._read(table, problems)
        strangers = (grades >= 0) & ~np.isin(grades, self.grades)
        advice = "add it to --levels for training, or evaluate with --task binary"
        report_cells(
            table.column(self.column)[strangers], problems, f"not one of the grades {listing(self.grades)}: {advice}"
        )
        targets = (grades[:, None] >= np.array(self.grades[1:])).astype(np.float32)
        targets[grades == UNGRADABLE], targets[(grades == FAULTY) | strangers] = np.nan, FAULTY
        return targets

    def describe(self, table: Table, targets: np.ndarray) -> str:
        return describe_labels(table.column(self.column), targets[:, self.views[0].output])

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return (targets == 1).sum(axis=1)

    def columns(self, logits: np.ndarray) -> dict[str, Any]:
        """The predicted grade is the highest that is more likely than not to be reached."""
        probabilities = self.probabilities(logits)
        predicted = pd.array(np.take(self.grades, (probabilities >= 0.5).sum(axis=1)), "Int64")
        predicted[np.isnan(probabilities[:, 0])] = pd.NA
        each = {f"probability_{grade}": column for grade, column in zip(self.grades[1:], probabilities.T, strict=True)}
        return {"probability": probabilities[:, self.views[0].output], "predicted_grade": predicted, **each}
