"""A model's rule from probabilities to the answer for one image."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError
from fas_monai.runs.record import RunRecord
from fas_monai.runs.threshold_basis import ThresholdBasis
from fas_monai.tables.tasks import Task, decision_column


@dataclass(frozen=True)
class DecisionRule:
    """It is stored with the model, and nothing else turns probabilities into an answer.

    Args:
        task: what the model predicts.
        thresholds: one for each output. A probability at or above it is positive.
        cut_points: for each grade above the lowest, the probability of "this grade or more" that names it.
        fields: how many gradable images clear an eye. See `visits.judge_eyes`.
        chosen_on: for a model of B-scans, the images that chose the thresholds. See `stacks.decided`.
    """

    task: Task
    thresholds: tuple[float, ...]
    cut_points: tuple[float, ...] = ()
    fields: int | None = None
    chosen_on: ThresholdBasis | None = None

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        """The rule in a run's record. Before format 5, a grade was named at a probability of one half."""
        task = record.task
        thresholds = record.thresholds or ([] if record.threshold is None else [record.threshold])
        cut_points = record.cut_points or [0.5] * task.ordered_outputs
        return cls(task, tuple(thresholds), tuple(cut_points), record.layout.fields, chosen_on=record.threshold_basis)

    def store_in(self, record: RunRecord) -> None:
        record.update(threshold=self.threshold, thresholds=self.thresholds, cut_points=self.cut_points)
        if basis := self.chosen_on or record.threshold_basis:
            record.threshold_chosen_on = basis

    @property
    def has_referral(self) -> bool:
        return self.task.has_referral

    @property
    def threshold(self) -> float:
        """The threshold of the main finding."""
        return self.thresholds[self.task.main_view.output]

    def with_threshold(self, threshold: float | None) -> Self:
        """The rule with another threshold for the main finding. Its cut point must not override a higher threshold."""
        if threshold is None:
            return self
        if not self.has_referral:
            raise InputError(f"--threshold is for a model with a referral, and this one predicts {self.task.name}.")
        thresholds, cut_points, main = list(self.thresholds), list(self.cut_points), self.task.main_view.output
        thresholds[main] = threshold
        if cut_points:
            cut_points[main] = max(cut_points[main], threshold)
        return replace(self, thresholds=tuple(thresholds), cut_points=tuple(cut_points))

    @property
    def limits(self) -> np.ndarray:
        """The probability at which each output refers an image, by its threshold or by its grade. It may be inf."""
        limits, referring = np.full(self.task.outputs, np.inf), self.task.referring
        limits[referring] = np.take(self.thresholds, referring)
        for output in range(self.task.main_view.output, len(self.cut_points)):
            limits[output] = min(limits[output], self.cut_points[output])
        return limits

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Each image's decision on a referral, from its probabilities of shape (images, outputs)."""
        return np.where(np.isnan(probabilities[:, 0]), np.nan, (probabilities >= self.limits).any(axis=1))

    def refers(self, logits: np.ndarray) -> np.ndarray:
        """The same from calibrated logits, which are NaN for an image without a result."""
        return self.decide(self.task.probabilities(logits))

    def _grades(self, probabilities: np.ndarray) -> Any:
        passed = probabilities[:, : len(self.cut_points)] >= np.array(self.cut_points)
        highest = (passed * np.arange(1, passed.shape[1] + 1)).max(axis=1, initial=0)
        grades = pd.array(np.take([int(level) for level in self.task.scale], highest), "Int64")
        grades[np.isnan(probabilities[:, 0])] = pd.NA
        return grades

    def columns(self, logits: np.ndarray) -> dict[str, Any]:
        """What a table of results has for these calibrated logits: the probabilities, and then the decisions."""
        task, probabilities = self.task, self.task.probabilities(logits)
        columns = task.columns(logits)
        if self.cut_points:
            columns = {"probability": None, "predicted_grade": self._grades(probabilities)} | columns
        if task.is_exclusive:  # The predicted class is the decision.
            return columns
        decided = np.where(np.isnan(probabilities), np.nan, probabilities >= np.array(self.thresholds))
        decisions = {decision_column(view): decided[:, view.output] for view in task.views}
        decisions |= {"decision": self.decide(probabilities)} if self.has_referral else {}
        return columns | {name: pd.array(column, "Int8") for name, column in decisions.items()}

    @property
    def sentence(self) -> str:
        """The rule for an image, in words."""
        named = zip(self.task.output_names, self.limits, strict=True)
        parts = [f"{limit:.4f} for {name}" for name, limit in named if np.isfinite(limit)]
        return f"An image is referred if its probability reaches {', or '.join(parts)}."
