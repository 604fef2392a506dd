"""Equity scaling and the measures of spread between groups. Groups lie along the last axis."""

import numpy as np

from fas_monai.stats.roc import ratio


def summed_gaps(gaps: np.ndarray) -> np.ndarray:
    return np.abs(gaps).sum(axis=-1)


def scaled(overall: np.ndarray | float, total_gap: np.ndarray | float) -> np.ndarray:
    return np.divide(overall, 1 + total_gap)


def equity_scaled(overall: np.ndarray | float, groups: np.ndarray) -> np.ndarray:
    """X / (1 + the sum of |X - X_k|).

    >>> round(float(equity_scaled(0.7106, np.array([0.6786, 0.7518]))), 4)
    0.6621
    """
    return scaled(overall, summed_gaps(groups - np.expand_dims(overall, -1)))


def worst_group(groups: np.ndarray) -> np.ndarray:
    """The lowest value among the groups that have one, or NaN if none has.

    >>> float(worst_group(np.array([0.8, np.nan, 0.7])))
    0.7
    """
    return np.fmin.reduce(groups, axis=-1, initial=np.nan)


def spread(groups: np.ndarray) -> np.ndarray:
    return np.ptp(groups, axis=-1)


def deviation(groups: np.ndarray) -> np.ndarray:
    return np.std(groups, axis=-1)


def disparity(between_groups: np.ndarray | float, auc: np.ndarray | float) -> np.ndarray:
    """A spread of AUCs as a share of the model's lead over chance. NaN if it has no lead."""
    return ratio(between_groups, auc - 0.5)


DISPARITIES = {"mean_disparity": deviation, "max_disparity": spread}
