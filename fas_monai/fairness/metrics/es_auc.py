"""The equity-scaled AUC, as a function and as a cumulative metric."""

from typing import Any

import numpy as np
from monai.metrics import Metric

from fas_monai.fairness.metrics.batches import Batches, as_array
from fas_monai.stats.groups import Groups, encode_groups
from fas_monai.stats.scores import one_against_rest, refuse_decisions
from fas_monai.stats.summary import summarise


def _details(y_pred: np.ndarray, y: np.ndarray, groups: Groups, softmax: bool | None) -> dict[str, Any]:
    scores, labels = one_against_rest(y_pred, y, softmax)
    refuse_decisions(y_pred.reshape(labels.shape), labels)
    return summarise(scores, labels, groups)


def compute_es_auc(y_pred: Any, y: Any, group: Any, *, softmax: bool | None = None) -> float:
    """``AUC / (1 + sum over groups of |AUC - AUC_k|)``.

    A group that lacks a class is left out of the sum, with a warning. The result is NaN if no group is left.

    Args:
        y_pred: logits or probabilities of shape (N,) or (N, 1), or (N, C) for the macro average over classes or
            labels. Hard decisions are an error.
        y: labels 0 and 1; with C classes, indices or one-hot rows; with C labels, rows of 0, 1 and NaN for missing.
        group: N codes or names. A missing or unknown one, such as -1, None or "", counts in the overall AUC alone.
        softmax: whether the scores of C classes are logits, which are ranked by their softmax. By default they are
            if every row has one class and any score is outside 0 to 1. Other scores are ranked as they are.

    Example:
        >>> compute_es_auc([0.1, 0.9, 0.4, 0.3], [0, 1, 0, 1], ["a", "a", "b", "b"])
        0.375
    """
    return _details(as_array(y_pred), as_array(y), encode_groups(group), softmax)["es_auc"]


class ESAUCMetric(Metric):
    """Collects batches, and gives the ES-AUC of them all. The arguments are those of `compute_es_auc`.

    With several processes, each must call ``aggregate`` or ``details``, even one that had no batch.
    """

    def __init__(self, *, softmax: bool | None = None) -> None:
        self.softmax = softmax
        self.reset()

    def reset(self) -> None:
        self._batches = Batches()

    def __call__(self, y_pred: Any, y: Any, group: Any) -> None:
        self._batches.add(group, scores=y_pred, labels=y)

    def aggregate(self) -> float:
        """The ES-AUC of all the batches since `reset`."""
        return self.details()["es_auc"]

    def details(self) -> dict[str, Any]:
        """All the metrics by name, with each group's under ``"groups"`` and the unknown rows' under ``"unknown"``.

        With several classes or labels, ``"classes"`` lists the same for each.
        """
        (scores, labels), groups = self._batches.gathered()
        return _details(scores, labels, groups, self.softmax)
