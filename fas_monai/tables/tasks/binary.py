"""One finding, present or absent."""

import numpy as np

from fas_monai.core.errors import Problems
from fas_monai.tables.labels import UNGRADABLE, describe_labels
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks.base import BinaryTarget, Task


class Binary(Task):
    name = "binary"

    @property
    def outputs(self) -> int:
        return 1

    @property
    def views(self) -> list[BinaryTarget]:
        return [BinaryTarget(self.column, 0, "probability", self.column, self.classes)]

    def read(self, table: Table, problems: Problems) -> np.ndarray:
        labels = self.classes.read(table.column(self.column), problems)
        return np.where(labels == UNGRADABLE, np.nan, labels).astype(np.float32)[:, None]

    def describe(self, table: Table, targets: np.ndarray) -> str:
        return describe_labels(table.column(self.column), targets[:, 0])
