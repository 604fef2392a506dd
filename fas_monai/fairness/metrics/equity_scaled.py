"""Equity scaling of a metric that has a value for each sample, such as Dice."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from monai import metrics
from monai.metrics import Cumulative, Metric

from fas_monai.fairness.metrics.batches import Batches
from fas_monai.stats.summary import summarise_means

_HIGHER_IS_BETTER: dict[Any, bool] = {
    **dict.fromkeys((metrics.DiceMetric, metrics.compute_dice, metrics.MeanIoU, metrics.compute_iou), True),
    **dict.fromkeys((metrics.GeneralizedDiceScore, metrics.SurfaceDiceMetric), True),
    **dict.fromkeys((metrics.SSIMMetric, metrics.MultiScaleSSIMMetric, metrics.PSNRMetric), True),
    **dict.fromkeys((metrics.HausdorffDistanceMetric, metrics.compute_hausdorff_distance), False),
    **dict.fromkeys((metrics.SurfaceDistanceMetric, metrics.compute_average_surface_distance), False),
    **dict.fromkeys((metrics.MSEMetric, metrics.MAEMetric, metrics.RMSEMetric), False),
}


def _direction(metric: Callable) -> bool:
    for kind in (type(metric), metric):
        if kind in _HIGHER_IS_BETTER:
            return _HIGHER_IS_BETTER[kind]
    raise ValueError("Pass higher_is_better=True or False, so that a gap makes this metric worse and not better.")


def _batched(values: Any) -> Any:
    """MONAI decollates a batch into a list of tensors, or of numbers."""
    return torch.stack([torch.as_tensor(value) for value in values]) if isinstance(values, list) else values


class EquityScaledMetric(Metric):
    """Collects a metric's value for each sample, and gives ``X / (1 + sum over groups of |X - X_k|)`` of their means.

    Where lower is better, as for a distance, it gives ``X + sum over groups of |X - X_k|``. As in MONAI, a sample's
    classes are averaged first, and NaN values are left out. Call it with ``(y_pred, y, group)``.

    Args:
        metric: a MONAI metric such as ``DiceMetric()``, or a function of ``(y_pred, y)`` that gives the
            shape (N,) or (N, C).
        higher_is_better: needed unless the metric is one of MONAI's overlaps, distances or regression metrics.

    Example:
        >>> accuracy = EquityScaledMetric(lambda y_pred, y: y_pred == y, higher_is_better=True)
        >>> accuracy(torch.tensor([1, 1, 0, 1]), torch.tensor([1, 1, 1, 1]), ["a", "a", "b", "b"])
        >>> accuracy.aggregate(), accuracy.details()["worst_group_mean"]
        (0.5, 0.5)
    """

    def __init__(self, metric: Callable, *, higher_is_better: bool | None = None) -> None:
        self.higher_is_better = _direction(metric) if higher_is_better is None else higher_is_better
        # A copy, as its buffer is emptied after each batch and the caller may use the original too.
        self.metric = deepcopy(metric) if isinstance(metric, Cumulative) else metric
        self.reset()

    def reset(self) -> None:
        self._batches = Batches()

    def __call__(self, y_pred: Any, y: Any, group: Any) -> None:
        if isinstance(self.metric, Cumulative):
            values = self.metric(y_pred, y)
            self.metric.reset()
        else:
            values = self.metric(*map(_batched, (y_pred, y)))
        shape = np.shape(values)
        if not shape or np.prod(shape[2:]) > 1:
            raise ValueError(
                f"The metric must give shape (N,) or (N, C), a row for each sample. It gave {tuple(shape)}."
            )
        self._batches.add(group, values=torch.as_tensor(values).reshape(shape[0], -1))

    def aggregate(self) -> float:
        """The equity-scaled mean of all the batches since `reset`."""
        return self.details()["es_mean"]

    def details(self) -> dict[str, Any]:
        """``es_mean``, ``mean``, ``worst_group_mean``, each group's ``mean`` and each sample's ``values``.

        ``"groups"``, ``"unknown"`` and ``"classes"`` are as in `ESAUCMetric`. Every process must call this.
        """
        (values,), groups = self._batches.gathered()
        details = summarise_means(values, groups, self.higher_is_better)
        if empty := [name for name, figures in details["groups"].items() if np.isnan(figures["mean"])]:
            warnings.warn(f"These groups have no value and are left out of the equity scaling: {empty}.", stacklevel=2)
        return details | {"values": values}
