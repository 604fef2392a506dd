"""The test of two models' difference in a summary of groups, such as ES-AUC, and Holm's adjustment."""

import math

import numpy as np

from fas_monai.stats.intervals import Estimate
from fas_monai.stats.power import Z95


def paired_difference(a: np.ndarray, b: np.ndarray) -> Estimate:
    """B minus A, from each one's observed value and replicates. The replicates' spread is the standard error."""
    draws = b - a
    difference, se = float(draws[0]), float(draws[1:].std(ddof=1))
    if math.isnan(difference):
        return Estimate()
    p = math.erfc(abs(difference) / max(se, 1e-12) / math.sqrt(2))
    return Estimate(difference, se, max(difference - Z95 * se, -1.0), min(difference + Z95 * se, 1.0), p)


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's adjusted p-values. NaN values are not counted as tests.

    >>> holm(np.array([0.04, 0.01, np.nan, 0.03])).round(2).tolist()
    [0.06, 0.03, nan, 0.06]
    """
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    adjusted = np.full(len(p), np.nan)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
