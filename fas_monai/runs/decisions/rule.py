"""A model's rule from probabilities to the answer for one image."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, listing
from fas_monai.runs.group_thresholds import GROUP_COLUMN, NO_GROUP, GroupThresholds, Thresholds, shown
from fas_monai.runs.record import RunRecord
from fas_monai.runs.threshold_basis import ThresholdBasis
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.tasks import BinaryTarget, Task, decision_column, threshold_column


@dataclass(frozen=True)
class DecisionRule:
    """It is stored with the model, and nothing else turns probabilities into an answer.

    Args:
        task: what the model predicts.
        thresholds: one for each output. A probability at or above it is positive.
        cut_points: for each grade above the lowest, the probability of "this grade or more" that names it.
        fields: how many gradable images clear an eye. See `visits.judge_eyes`.
        chosen_on: for a model of B-scans, the images that chose the thresholds. See `stacks.decided`.
        by: each group's thresholds and cut points, for `--threshold_by`. Those above are then the lowest of all, which
            a patient of unknown group gets, and a decision needs each image's group from `groups_in`.
    """

    task: Task
    thresholds: tuple[float, ...]
    cut_points: tuple[float, ...] = ()
    fields: int | None = None
    chosen_on: ThresholdBasis | None = None
    by: GroupThresholds | None = None

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        """The rule in a run's record. Before format 5, a grade was named at a probability of one half."""
        task = record.task
        thresholds = record.thresholds or ([] if record.threshold is None else [record.threshold])
        cut_points = record.cut_points or [0.5] * task.ordered_outputs
        rule = cls(task, tuple(thresholds), tuple(cut_points), record.layout.fields, chosen_on=record.threshold_basis)
        return replace(rule, by=record.group_thresholds)

    def store_in(self, record: RunRecord) -> None:
        record.update(threshold=self.threshold, thresholds=self.thresholds, cut_points=self.cut_points)
        if self.by:
            record.group_thresholds = self.by
        if basis := self.chosen_on or record.threshold_basis:
            record.threshold_chosen_on = basis

    @property
    def stored(self) -> Thresholds:
        return Thresholds(thresholds=self.thresholds, cut_points=self.cut_points)

    def _for_all(self, stored: Thresholds) -> Self:
        return replace(self, thresholds=stored.thresholds, cut_points=stored.cut_points, by=None)

    def of_group(self, name: str) -> Self:
        """The rule for the patients of one group."""
        return self._for_all(self.by.groups.get(name, self.stored)) if self.by else self

    @property
    def pooled(self) -> Self:
        """The rule that the model would have without `--threshold_by`."""
        return self._for_all(self.by.pooled) if self.by else self

    def groups_in(self, manifest: Manifest) -> np.ndarray:
        """The group whose thresholds each row gets."""
        if not self.by:
            return np.full(len(manifest.rows), NO_GROUP, object)
        return self.by.names_of(manifest.table, manifest.layout.unknown)

    def _of_images(self, groups: np.ndarray | None, value: Callable[["DecisionRule"], Any]) -> np.ndarray:
        """A value of each image's own rule, in rows. Where everyone has one rule, it is that rule's value."""
        if not self.by:
            return np.array(value(self))
        if groups is None:
            raise ValueError(f"This rule needs each image's group of {self.by.grouping.attribute}.")
        codes, names = pd.factorize(np.append(groups, NO_GROUP))
        return np.array([value(self.of_group(name)) for name in names])[codes[:-1]]

    def thresholds_of(self, groups: np.ndarray | None) -> np.ndarray:
        """The thresholds that the images' probabilities, of shape (images, outputs), are compared with."""
        return self._of_images(groups, lambda rule: rule.thresholds)

    @property
    def has_referral(self) -> bool:
        return self.task.has_referral

    @property
    def threshold(self) -> float:
        """The threshold of the main finding."""
        return self.thresholds[self.task.main_view.output]

    def with_threshold(self, threshold: float | None) -> Self:
        """The rule with another threshold for the main finding. Its cut point must not override a higher threshold.

        It is everyone's, so the groups' own thresholds give way to the pooled rule.
        """
        if threshold is None:
            return self
        if not self.has_referral:
            raise InputError(f"--threshold is for a model with a referral, and this one predicts {self.task.name}.")
        if self.by:
            return self.pooled.with_threshold(threshold)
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

    def decide(self, probabilities: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Each image's decision on a referral, from its probabilities of shape (images, outputs)."""
        limits = self._of_images(groups, lambda rule: rule.limits)
        return np.where(np.isnan(probabilities[:, 0]), np.nan, (probabilities >= limits).any(axis=1))

    def refers(self, logits: np.ndarray) -> np.ndarray:
        """The same from calibrated logits, which are NaN for an image without a result."""
        return self.decide(self.task.probabilities(logits))

    def _grades(self, probabilities: np.ndarray, groups: np.ndarray | None) -> Any:
        passed = probabilities[:, : len(self.cut_points)] >= self._of_images(groups, lambda rule: rule.cut_points)
        highest = (passed * np.arange(1, passed.shape[1] + 1)).max(axis=1, initial=0)
        grades = pd.array(np.take([int(level) for level in self.task.scale], highest), "Int64")
        grades[np.isnan(probabilities[:, 0])] = pd.NA
        return grades

    def columns(self, logits: np.ndarray, groups: np.ndarray | None = None) -> dict[str, Any]:
        """What a table of results has for these calibrated logits: the probabilities, and then the decisions.

        Where the groups have their own thresholds, each row also names its thresholds and its group.
        """
        task, probabilities = self.task, self.task.probabilities(logits)
        columns = task.columns(logits)
        if self.cut_points:
            columns = {"probability": None, "predicted_grade": self._grades(probabilities, groups)} | columns
        if task.is_exclusive:  # The predicted class is the decision.
            return columns
        thresholds = self.thresholds_of(groups)
        decided = np.where(np.isnan(probabilities), np.nan, probabilities >= thresholds)
        decisions = {decision_column(view): decided[:, view.output] for view in task.views}
        decisions |= {"decision": self.decide(probabilities, groups)} if self.has_referral else {}
        columns |= {name: pd.array(column, "Int8") for name, column in decisions.items()}
        if self.by and groups is not None:
            columns |= {threshold_column(view): thresholds[:, view.output] for view in self.views_with_threshold}
            columns[GROUP_COLUMN] = list(map(shown, groups))
        return columns

    @property
    def views_with_threshold(self) -> list[BinaryTarget]:
        """With --refer, the first view's probability is the highest of several, and no one threshold applies to it."""
        return [] if self.task.is_exclusive else self.task.views[bool(self.task.refer) :]

    @property
    def in_short(self) -> str:
        """The probabilities that decide, as in "0.3000", or "0.3000 for glaucoma, 0.2000 for cataract"."""
        named = zip(self.task.output_names, self.limits if self.has_referral else self.thresholds, strict=True)
        parts = (f"{limit:.4f}" + f" for {name}" * (self.task.outputs > 1) for name, limit in named if limit < np.inf)
        return ", ".join(parts)

    @property
    def sentence(self) -> str:
        """The rule for an image, in words."""
        if by := self.by:
            each = "; ".join(f"{name}: {self.of_group(name).in_short}" for name in by.groups)
            too_few = f" These had too few cases, and take the pooled threshold: {listing(by.too_few, most=50)}."
            return (
                f"The decision uses {by.grouping.title}. Each group's threshold is as follows: {each}."
                f"{too_few * bool(by.too_few)} A patient of unknown or new group gets the lowest: {self.in_short}."
            )
        named = zip(self.task.output_names, self.limits, strict=True)
        parts = [f"{limit:.4f} for {name}" for name, limit in named if np.isfinite(limit)]
        return f"An image is referred if its probability reaches {', or '.join(parts)}."
