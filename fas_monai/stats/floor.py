"""The threshold at which every group's sensitivity reaches a floor in new patients, with a stated confidence.

A threshold at which the observed sensitivity just reaches the floor misses it about half of the time. Here a group may
miss only as many cases as leave Clopper and Pearson's one-sided bound at or above the floor. With one row a patient
that is the exact tolerance limit from order statistics. With more, the counts are divided by the design effect.

The lowest of the groups' thresholds needs no adjustment for their number. It fails only if it is too high for the group
that truly needs the lowest one, and then that group's own bound has failed.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc

from fas_monai.stats.groups import Groups

# With few misses the design effect is poorly estimated. It is shrunk toward the worst case, in which a patient's eyes
# are always missed together, with a prior that weighs as much as this many misses.
_WORST_CASE_WEIGHT = 5


@dataclass(frozen=True)
class Bound:
    """The highest threshold that meets the floor, or None if the positive `patients` are fewer than `needed`.

    `why_more` is empty, or a remark in brackets on why `needed` is more than `patients_needed` gives.
    """

    threshold: float | None
    patients: int
    needed: int
    why_more: str = ""


@dataclass(frozen=True)
class Floor:
    """`pooled` is of everyone together. Each of `groups` holds with the stated confidence on its own."""

    pooled: Bound
    groups: dict[str, Bound]

    @property
    def threshold(self) -> float | None:
        """The highest at which everyone together, and every group that has enough cases, meets the floor."""
        bounds = (self.pooled, *self.groups.values())
        return min((bound.threshold for bound in bounds if bound.threshold is not None), default=None)

    @property
    def too_few(self) -> dict[str, Bound]:
        """The groups for which nothing is promised."""
        return {name: bound for name, bound in self.groups.items() if bound.threshold is None}


def patients_needed(sensitivity: float, confidence: float = 0.95) -> int:
    """The fewest positive patients who, if none is missed, show this sensitivity.

    >>> patients_needed(0.85), patients_needed(0.95)
    (19, 59)
    """
    return math.ceil(math.log1p(-confidence) / math.log(sensitivity))


def _design_effect(missed: np.ndarray, patient: np.ndarray, worst: float) -> float:
    """The design effect of clustering by patient: how many rows are worth one independent case."""
    share, misses = missed.mean(), int(missed.sum())
    if not 0 < share < 1:
        return worst
    estimated = (np.bincount(patient, missed - share) ** 2).sum() / (len(missed) * share * (1 - share))
    return float(np.clip((misses * estimated + _WORST_CASE_WEIGHT * worst) / (misses + _WORST_CASE_WEIGHT), 1, worst))


def _bound(score: np.ndarray, patient: np.ndarray, sensitivity: float, confidence: float) -> Bound:
    """The bound for one set of positive rows."""
    _, patient, sizes = np.unique(patient, return_inverse=True, return_counts=True)
    rows, fewest = len(score), patients_needed(sensitivity, confidence)
    if not rows:
        return Bound(None, 0, fewest)
    worst = float((sizes**2).sum() / rows)
    # Patients with unequal numbers of rows are worth fewer equal ones, by Kish's formula.
    needed = math.ceil(math.log1p(-confidence) / math.log(sensitivity) * len(sizes) * worst / rows - 1e-9)
    if len(sizes) < needed:
        why_more = (
            f" (more than the usual {fewest:,}, because they have from {sizes.min()} to {sizes.max()} positive images "
            f"each, for an effective sample size of {math.floor(rows / worst):,})"
        )
        return Bound(None, len(sizes), needed, why_more if needed > fewest else "")
    ordered, misses = np.sort(score), np.arange(rows)
    effect = _design_effect(score < ordered[int((1 - sensitivity) * rows)], patient, worst)
    allowed = betainc((rows - misses) / effect, misses / effect + 1, sensitivity) <= 1 - confidence
    return Bound(float(ordered[misses[allowed].max(initial=0)]), len(sizes), needed)


def sensitivity_floor(
    score: np.ndarray,
    label: np.ndarray,
    patient: np.ndarray,
    groups: Groups | None = None,
    sensitivity: float = 0.85,
    confidence: float = 0.95,
) -> Floor:
    """The thresholds at which everyone, and each group, has this sensitivity or more.

    Args:
        score: of each row, from a model that was not fitted to it. A score at or above a threshold is a referral,
            and so is NaN, which marks an ungradable image.
        label: 1 for a positive row.
        patient: each row's patient, as ids of any kind.
        groups: each row's group. Rows of unknown group count in the pooled threshold alone.
        sensitivity: the floor.
        confidence: the probability, over the choice of these patients, that the floor truly holds.
    """
    if not (0 < sensitivity < 1 and 0 < confidence < 1):
        raise ValueError(f"sensitivity and confidence must lie between 0 and 1, got {sensitivity} and {confidence}.")
    score, positive, patient = np.asarray(score, float), np.asarray(label) == 1, np.asarray(patient)
    if np.isnan(score).all():
        raise ValueError("No row has a score.")
    score = np.where(np.isnan(score), np.nanmax(score), score)

    def bound(rows: np.ndarray) -> Bound:
        return _bound(score[rows], patient[rows], sensitivity, confidence)

    by_group = (
        {name: bound(positive & (groups.codes == code)) for code, name in enumerate(groups.names)} if groups else {}
    )
    return Floor(bound(positive), by_group)
