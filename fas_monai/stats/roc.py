"""ROC figures of one set of rows under many sets of row weights. A bootstrap replicate is one such set."""

import numpy as np

SPECIFICITIES = {"sensitivity_at_spec90": 0.90, "sensitivity_at_spec95": 0.95}


def ratio(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    """Divide in float64, with NaN where the denominator is not positive."""
    return numerator / np.where(np.greater(denominator, 0), denominator, np.nan)


def at_least(share: float, total: np.ndarray | int) -> np.ndarray:
    """The smallest count that is `share` of `total` or more. The margin absorbs rounding, as in 0.55 * 100."""
    return np.ceil(share * total - 1e-7).astype(np.int64)


class Ranking:
    """The given `rows` of a table, split by class and sorted by score, for reuse under many sets of weights.

    For each positive row, `below` counts the negative rows with a lower score, and `not_above` includes the ties.
    """

    def __init__(self, score: np.ndarray, label: np.ndarray, rows: np.ndarray) -> None:
        rows = rows[np.argsort(score[rows], kind="stable")]
        positive = label[rows].astype(bool)
        self.negatives, self.positives = rows[~positive], rows[positive]
        self.negative_scores, self.positive_scores = score[self.negatives], score[self.positives]
        self.below = np.searchsorted(self.negative_scores, self.positive_scores, side="left")
        self.not_above = np.searchsorted(self.negative_scores, self.positive_scores, side="right")


def _running_total(weights: np.ndarray) -> np.ndarray:
    total = np.zeros((len(weights), weights.shape[1] + 1), np.int32)
    np.cumsum(weights, axis=1, dtype=np.int32, out=total[:, 1:])
    return total


class Curves:
    """The ROC curves of a `Ranking` under whole-number `weights` of shape (replicates, rows of the table)."""

    def __init__(self, ranking: Ranking, weights: np.ndarray) -> None:
        self.ranking = ranking
        self.negative_weights = weights.take(ranking.negatives, axis=1)
        self.positive_weights = weights.take(ranking.positives, axis=1)
        self.negatives_up_to = _running_total(self.negative_weights)
        self.positives_up_to = _running_total(self.positive_weights)
        self.negatives = self.negatives_up_to[:, -1].astype(np.int64)
        self.positives = self.positives_up_to[:, -1].astype(np.int64)

    def auc(self) -> np.ndarray:
        """Mann-Whitney, with ties counted half. The pairs are counted in integers, so it is exact."""
        total, ranking = self.negatives_up_to, self.ranking
        twice_concordant = total.take(ranking.below, axis=1) + total.take(ranking.not_above, axis=1)
        pairs = np.einsum("ij,ij->i", self.positive_weights, twice_concordant, dtype=np.int64)
        return ratio(pairs, 2 * self.positives * self.negatives)

    def threshold_at(self, specificity: float) -> np.ndarray:
        """The lowest threshold with this specificity or more. A score at or above a threshold is positive."""
        needed = at_least(specificity, self.negatives)
        index = [total.searchsorted(np.int32(n)) for total, n in zip(self.negatives_up_to, needed, strict=True)]
        scores = self.ranking.negative_scores
        if not len(scores):
            return np.full(len(needed), np.nan)
        return np.where(self.negatives > 0, np.nextafter(scores[np.subtract(index, 1)], np.inf), np.nan)

    def true_positives(self, threshold: np.ndarray | float) -> np.ndarray:
        index = np.searchsorted(self.ranking.positive_scores, threshold)
        return self.positives - self.positives_up_to[np.arange(len(self.positives)), index]

    def sensitivity(self, threshold: np.ndarray | float) -> np.ndarray:
        return np.where(np.isnan(threshold), np.nan, ratio(self.true_positives(threshold), self.positives))


def observed(score: np.ndarray, label: np.ndarray, rows: np.ndarray) -> Curves:
    """The curve of these rows as they are, each with weight 1."""
    return Curves(Ranking(score, label, rows), np.ones((1, len(score)), np.int32))


def roc_points(score: np.ndarray, label: np.ndarray, most: int = 400) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates at up to about `most` thresholds, for drawing."""
    negatives, positives = np.sort(score[label == 0]), np.sort(score[label == 1])
    thinned = [scores[:: max(2 * len(scores) // most, 1)] for scores in (negatives, positives)]
    thresholds = np.unique(np.concatenate([*thinned, [np.inf]]))
    thresholds = np.unique(np.r_[thresholds, np.nextafter(thresholds, np.inf)])
    fpr, tpr = (1 - np.searchsorted(scores, thresholds) / len(scores) for scores in (negatives, positives))
    return fpr, tpr
