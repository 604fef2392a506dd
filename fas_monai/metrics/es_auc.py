"""The equity-scaled AUC, as a function and as a cumulative metric."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from monai.metrics import Metric

from fas_monai.stats.groups import as_list, encode_groups
from fas_monai.stats.summary import summarise


def _array(values: Any) -> np.ndarray:
    """A float64 copy of a tensor, an array, or MONAI's decollated list of tensors."""
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy().copy()
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], torch.Tensor):
        return _array(torch.stack(list(values)))
    return np.array(values, dtype=np.float64)


def compute_es_auc(y_pred: Any, y: Any, group: Any) -> float:
    """``AUC / (1 + sum over groups of |AUC - AUC_k|)``, on the scores as given.

    A group that lacks a class is left out of the sum, with a warning. The result is NaN if no group is left.

    Args:
        y_pred: scores of shape (N,) or (N, 1), or (N, C) for the macro average over classes.
        y: labels 0 and 1; with C classes, indices or one-hot rows.
        group: N codes or names. -1, None, NaN, "" and "unknown" count in the overall AUC alone.

    Example:
        >>> compute_es_auc([0.1, 0.9, 0.4, 0.3], [0, 1, 0, 1], ["a", "a", "b", "b"])
        0.375
    """
    return summarise(_array(y_pred), _array(y), encode_groups(group))["es_auc"]


class ESAUCMetric(Metric):
    """Collects batches, and gives the ES-AUC of them all. The arguments are those of `compute_es_auc`.

    With several processes, each must call ``aggregate`` or ``details``, even one that had no batch.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._batches: list[tuple[np.ndarray, np.ndarray, list[Any]]] = []

    def __call__(self, y_pred: Any, y: Any, group: Any) -> None:
        scores, labels, groups = np.atleast_1d(_array(y_pred)), np.atleast_1d(_array(y)), as_list(group)
        if not len(scores) == len(labels) == len(groups):
            raise ValueError(f"Got {len(scores)} scores, {len(labels)} labels and {len(groups)} groups in one batch.")
        if groups:
            scores, labels = (array[:, None] if array.ndim == 1 else array for array in (scores, labels))
            self._batches.append((scores, labels, groups))

    def aggregate(self) -> float:
        """The ES-AUC of all the batches since `reset`."""
        return self.details()["es_auc"]

    def details(self) -> dict[str, Any]:
        """All the figures by name, with each group's under ``"groups"`` and the unknown rows' under ``"unknown"``."""
        batches = self._batches
        if dist.is_available() and dist.is_initialized():
            # MONAI's own buffers hold no names, and hang when one process has no data.
            gathered: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(gathered, batches)
            batches = [batch for part in gathered for batch in part]
        if not batches:
            raise ValueError("The metric has no data: call it with (y_pred, y, group) first.")
        scores, labels, groups = zip(*batches, strict=True)
        names = encode_groups([group for part in groups for group in part])
        return summarise(np.concatenate(scores), np.concatenate(labels), names)
