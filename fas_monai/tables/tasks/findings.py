"""Several findings, each present, absent or not labelled, in a column of its own."""

from dataclasses import replace
from typing import Self

import numpy as np

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.text import split_option
from fas_monai.stats.groups import MISSING
from fas_monai.tables.cells import folded
from fas_monai.tables.labels import UNGRADABLE
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks.base import BinaryTarget, Task


class Findings(Task):
    name = "findings"
    has_referral = False

    def fitted(self, table: Table) -> Self:
        names = [str(table.column(name).name) for name in split_option(self.column)]
        if len(set(names)) < len(names):
            raise InputError(f"--label_column names a column twice: {listing(names)}.")
        return replace(self, levels=tuple(split_option(self.column)))

    @property
    def outputs(self) -> int:
        return len(self.levels)

    @property
    def views(self) -> list[BinaryTarget]:
        """A cell such as NA or -1 is not labelled, as an empty one is."""
        named = {*self.classes.positive, *self.classes.negative, *self.classes.ungradable, ""}
        classes = replace(self.classes, ungradable=[*self.classes.ungradable, *sorted(MISSING - named)])
        return [
            BinaryTarget(name, output, f"probability_{name}", name, classes) for output, name in enumerate(self.levels)
        ]

    def read(self, table: Table, problems: Problems) -> np.ndarray:
        targets = np.full((len(table.frame), self.outputs), np.nan, np.float32)
        for view in self.views:
            column = table.column(view.label)
            labels = view.classes.read(column[filled := (folded(column) != "").to_numpy()], problems)
            targets[filled, view.output] = np.where(labels == UNGRADABLE, np.nan, labels)
        return targets

    def describe(self, table: Table, targets: np.ndarray) -> str:
        counts = zip(self.levels, (targets == 1).sum(axis=0), (targets >= 0).sum(axis=0), strict=True)
        parts = (f"{name} in {positive:,} of {labelled:,}" for name, positive, labelled in counts)
        return f"Of the labelled rows, the findings are present as follows: {listing(parts, most=50)}."
