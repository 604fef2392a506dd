"""The Brier score and the calibration error, from curves whose scores are probabilities."""

import numpy as np

from fas_monai.stats.roc import Curves, ratio

BINS = 10
# A probability on an edge belongs to the bin below it, as in scikit-learn's calibration_curve.
_EDGES = np.arange(1, BINS) / BINS


def _bin_sums(sorted_scores: np.ndarray, values: np.ndarray) -> np.ndarray:
    starts = np.r_[0, np.searchsorted(sorted_scores, _EDGES, side="right")]
    filled = np.diff(starts, append=len(sorted_scores)) > 0
    sums = np.zeros((len(values), BINS))
    sums[:, filled] = np.add.reduceat(values, starts[filled], axis=1)
    return sums


def brier_and_excess(curves: Curves) -> tuple[np.ndarray, np.ndarray]:
    """The Brier score, and for each bin (predicted positives - observed positives) / all rows.

    The expected calibration error is the sum of the bins' absolute values.
    """
    ranking, rows = curves.ranking, curves.positives + curves.negatives
    squares, excess = np.zeros(len(rows)), np.zeros((len(rows), BINS))
    for label, scores, weights in (
        (0, ranking.negative_scores, curves.negative_weights),
        (1, ranking.positive_scores, curves.positive_weights),
    ):
        errors = weights * (scores - label)
        squares += np.einsum("ij,j->i", errors, scores - label)
        excess += _bin_sums(scores, errors)
    return ratio(squares, rows), ratio(excess, rows[:, None])
