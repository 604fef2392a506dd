"""Grades in order. Each output is the logit of "this grade or more"."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.stats.groups import fold
from fas_monai.tables.cells import report_cells
from fas_monai.tables.labels import FAULTY, UNGRADABLE, describe_labels, label_keys
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks.base import BinaryTarget, ClassColumnNames, Task

_MOST_GRADES = 20
_HIGHEST_STEP = 9
_INTERNATIONAL_SCALE = range(5)
_RETINOPATHY_NAMES = {2: "referable", 3: "vision-threatening"}
_DIABETIC_RETINOPATHY = "4855003"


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
    def scale(self) -> list[int]:
        return _whole_numbers(self.levels, "levels")

    @property
    def referred_from(self) -> int:
        lowest = _whole_numbers(self.classes.positive, "positive")[0]
        if not self.scale[0] < lowest <= self.scale[-1]:
            raise InputError(f"--positive must refer some of the grades {listing(self.scale)}, and not all of them.")
        return min(grade for grade in self.scale if grade >= lowest)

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
        return len(self.scale) - 1

    @property
    def _is_from_0_to_4(self) -> bool:
        return self.scale[-1] == 4 and set(self.scale) <= set(_INTERNATIONAL_SCALE)

    @property
    def _is_retinopathy(self) -> bool:
        return self._is_from_0_to_4 and self.finding_code == _DIABETIC_RETINOPATHY

    def _view(self, grade: int, score: str) -> BinaryTarget:
        sides = ([str(level) for level in self.scale if (level >= grade) == side] for side in (True, False))
        known = _RETINOPATHY_NAMES.get(grade) if self._is_retinopathy else None
        name = f"grade {grade} or more" + (f" ({known})" if known else "")
        classes = replace(self.classes, **dict(zip(("positive", "negative"), sides, strict=True)))
        return BinaryTarget(name, self.scale.index(grade) - 1, score, self.column, classes)

    @property
    def views(self) -> list[BinaryTarget]:
        """The referral, and on a scale of 0 to 4 also grade 2 or more and grade 3 or more."""
        others = [grade for grade in (2, 3) if self._is_from_0_to_4 and grade in self.scale[1:]]
        return [
            self._view(self.referred_from, "probability"),
            *(self._view(grade, f"probability_{grade}") for grade in others if grade != self.referred_from),
        ]

    @property
    def referring(self) -> list[int]:
        """An output for a more severe grade also refers."""
        return [view.output for view in self.views if view.output >= self.main_view.output]

    @property
    def notes(self) -> list[str]:
        oedema = (
            "That counts here only in the referral, and only if --refer names it."
            if self.refer
            else "This model does not detect it: train with --refer to add it."
        )
        by_grade = "Referable and vision-threatening are by the grade alone, and leave out macular oedema."
        return [f"{by_grade} {oedema}"] * self._is_retinopathy

    @property
    def output_names(self) -> list[str]:
        return [f"grade {grade} or more" for grade in self.scale[1:]]

    @property
    def agreement(self) -> ClassColumnNames:
        """A grade that the data lack keeps its place on the scale. Codes such as ETDRS's 10, 20, 35 are no scale."""
        grades = range(self.scale[0], self.scale[-1] + 1) if self.scale[-1] <= _HIGHEST_STEP else self.scale
        return ClassColumnNames(self.column, "predicted_grade", list(map(str, grades)), ordered=True)

    def read(self, table: Table, problems: Problems) -> np.ndarray:
        grades = self._read(table, problems)
        strangers = (grades >= 0) & ~np.isin(grades, self.scale)
        advice = "add it to --levels for training, or evaluate with --task binary"
        report_cells(
            table.column(self.column)[strangers], problems, f"not one of the grades {listing(self.scale)}: {advice}"
        )
        targets = (grades[:, None] >= np.array(self.scale[1:])).astype(np.float32)
        targets[grades == UNGRADABLE], targets[(grades == FAULTY) | strangers] = np.nan, FAULTY
        return targets

    def describe(self, table: Table, targets: np.ndarray) -> str:
        return describe_labels(table.column(self.column), targets[:, self.views[0].output])

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return (targets == 1).sum(axis=1)

    def columns(self, logits: np.ndarray) -> dict[str, Any]:
        probabilities = self.probabilities(logits)
        each = {f"probability_{grade}": probabilities[:, output] for output, grade in enumerate(self.scale[1:])}
        return {"probability": None} | each | super().columns(logits)
