"""Simultaneous 95% intervals for the differences between all pairs of groups.

Each pair is scaled by its own standard error, so that a small group cannot hide a gap between two large ones. The
bootstrap gives the critical value: a high percentile of the largest scaled error (max-t). Each pair then gets the
interval of `stats.difference` at that value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fas_monai.stats.difference import around_ellipse, correlations
from fas_monai.stats.intervals import Draws, Estimate

# Sensitivity and specificity split the 5% (Bonferroni). Otherwise a fair model would show a gap twice as often.
_LEVELS = {"sensitivity": 0.025, "specificity": 0.025}


@dataclass(frozen=True)
class Pairs:
    """Each is of shape (groups, groups), for the row's group minus the column's. The upper ends are `-low.T`."""

    difference: np.ndarray
    low: np.ndarray

    def pair(self, higher: int, lower: int) -> Estimate:
        ends = float(self.low[higher, lower]), float(-self.low[lower, higher])
        return Estimate(float(self.difference[higher, lower]), low=ends[0], high=ends[1])

    def ranked(self) -> list[tuple[int, int]]:
        """Each pair once as (higher, lower), sorted by the lower end of its interval, largest first."""
        pairs = [(i, j) if self.difference[i, j] >= 0 else (j, i) for i in range(len(self.low)) for j in range(i)]
        return sorted(pairs, key=lambda pair: -self.low[pair])

    @property
    def range(self) -> Estimate:
        """The highest group minus the lowest, with the bounds that the pairs' intervals put on it."""
        return Estimate(float(self.difference.max()), low=float(self.low.max()), high=float(-self.low.min()))


def _critical_value(errors: np.ndarray, level: float) -> float:
    """The max-t critical value. `errors` has a row for each group and a column for each replicate."""
    largest = np.zeros(errors.shape[1])
    for i in range(1, len(errors)):
        differences = errors[:i] - errors[i]
        scaled = np.abs(differences) / np.maximum(differences.std(axis=1, keepdims=True), 1e-12)
        largest = np.maximum(largest, scaled.max(axis=0))
    return max(float(np.quantile(largest, 1 - level)), NormalDist().inv_cdf(1 - level / 2))


def all_pairs(groups: Sequence[Draws], metric: str, views: int = 1) -> Pairs:
    """The intervals of two or more groups, all of which must have a value for the metric.

    `views` is the number of outputs that the audit tests, such as findings. The 5% is divided among them (Bonferroni).
    """
    values = np.array([group.estimate.value for group in groups])
    errors = np.array([group.widened[1:] for group in groups]) - values[:, None]
    critical = _critical_value(errors, _LEVELS.get(metric, 0.05) / views)
    subtracted = np.array([around_ellipse(group, critical) for group in groups])
    rows = zip(groups, correlations(list(groups)), strict=True)  # Groups such as the two eyes share their patients.
    low = np.array([(around_ellipse(group, critical, row) - subtracted).min(axis=1) for group, row in rows])
    np.fill_diagonal(low, 0)
    return Pairs(values[:, None] - values, low)


def widest_range(metrics: Mapping[str, Sequence[Draws]]) -> Estimate:
    """The range of the groups' values. Of several metrics, it is the largest."""
    ranges = [all_pairs(groups, metric).range for metric, groups in metrics.items()]
    replicates = np.max([np.ptp([g.widened[1:] for g in groups], axis=0) for groups in metrics.values()], axis=0)
    value, low, high = np.max([(estimate.value, estimate.low, estimate.high) for estimate in ranges], axis=0).tolist()
    return Estimate(value, float(replicates.std(ddof=1)), low, high)
