"""Simultaneous 95% intervals for the differences between all pairs of groups.

Each pair is scaled by its own standard error, so that a small group cannot hide a gap between two large ones. The
bootstrap gives the critical value: a high percentile of the largest scaled error (max-t). A group that seems very
good by luck also seems very precise, so each group's margin comes from a score interval at that critical value, and
two margins are joined as in Newcombe's interval for a difference of shares.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from fas_monai.stats.intervals import Draws, Estimate
from fas_monai.stats.power import score_interval

# The two errors of a decision share one 5%, or a fair model would show a gap in one of them twice as often.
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
        """Each pair once as (higher, lower), from the one whose gap is most surely large."""
        pairs = [(i, j) if self.difference[i, j] >= 0 else (j, i) for i in range(len(self.low)) for j in range(i)]
        return sorted(pairs, key=lambda pair: -self.low[pair])

    @property
    def range(self) -> Estimate:
        """The highest group minus the lowest, with the bounds that the pairs' intervals put on it."""
        return Estimate(float(self.difference.max()), low=float(self.low.max()), high=float(-self.low.min()))


def _critical_value(errors: np.ndarray, level: float) -> float:
    """`errors` has a row for each group and a column for each replicate."""
    largest = np.zeros(errors.shape[1])
    for i in range(1, len(errors)):
        differences = errors[:i] - errors[i]
        scaled = np.abs(differences) / np.maximum(differences.std(axis=1, keepdims=True), 1e-12)
        largest = np.maximum(largest, scaled.max(axis=0))
    return max(float(np.quantile(largest, 1 - level)), NormalDist().inv_cdf(1 - level / 2))


def _margins(group: Draws, critical: float) -> tuple[float, float]:
    """How far below and above the observed value the truth may lie."""
    value, expected = group.estimate.value, float(group.variance(group.plain[:1])[0])
    seen = group.plain[1:].var() / expected if expected else 1.0
    if not group.few:  # The formula gives the shape, and the bootstrap the size, which allows for a patient's two eyes.
        low, high = score_interval(value, group.variance, critical * np.sqrt(seen))
    else:  # Few cases are far from normal, which half a case either way makes up for.
        z, half = critical * np.sqrt(max(seen, 1)), 0.5 / group.cases
        low = score_interval(max(value - half, 0), group.variance, z)[0]
        high = score_interval(min(value + half, 1), group.variance, z)[1]
    return value - low, high - value


def all_pairs(groups: Sequence[Draws], metric: str, views: int = 1) -> Pairs:
    """Of two groups or more, each of which has the metric. The level is shared among this many `views`."""
    values = np.array([group.estimate.value for group in groups])
    errors = np.array([group.widened[1:] for group in groups]) - values[:, None]
    critical = _critical_value(errors, _LEVELS.get(metric, 0.05) / views)
    below, above = np.array([_margins(group, critical) for group in groups]).T
    covariance = np.cov(errors)
    spread = np.sqrt(np.maximum(np.diag(covariance), 1e-24))
    correlation = covariance / np.outer(spread, spread)  # Groups such as the two eyes share their patients.
    squared = below[:, None] ** 2 + above**2 - 2 * correlation * np.outer(below, above)
    difference = values[:, None] - values
    low = np.maximum(difference - np.sqrt(np.maximum(squared, 0)), -1)
    np.fill_diagonal(low, 0)
    return Pairs(difference, low)


def widest_range(metrics: Mapping[str, Sequence[Draws]]) -> Estimate:
    """The range of the groups' values. Of several metrics, it is the largest."""
    ranges = [all_pairs(groups, metric).range for metric, groups in metrics.items()]
    replicates = np.max([np.ptp([g.widened[1:] for g in groups], axis=0) for groups in metrics.values()], axis=0)
    value, low, high = np.max([(own.value, own.low, own.high) for own in ranges], axis=0).tolist()
    return Estimate(value, float(replicates.std(ddof=1)), low, high)
