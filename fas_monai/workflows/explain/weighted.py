"""Metrics under row weights, and direct standardisation of a group to everyone's mix of a factor."""

import numpy as np

from fas_monai.stats.roc import Ranking, ratio
from fas_monai.workflows.explain.evidence import Statistic

CLASSES = {"auc": (0, 1), "sensitivity": (1,), "specificity": (0,)}  # Those that each metric depends on.
_FEWEST_ROWS = 3  # One or two rows would have to stand for a whole level.


def metric_of(
    metric: str, score: np.ndarray, label: np.ndarray, rows: np.ndarray, threshold: np.ndarray | float = 0
) -> Statistic:
    """The AUC, sensitivity or specificity of these rows. A row without a score is a referral, and has no AUC."""
    if metric != "auc":
        rows = rows[label[rows] == CLASSES[metric][0]]
        right = ~(score < threshold)[rows] == label[rows]
        return lambda weights: ratio(weights[:, rows[right]].sum(axis=1), weights[:, rows].sum(axis=1))
    ranking = Ranking(score, label, rows)

    def auc(weights: np.ndarray) -> np.ndarray:
        positive, up_to = weights[:, ranking.positives], np.zeros((len(weights), len(ranking.negatives) + 1))
        np.cumsum(weights[:, ranking.negatives], axis=1, out=up_to[:, 1:])
        twice_concordant = up_to[:, ranking.below] + up_to[:, ranking.not_above]
        return ratio((positive * twice_concordant).sum(axis=1), 2 * positive.sum(axis=1) * up_to[:, -1])

    return auc


def difference(first: Statistic, second: Statistic) -> Statistic:
    return lambda weights: first(weights) - second(weights)


class Mix:
    """The strata for standardising by a factor. A cell is one level of the factor within one class.

    `everyone` has the rows of the standard population. Unknown values form one more level.
    """

    def __init__(self, level: np.ndarray, label: np.ndarray, everyone: np.ndarray) -> None:
        self.cell, self.everyone = 2 * (level + 1) + label, everyone
        self.size = int(self.cell.max()) + 2

    def counts(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self.cell[rows], minlength=self.size)

    def cells_in(self, *groups: np.ndarray) -> np.ndarray:
        """The cells of which each of these groups has enough rows."""
        return np.all([self.counts(rows) >= _FEWEST_ROWS for rows in groups], axis=0)

    def covered(self, cells: np.ndarray, rows: np.ndarray, classes: tuple[int, ...] = (0, 1)) -> float:
        """The share of `rows` that lie in `cells`, taken in each of the `classes`. Returns the lowest."""
        counts = self.counts(rows)
        return float(min((counts * cells)[kind::2].sum() / max(counts[kind::2].sum(), 1) for kind in classes))

    def standardised(self, statistic: Statistic, rows: np.ndarray, cells: np.ndarray) -> Statistic:
        """The statistic with `rows` reweighted so that each of the `cells` has everyone's size in each replicate."""
        member = np.eye(self.size)[self.cell] * cells

        def at_everyones_mix(weights: np.ndarray) -> np.ndarray:
            target_counts, group_counts = (weights[:, subset] @ member[subset] for subset in (self.everyone, rows))
            return statistic(weights * np.nan_to_num(ratio(target_counts, group_counts))[:, self.cell])

        return at_everyones_mix
