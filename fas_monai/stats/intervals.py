"""Standard errors and 95% intervals from a bootstrap of whole patients.

A metric's interval is the logit interval: logit(value) +- z * se / (value * (1 - value)), transformed back. For an AUC,
the bootstrap's standard error agrees with the clustered DeLong one (Obuchowski 1997). Where the cases are too few to
estimate it, the interval also spans the score interval, which needs only their number.

Noise can only add to an absolute gap or a range, so the percentile interval of such a summary never reaches "no gap".
Here its near end is the observed value less what noise alone can add, which the triangle inequality bounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from fas_monai.stats.equity import disparity, equity_scaled, scaled, summed_gaps, worst_group
from fas_monai.stats.power import Z95, Variance, score_limit

FEWEST_PATIENTS = 20
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Estimate:
    value: float = np.nan
    se: float = np.nan
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan


@dataclass(frozen=True)
class Draws:
    """The bootstrap distribution of one metric on one set of rows. `cases` is the number of patients behind it.

    `plain` holds the observed value, followed by the replicates. `widened` is the same, except that with `few` cases
    normal noise is added until the replicates are as wide as the interval. Summaries over groups use `widened`.

    `is_average` is false for a metric that is not a mean over cases, such as the calibration error. The logit interval
    does not suit it, so its interval spans the percentile interval and the score interval.
    """

    estimate: Estimate
    plain: np.ndarray
    widened: np.ndarray
    cases: int
    variance: Variance
    is_average: bool = True

    @property
    def few(self) -> bool:
        """Whether the bootstrap alone is unreliable: few patients, less than one patient's errors, or no spread."""
        errors = min(self.plain[0], 1 - self.plain[0]) * self.cases
        return bool(self.cases < FEWEST_PATIENTS or errors < 1 - _ROUNDING or np.ptp(self.plain[1:]) < _ROUNDING)

    def limit(self, z: np.ndarray) -> np.ndarray:
        """The upper confidence limit at each positive normal quantile in `z`, and the lower one at each negative."""
        value, se = self.plain[0], self.plain[1:].std(ddof=1)
        slope = value * (1 - value)
        if self.is_average:
            limit = expit(logit(value) + z * se / slope) if slope > _ROUNDING else np.full(z.shape, value)
            if not self.few:
                return limit
        else:
            limit = np.quantile(self.plain[1:], ndtr(z))
        score = score_limit(value, self.variance, z)
        return np.where(z < 0, np.minimum(limit, score), np.maximum(limit, score))

    @property
    def defined(self) -> bool:
        return not np.isnan(self.plain[0])

    @property
    def enough(self) -> bool:
        return self.defined and self.cases >= FEWEST_PATIENTS


def percentile_interval(replicates: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(replicates, [0.025, 0.975])
    return float(low), float(high)


def make_draws(
    values: np.ndarray, cases: int, variance: Variance, rng: np.random.Generator, is_average: bool = True
) -> Draws:
    """`values` are the observed metric, from 0 to 1, and its replicates: NaN where one drew no case."""
    value = float(values[0])
    if np.isnan(value):
        return Draws(Estimate(), values, values, cases, variance)
    plain = widened = np.where(np.isnan(values), value, values)
    draws = Draws(Estimate(), plain, plain, cases, variance, is_average)
    low, high = draws.limit(np.array([-Z95, Z95])).tolist()
    if draws.few:
        missing_variance = max((max(value - low, high - value) / Z95) ** 2 - plain[1:].var(), 0)
        widened = plain + np.sqrt(missing_variance) * np.r_[0, rng.standard_normal(len(plain) - 1)]
    return replace(draws, estimate=Estimate(value, float(widened[1:].std(ddof=1)), low, high), widened=widened)


def allowing_for_folds(auc: Estimate) -> Estimate:
    """Widen the interval of a cross-validated AUC by sqrt(2), if the wider interval includes 0.5.

    Each fold's model is trained on the other folds' test patients, so a chance resemblance between two patients counts
    twice, once with each as the test case. With no true signal, the variance is then up to twice the bootstrap's.
    """
    low, high = (auc.value + 2**0.5 * (end - auc.value) for end in (auc.low, auc.high))
    return replace(auc, se=2**0.5 * auc.se, low=max(low, 0.0), high=min(high, 1.0)) if low <= 0.5 <= high else auc


def less_noise(estimate: Estimate, noise: np.ndarray) -> Estimate:
    """Set the lower limit of a sum of absolute values to the estimate minus the 97.5th percentile of `noise`.

    `noise` is the same sum over each replicate's deviations from the observed values.
    """
    return replace(estimate, low=max(estimate.value - float(np.nanquantile(noise, 0.975)), 0.0))


def _stacked(groups: Sequence[Draws]) -> np.ndarray:
    return np.stack([group.widened for group in groups], axis=-1)


def worst(groups: Sequence[Draws]) -> Estimate:
    """The lowest group's value. Its interval runs from the lowest lower limit to the lowest upper limit.

    The upper limits are Bonferroni-adjusted, since the minimum is too low if any one of them is.
    """
    draws, z = worst_group(_stacked(groups)), ndtri([1 - 0.025 / len(groups)])
    low, high = (
        min(group.estimate.low for group in groups),
        min(max(g.limit(z).item(), g.estimate.high) for g in groups),
    )
    return Estimate(float(draws[0]), float(draws[1:].std(ddof=1)), low, high)


def equity(overall: Draws, groups: Sequence[Draws]) -> Estimate:
    """The equity-scaled metric with its interval."""
    values = _stacked(groups)
    gaps = values - overall.plain[:, None]
    least_gap = max(summed_gaps(gaps[0]) - np.quantile(summed_gaps(gaps[1:] - gaps[0]), 0.9), 0)
    draws, high = equity_scaled(overall.widened, values), float(scaled(overall.estimate.high, least_gap))
    value, low = float(draws[0]), percentile_interval(draws[1:])[0]
    return Estimate(value, float(draws[1:].std(ddof=1)), max(min(low, value), 0.0), max(high, value))


def relative(measure: Callable[[np.ndarray], np.ndarray], auc: Draws, groups: Sequence[Draws]) -> Estimate:
    """A disparity, which is a spread of the groups' AUCs over (AUC - 0.5), with its interval.

    It has no standard error or upper limit if the model may be no better than chance.
    """
    table = _stacked(groups)
    draws = disparity(measure(table), auc.plain)
    if np.isnan(draws[0]):
        return Estimate()
    least = less_noise(Estimate(float(measure(table[0]))), measure(table[1:] - table[0])).low
    low = float(disparity(least, auc.plain[0]))
    high = np.quantile(np.where(np.isnan(draws), np.inf, draws)[1:], 0.975, method="higher")
    if np.isinf(high):
        return Estimate(float(draws[0]), low=low)
    return Estimate(float(draws[0]), float(np.nanstd(draws[1:], ddof=1)), low, max(float(high), float(draws[0])))
