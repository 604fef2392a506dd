"""Classes without order, of which each image has one."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import softmax

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.text import as_text
from fas_monai.stats.groups import MISSING, fold
from fas_monai.tables.cells import report_cells
from fas_monai.tables.labels import FAULTY, label_keys
from fas_monai.tables.reading import Table, column_key
from fas_monai.tables.tasks.base import BinaryTarget, ClassColumnNames, Task
from fas_monai.tables.tasks.calibration import fit_softmax

if TYPE_CHECKING:
    from torch import nn

_MOST_CLASSES = 50


class Categories(Task):
    name = "classes"
    is_exclusive = True
    has_referral = False

    def fitted(self, table: Table) -> Self:
        if self.classes.positive or self.classes.negative:
            raise InputError("--task classes has no positive class: leave out --positive and --negative.")
        column = table.column(self.column)
        cells = column[~self.classes.is_ungradable(column) & ~label_keys(column).isin(MISSING)]
        spelt = cells.groupby(label_keys(cells)).first().map(as_text).items()
        names = self.levels or tuple(sorted((name if fold(name) == key else key for key, name in spelt), key=fold))
        if not 2 <= len(names) <= _MOST_CLASSES:
            raise InputError(
                f"--task classes takes 2 to {_MOST_CLASSES} classes, and '{self.column}' has {len(names):,}."
            )
        keys = [column_key(name) for name in names]
        if alike := [name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1]:
            raise InputError(
                f"These labels in '{self.column}' look like one class: {listing(alike)}. "
                "Spell them alike, or if they differ, give them names that differ in a letter or a digit."
            )
        return replace(self, levels=names)

    @property
    def outputs(self) -> int:
        return len(self.levels)

    @property
    def views(self) -> list[BinaryTarget]:
        """Each class against the others."""
        return [
            BinaryTarget(
                name,
                output,
                f"probability_{name}",
                self.column,
                replace(self.classes, positive=[name], negative=[other for other in self.levels if other != name]),
            )
            for output, name in enumerate(self.levels)
        ]

    @property
    def agreement(self) -> ClassColumnNames:
        return ClassColumnNames(self.column, "predicted_class", list(self.levels), ordered=False)

    def read(self, table: Table, problems: Problems) -> np.ndarray:
        column = table.column(self.column)
        targets = (label_keys(column).to_numpy()[:, None] == np.array(list(map(fold, self.levels)))).astype(np.float32)
        ungradable = self.views[0].classes.is_ungradable(column).to_numpy()  # A class may be named poor quality.
        strangers = ~targets.any(axis=1) & ~ungradable
        report_cells(column[strangers], problems, f"not one of the classes {listing(self.levels)}")
        targets[ungradable], targets[strangers] = np.nan, FAULTY
        return targets

    def describe(self, table: Table, targets: np.ndarray) -> str:
        counts = (f"{name} ({count:,})" for name, count in zip(self.levels, (targets == 1).sum(axis=0), strict=True))
        return f"The classes in '{self.column}' are {listing(counts, most=_MOST_CLASSES)}."

    def loss(self) -> "nn.Module":
        from torch import nn

        return nn.CrossEntropyLoss(reduction="none")

    def calibration(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return fit_softmax(logits, targets)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits, axis=-1)

    def columns(self, logits: np.ndarray) -> dict[str, Any]:
        predicted = np.where(np.isnan(logits[:, 0]), "", np.take(self.levels, np.nan_to_num(logits).argmax(axis=1)))
        return {"predicted_class": predicted.tolist(), **super().columns(logits)}
