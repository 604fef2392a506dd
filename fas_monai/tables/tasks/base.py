"""What every task has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.special import expit

from fas_monai.core.errors import Problems
from fas_monai.tables.labels import Classes
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks.calibration import fit_platt

if TYPE_CHECKING:
    from torch import nn


class BinaryTarget(NamedTuple):
    """One question that the model answers with yes or no, from one of its outputs.

    `score` and `label` are columns of a table of predictions, and `classes` says how the label is read.
    """

    name: str
    output: int
    score: str
    label: str
    classes: Classes


class ClassColumnNames(NamedTuple):
    """The columns of true and of predicted classes, for a confusion matrix."""

    true: str
    predicted: str
    names: list[str]
    ordered: bool


@dataclass(frozen=True)
class Task(ABC):
    """Owns the meaning of the labels and of the network's outputs. Targets and logits have a column for each output.

    Args:
        column: the manifest's column of labels.
        classes: what the flags say of its values.
        levels: the grades, classes or findings, in the order of the outputs.
        refer: the findings of `--refer`.
        finding_code: the SNOMED CT code of the disease, if the user gave one.

    Attributes:
        is_ordered: whether it has grades, of which each is never more likely than the one before.
        is_exclusive: whether the outputs are the logits of a softmax.
        has_referral: whether its first view decides a referral, and so stands for the model.
        default_target: what the threshold aims at, unless a flag says.
    """

    name: ClassVar[str]
    is_ordered: ClassVar[bool] = False
    is_exclusive: ClassVar[bool] = False
    has_referral: ClassVar[bool] = True
    default_target: ClassVar[tuple[str, float]] = ("specificity", 0.9)
    column: str = "label"
    classes: Classes = field(default_factory=Classes)
    levels: tuple[str, ...] = ()
    refer: tuple[str, ...] = ()
    finding_code: str | None = None

    def fitted(self, table: Table) -> Self:
        """The task with its `levels` read from this table, unless they are set already."""
        return self

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def views(self) -> list[BinaryTarget]:
        """What the audit reports on."""

    @property
    def main_view(self) -> BinaryTarget:
        """The first view that rests on one output and one column of labels. `--threshold` is about this one."""
        return self.views[0]

    @property
    def findings_referred(self) -> list[int]:
        """The outputs whose labels call for a referral."""
        return [self.main_view.output] * self.has_referral

    @property
    def referring(self) -> list[int]:
        """The outputs that refer an image once they pass their thresholds."""
        return self.findings_referred

    @property
    def is_compound(self) -> bool:
        """Whether more than one output can refer an image, so that no threshold on one score gives the decision."""
        return self.has_referral and (self.outputs > 1 or bool(self.refer))

    @property
    def scale(self) -> list[int]:
        """The grades from the lowest, if the task has any. Its first outputs are those of all but the lowest."""
        return []

    @property
    def ordered_outputs(self) -> int:
        return len(self.scale[1:])

    @property
    def notes(self) -> list[str]:
        """Sentences for a report on what the views mean."""
        return []

    def labels(self, targets: np.ndarray) -> np.ndarray:
        """Each row's label in the first view."""
        return targets[:, self.views[0].output]

    @property
    def output_names(self) -> list[str]:
        return [view.name for view in self.views]

    @property
    def agreement(self) -> ClassColumnNames | None:
        return None

    @abstractmethod
    def read(self, table: Table, problems: Problems) -> np.ndarray:
        """The targets: 1, 0, NaN where there is no label, and -1 in a row that was recorded as a problem."""

    @abstractmethod
    def describe(self, table: Table, targets: np.ndarray) -> str:
        """A sentence on how the labels were read."""

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's stratum for splitting, which is its rarest positive label. A patient has their highest stratum."""
        positive = targets == 1
        rarity = np.argsort(np.argsort(-positive.sum(axis=0), kind="stable")) + 1
        return (positive * rarity).max(axis=1)

    @property
    def selecting(self) -> list[int]:
        """The outputs whose mean validation metric picks the epoch."""
        return [view.output for view in ([self.main_view] if self.has_referral else self.views)]

    def loss(self) -> "nn.Module":
        from torch import nn  # An audit reads a run's task, and never imports torch.

        return nn.BCEWithLogitsLoss(reduction="none")

    def calibration(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The slope and the intercept of each output, of shape (2, outputs)."""
        lines = []
        for scores, labels in zip(logits.T, targets.T, strict=True):
            known = ~np.isnan(labels)
            lines.append(fit_platt(scores[known], labels[known]) if len(set(labels[known])) == 2 else (1.0, 0.0))
        return np.transpose(lines)

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits)

    def columns(self, logits: np.ndarray) -> dict[str, Any]:
        """The columns of predictions for these calibrated logits, which are NaN for an image without a result."""
        probabilities = self.probabilities(logits)
        return {view.score: probabilities[:, view.output] for view in self.views}


def decision_column(view: BinaryTarget) -> str:
    return view.score.replace("probability", "decision", 1)


def threshold_column(view: BinaryTarget) -> str:
    """The name of the column in which cross-validated predictions hold the threshold of each row's fold."""
    return view.score.replace("probability", "threshold", 1)
