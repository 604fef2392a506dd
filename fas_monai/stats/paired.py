"""Paired differences: of two proportions, and of a summary of groups such as ES-AUC. Also Holm's adjustment."""

import math

import numpy as np
from scipy.optimize import brentq

from fas_monai.stats.intervals import Estimate
from fas_monai.stats.power import Z95


def _design_effect(change: np.ndarray, patient: np.ndarray) -> float:
    """How many times the variance of the mean `change` exceeds that of independent rows (Rao and Scott, 1992).

    A few discordant pairs say little about their clustering, and none say nothing: without help, the estimate gave
    false claims of non-inferiority in up to 28% of simulated studies. So, like Bonett and Price (2012), we add a
    discordant case in each direction, here a patient with all their rows. With one row a patient, the result is 1.
    """
    patient, residual = np.unique(patient, return_inverse=True)[1], change - change.mean()
    size = np.square(np.bincount(patient)).sum() / len(patient)
    clustered, independent = np.square(np.bincount(patient, residual)).sum(), np.square(residual).sum()
    return max(float((clustered + 2 * size**2) / (independent + 2 * size)), 1.0)


def paired_proportions(a: np.ndarray, b: np.ndarray, patient: np.ndarray) -> Estimate:
    """The proportion of `b` that is true minus that of `a`, with Tango's (1998) score interval and McNemar's test.

    The counts are divided by the design effect of `patient`. Two readers who always agree may still differ:

    >>> round(paired_proportions(np.ones(40, bool), np.ones(40, bool), np.arange(40)).low, 3)
    -0.088
    """
    if not len(patient):
        return Estimate()
    change = b.astype(float) - a
    n, difference, lost = len(change) / _design_effect(change, patient), float(change.mean()), np.mean(change < 0)

    def standard_error(true: float) -> float:
        """At the maximum-likelihood proportions that have this true difference."""
        linear = (2 - difference) * true - difference - 2 * lost
        expected_lost = (math.sqrt(max(linear**2 + 8 * lost * true * (1 - true), 0)) - linear) / 4
        return math.sqrt(max(2 * expected_lost + true * (1 - true), 1e-24) / n)

    def limit(end: float) -> float:
        if difference == end:
            return end
        return float(brentq(lambda true: abs(true - difference) - Z95 * standard_error(true), difference, end))

    p = math.erfc(abs(difference) / standard_error(0) / math.sqrt(2))
    return Estimate(difference, standard_error(difference), limit(-1.0), limit(1.0), p)


def paired_difference(a: np.ndarray, b: np.ndarray) -> Estimate:
    """B minus A, from each one's observed value and replicates. The replicates' spread is the standard error.

    A t-test on the replicates, as in the FAS authors' code, would take each for new data, and so would call equal
    models different.
    """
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
