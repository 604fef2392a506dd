"""The interval and the test of the difference between two metrics: of two groups, or of two models.

The interval is the range of the difference over the joint confidence ellipse of the two, in which each metric moves
along its own confidence limits. So it keeps their skew near 0 and 1. This is Newcombe's method ("Propagating
imprecision: combining confidence intervals from independent sources", 2011). We extend it to metrics that share their
patients, by tilting the ellipse with the bootstrap's correlation.
"""

import math
from dataclasses import replace

import numpy as np

from fas_monai.stats.intervals import Draws, Estimate
from fas_monai.stats.power import Z95

_ANGLES = np.linspace(0, 2 * np.pi, 180, endpoint=False)
_LARGEST_Z = 37.0  # The p-value of a larger one underflows.


def correlations(metrics: list[Draws], extra_variance: float = 0.0) -> np.ndarray:
    """The replicates' correlation matrix, lowered so that the variance of each difference grows by `extra_variance`."""
    covariance = np.cov([metric.widened[1:] for metric in metrics])
    spread = np.sqrt(np.maximum(np.diag(covariance), 1e-24))
    return np.clip((covariance - extra_variance / 2) / np.outer(spread, spread), -1, 1)


def around_ellipse(metric: Draws, z: float, correlation: np.ndarray | float = 1.0) -> np.ndarray:
    """The metric's values around an ellipse of radius `z`, along the last axis.

    Take one metric of a pair at the default correlation, and the other at the pair's.
    """
    return metric.limit(z * np.cos(_ANGLES - np.arccos(correlation)[..., None]))


def _ends(a: Draws, b: Draws, z: float, correlation: float) -> tuple[float, float]:
    differences = np.r_[around_ellipse(b, z, correlation) - around_ellipse(a, z), b.plain[0] - a.plain[0]]
    return float(differences.min()), float(differences.max())


def difference(a: Draws, b: Draws, extra_variance: float = 0.0) -> Estimate:
    """B minus A, with its 95% interval."""
    if not (a.defined and b.defined):
        return Estimate()
    draws = b.widened - a.widened
    se = math.sqrt(draws[1:].var(ddof=1) + extra_variance)
    return Estimate(float(draws[0]), se, *_ends(a, b, Z95, correlations([a, b], extra_variance)[0, 1]))


def difference_with_p(a: Draws, b: Draws, extra_variance: float = 0.0) -> Estimate:
    """`difference` with a p-value, which is the level at which the interval just reaches zero."""
    estimate = difference(a, b, extra_variance)
    if math.isnan(estimate.value):
        return estimate
    correlation, excludes, reaches = correlations([a, b], extra_variance)[0, 1], 0.0, _LARGEST_Z
    while reaches - excludes > 1e-5:
        low, high = _ends(a, b, z := (excludes + reaches) / 2, correlation)
        excludes, reaches = (excludes, z) if low <= 0 <= high else (z, reaches)
    return replace(estimate, p=math.erfc(excludes / math.sqrt(2)))
