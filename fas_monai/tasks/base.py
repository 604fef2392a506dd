"""What every task has."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import expit

from fas_monai.errors import Problems
from fas_monai.tables.labels import Classes
from fas_monai.tables.reading import Table
from fas_monai.tasks.calibration import fit_platt

if TYPE_CHECKING:
    from torch import nn


class View(NamedTuple):
    """One question that the model answers with yes or no, from one of its outputs.

    `score` and `label` are columns of a table of predictions, and `classes` says how the label is read.
    """

    name: str
    output: int
    score: str
    label: str
    classes: Classes


@dataclass(frozen=True)
class Task(ABC):
    """Owns the meaning of the labels and of the network's outputs. Targets and logits have a column for each output.

    Args:
        column: the manifest's column of labels.
        classes: what the flags say of its values.
    """

    name: ClassVar[str]
    column: str = "label"
    classes: Classes = field(default_factory=Classes)

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def views(self) -> list[View]:
        """The first one decides a referral."""

    @abstractmethod
    def read(self, table: Table, problems: Problems) -> np.ndarray:
        """The targets: 1, 0, NaN where there is no label, and -1 in a row that was recorded as a problem."""

    @abstractmethod
    def describe(self, table: Table, targets: np.ndarray) -> str:
        """A sentence on how the labels were read."""

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A class for each row, by which patients are dealt out to the splits."""
        return np.nan_to_num(targets[:, self.views[0].output]).astype(np.int8)

    @property
    def selecting(self) -> list[int]:
        """The outputs whose mean validation metric picks the epoch."""
        return [self.views[0].output]

    def loss(self) -> "nn.Module":
        from torch import nn  # An audit reads a run's task, and never imports torch.

        return nn.BCEWithLogitsLoss(reduction="none")

    def calibration(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The slope and the intercept of each output, of shape (2, outputs)."""
        known = ~np.isnan(targets.T)
        return np.transpose(
            [fit_platt(x[rows], y[rows]) for x, y, rows in zip(logits.T, targets.T, known, strict=True)]
        )

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits)

    def columns(self, logits: np.ndarray) -> dict[str, Any]:
        """What a table of predictions gains from calibrated logits, which are NaN for an image without a result."""
        probabilities = self.probabilities(logits)
        return {view.score: probabilities[:, view.output] for view in self.views}

    def decisions(self, logits: np.ndarray, thresholds: Sequence[float]) -> dict[str, np.ndarray]:
        """1, 0 or NaN for each view, under the name of its column. `thresholds` has one for each output."""
        probabilities = self.probabilities(logits)
        decided = np.where(np.isnan(probabilities), np.nan, probabilities >= np.asarray(thresholds))
        return {view.score.replace("probability", "decision", 1): decided[:, view.output] for view in self.views}
