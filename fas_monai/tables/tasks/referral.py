"""The tasks of `--refer`, in which any of several findings refers a patient."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.tables.labels import FAULTY, Classes
from fas_monai.tables.reading import Table, column_key
from fas_monai.tables.tasks.base import BinaryTarget, Task
from fas_monai.tables.tasks.binary import Binary
from fas_monai.tables.tasks.findings import Findings
from fas_monai.tables.tasks.grades import Grades

REFERRAL_LABEL = "referral_label"


class _Referral(Task):
    """Its first view is the referral, whose probability is the highest of its findings'. Each has a view too."""

    has_referral = True

    @property
    def _parts(self) -> list[BinaryTarget]:
        raise NotImplementedError

    @property
    def views(self) -> list[BinaryTarget]:
        name = " or ".join(self.output_names[output] for output in self.findings_referred)
        return [
            BinaryTarget(f"referral for {name}", self.main_view.output, "probability", REFERRAL_LABEL, Classes()),
            *self._parts,
        ]

    def labels(self, targets: np.ndarray) -> np.ndarray:
        """Any finding makes a row positive. A negative one needs a label for the main finding, and no other."""
        main = targets[:, self.main_view.output]
        return np.where((targets[:, self.findings_referred] == 1).any(axis=1) & (main != FAULTY), 1, main)

    def columns(self, logits: np.ndarray) -> dict[str, Any]:
        probabilities = self.probabilities(logits)
        highest = {"probability": probabilities[:, self.findings_referred].max(axis=1)}
        return highest | super().columns(logits) | highest


class ReferringFindings(_Referral, Findings):
    """`refer` names some of the findings. The first is the main one."""

    def fitted(self, table: Table) -> Self:
        fitted = super().fitted(table)
        if strangers := [name for name in self.refer if column_key(name) not in map(column_key, fitted.levels)]:
            raise InputError(
                f"--refer must name some of the findings {listing(fitted.levels)}, not {listing(strangers)}."
            )
        return fitted

    @property
    def _findings(self) -> Findings:
        return Findings(self.column, self.classes, self.levels)

    @property
    def _parts(self) -> list[BinaryTarget]:
        return self._findings.views

    @property
    def output_names(self) -> list[str]:
        return list(self.levels)

    def read(self, table: Table, problems: Problems) -> np.ndarray:
        return self._findings.read(table, problems)

    @property
    def findings_referred(self) -> list[int]:
        keys = [column_key(name) for name in self.levels]
        return list(dict.fromkeys(keys.index(column_key(name)) for name in self.refer))

    @property
    def main_view(self) -> BinaryTarget:
        return self._parts[self.findings_referred[0]]

    @property
    def selecting(self) -> list[int]:
        return list(range(self.outputs))


class _WithFindings(_Referral):
    """The outputs of a main task, and then one for each column of `refer`, which may have empty cells."""

    @property
    def _main(self) -> Task:
        raise NotImplementedError

    @property
    def _findings(self) -> Findings:
        return Findings(",".join(self.refer), Classes(), self.refer)

    def fitted(self, table: Table) -> Self:
        fitted = replace(self, levels=self._main.fitted(table).levels)
        names = [table.column(name).name for name in (self.column, *self.refer)]
        scores = [column_key(view.score) for view in fitted.views]
        if len(set(names)) < len(names) or len(set(scores)) < len(scores):
            raise InputError("--refer takes further columns, each once, and none named as a grade or 'label'.")
        return fitted

    @property
    def outputs(self) -> int:
        return self._main.outputs + len(self.refer)

    @property
    def output_names(self) -> list[str]:
        return [*self._main.output_names, *self.refer]

    @property
    def main_view(self) -> BinaryTarget:
        view = self._main.main_view
        return view._replace(score=f"probability_{self.scale[view.output + 1] if self.is_ordered else 'label'}")

    @property
    def _parts(self) -> list[BinaryTarget]:
        further = (view._replace(output=self._main.outputs + view.output) for view in self._findings.views)
        return [self.main_view, *self._main.views[1:], *further]

    @property
    def findings_referred(self) -> list[int]:
        return [self.main_view.output, *range(self._main.outputs, self.outputs)]

    @property
    def referring(self) -> list[int]:
        return [*self._main.referring, *self.findings_referred[1:]]

    def read(self, table: Table, problems: Problems) -> np.ndarray:
        return np.hstack([self._main.read(table, problems), self._findings.read(table, problems)])

    def describe(self, table: Table, targets: np.ndarray) -> str:
        main, further = np.hsplit(targets, [self._main.outputs])
        return f"{self._main.describe(table, main)} {self._findings.describe(table, further)}"

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A patient with one of the further findings ranks above any other, since those are often rare."""
        main, further = np.hsplit(targets, [self._main.outputs])
        strata = self._findings.strata(further)
        return np.where(strata > 0, self._main.outputs + strata, self._main.strata(main))


class BinaryWithFindings(_WithFindings, Binary):
    @property
    def _main(self) -> Task:
        return Binary(self.column, self.classes)


class GradesWithFindings(_WithFindings, Grades):
    @property
    def _main(self) -> Task:
        return Grades(self.column, self.classes, self.levels, finding_code=self.finding_code)
