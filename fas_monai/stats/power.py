"""Score intervals and sample sizes, which need only counts."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

Z95 = NormalDist().inv_cdf(0.975)
_GRID = np.sin(np.linspace(0, np.pi / 2, 2001)[1:-1]) ** 2  # Densest near 0 and 1, where a variance bends most.

Variance = Callable[[np.ndarray], np.ndarray]


def patients_by_class(labels: np.ndarray, patient: np.ndarray) -> tuple[int, int]:
    """The number of patients with a negative row, and the number with a positive one."""
    return len(set(patient[labels == 0])), len(set(patient[labels == 1]))


def share_variance(cases: int) -> Variance:
    """The binomial variance. No mean of values from 0 to 1 has a larger one."""
    return lambda share: share * (1 - share) / cases


def auc_variance(positives: int, negatives: int) -> Variance:
    """Hanley and McNeil's variance, in Newcombe's form, which is the same for AUC and 1 - AUC."""
    others = (positives + negatives) / 2 - 1
    return lambda a: a * (1 - a) * (1 + others * ((1 - a) / (2 - a) + a / (1 + a))) / (positives * negatives)


def score_limit(value: float, variance: Variance, z: np.ndarray) -> np.ndarray:
    """The true values that lie `z` of their own standard errors above `value`, or below it for a negative `z`."""
    return np.interp(z, (_GRID - value) / np.sqrt(variance(_GRID)), _GRID, left=0, right=1)


def score_interval(value: float, variance: Variance) -> tuple[float, float]:
    """The 95% score interval. For a share it is Wilson's.

    >>> [round(end, 2) for end in score_interval(1.0, share_variance(10))]
    [0.72, 1.0]
    """
    low, high = score_limit(value, variance, np.array([-Z95, Z95])).tolist()
    return low, high


def positives_needed(auc: float, prevalence: float, gap: float = 0.05) -> int:
    """The positive cases with which a group's AUC `gap` below `auc` is detected at the 5% level with 80% power.

    It uses Hanley and McNeil's variance for large samples, and is rounded up to a multiple of 10.
    """
    a = max(auc - gap, 0.5)
    times_positives = 2 * a**2 / (1 + a) - a**2 + (a / (2 - a) - a**2) * prevalence / (1 - prevalence)
    return 10 * math.ceil(times_positives * ((Z95 + NormalDist().inv_cdf(0.8)) / gap) ** 2 / 10)
