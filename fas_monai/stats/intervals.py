"""Standard errors and 95% intervals from bootstrap replicates.

Noise can only add to an absolute gap or a range, so the percentile interval of such a figure never reaches "no gap".
Here its near end is the observed figure less what noise alone can add, which the triangle inequality bounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fas_monai.stats.equity import disparity, equity_scaled, scaled, summed_gaps, worst_group
from fas_monai.stats.power import Z95, Variance, score_interval

FEW = 10
FEWEST_PATIENTS = 20


@dataclass(frozen=True)
class Estimate:
    value: float = np.nan
    se: float = np.nan
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan


@dataclass(frozen=True)
class Draws:
    """A figure of one set of rows.

    `plain` holds the observed value and then the bootstrap's replicates. `widened` is the same, but for a figure that
    rests on few cases: there the bootstrap sees too little noise, or none, so noise is added to match a score interval.
    """

    estimate: Estimate
    plain: np.ndarray
    widened: np.ndarray
    cases: int
    variance: Variance

    @property
    def few(self) -> bool:
        return self.widened is not self.plain

    @property
    def defined(self) -> bool:
        return not np.isnan(self.plain[0])

    @property
    def enough(self) -> bool:
        return self.defined and self.cases >= FEWEST_PATIENTS


def percentile_interval(replicates: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(replicates, [0.025, 0.975])
    return float(low), float(high)


def _estimate(draws: np.ndarray, low: float | None = None, high: float | None = None, floor: float = 0) -> Estimate:
    """From the observed value and its replicates, with the percentile for each end that is not given."""
    ends = percentile_interval(draws[1:])
    low, high = ends[0] if low is None else low, ends[1] if high is None else high
    value = float(draws[0])
    return Estimate(value, float(draws[1:].std(ddof=1)), max(min(low, value), floor), min(max(high, value), 1.0))


def make_draws(values: np.ndarray, cases: int, variance: Variance, rng: np.random.Generator) -> Draws:
    """`values` are the observed figure, from 0 to 1, and its replicates: NaN where one drew no case."""
    value, missing = values[0], np.isnan(values)
    if missing[0]:
        return Draws(Estimate(), values, values, cases, variance)
    plain = np.where(missing, value, values)
    if min(value, 1 - value) * cases >= FEW:
        return Draws(_estimate(plain), plain, plain, cases, variance)
    low, high = score_interval(value, variance)
    lacking = max((max(value - low, high - value) / Z95) ** 2 - plain[1:].var(), 0)
    widened = plain + np.sqrt(lacking) * np.r_[0, rng.standard_normal(len(plain) - 1)]
    ends = percentile_interval(values[~missing])
    return Draws(_estimate(widened, min(low, ends[0]), max(high, ends[1])), plain, widened, cases, variance)


def allowing_for_folds(auc: Estimate) -> Estimate:
    """The interval of an AUC that is pooled over folds, unless it is clear of chance.

    Each fold's model learns from the other folds' test patients. So a chance likeness of two patients counts twice,
    with each as the tested one. Without signal that is all there is, and the variance is up to twice the bootstrap's.
    """
    low, high = (auc.value + 2**0.5 * (end - auc.value) for end in (auc.low, auc.high))
    return replace(auc, se=2**0.5 * auc.se, low=max(low, 0.0), high=min(high, 1.0)) if low <= 0.5 <= high else auc


def less_noise(estimate: Estimate, noise: np.ndarray) -> Estimate:
    """Give a sum of absolute values its lower end. `noise` is the same sum over each replicate's errors."""
    return replace(estimate, low=max(estimate.value - float(np.nanquantile(noise, 0.975)), 0.0))


def _side_by_side(groups: Sequence[Draws]) -> np.ndarray:
    return np.stack([group.widened for group in groups], axis=-1)


def gap(group: Draws, overall: Draws) -> Estimate:
    return _estimate(group.widened - overall.plain, floor=-1)


def worst(groups: Sequence[Draws]) -> Estimate:
    """The lowest of noisy figures is biased low, so its upper end is the lowest of their upper ends."""
    return _estimate(worst_group(_side_by_side(groups)), high=min(group.estimate.high for group in groups))


def equity(overall: Draws, groups: Sequence[Draws]) -> Estimate:
    """The equity-scaled figure."""
    values = _side_by_side(groups)
    gaps = values - overall.plain[:, None]
    least_gap = max(summed_gaps(gaps[0]) - np.quantile(summed_gaps(gaps[1:] - gaps[0]), 0.9), 0)
    return _estimate(equity_scaled(overall.widened, values), high=float(scaled(overall.estimate.high, least_gap)))


def relative(measure: Callable[[np.ndarray], np.ndarray], auc: Draws, groups: Sequence[Draws]) -> Estimate:
    """A disparity. It has no standard error or upper end if the model may be no better than chance."""
    table = _side_by_side(groups)
    draws = disparity(measure(table), auc.plain)
    if np.isnan(draws[0]):
        return Estimate()
    least = less_noise(Estimate(float(measure(table[0]))), measure(table[1:] - table[0])).low
    low = float(disparity(least, auc.plain[0]))
    high = np.quantile(np.where(np.isnan(draws), np.inf, draws)[1:], 0.975, method="higher")
    if np.isinf(high):
        return Estimate(float(draws[0]), low=low)
    return Estimate(float(draws[0]), float(np.nanstd(draws[1:], ddof=1)), low, max(float(high), float(draws[0])))
