"""The equity-scaled metrics as ignite metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from ignite.engine import Engine
from ignite.metrics import EpochWise, Metric, MetricUsage
from monai.engines import IterationEvents, Workflow

from fas_monai.fairness.handlers.batches import field
from fas_monai.fairness.metrics import EquityScaledMetric, ESAUCMetric
from fas_monai.stats.groups import as_list

_FIGURES = (
    "es_auc",
    "auc",
    "worst_group_auc",
    "sensitivity_at_spec90",
    "sensitivity_at_spec95",
    "es_sensitivity_at_spec90",
    "es_sensitivity_at_spec95",
)


class _Details(dict):
    """A metric's details by name. MONAI's `MetricsSaver` reads them as an array, with a row for each sample."""

    ndim = 2

    def __init__(self, details: dict[str, Any], table: np.ndarray) -> None:
        super().__init__(details)
        self.table, self.shape = table, table.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.table, dtype, copy=copy)


class _GroupMetric(Metric):
    def __init__(
        self,
        metric: ESAUCMetric | EquityScaledMetric,
        figure: str,
        output_transform: Callable[[Any], Any],
        group_key: str | int,
        group_names: Sequence[str] | None,
    ) -> None:
        self._metric, self.figure, self.group_key, self.group_names = metric, figure, group_key, group_names
        self._details: dict[str, Any] = {}
        super().__init__(output_transform)

    def reset(self) -> None:
        self._metric.reset()

    def _output(self, engine: Engine) -> Any:
        return engine.state.output

    def iteration_completed(self, engine: Engine) -> None:
        output = self._output_transform(self._output(engine))
        if isinstance(output, Mapping) or isinstance(output[0], Mapping):
            output = field(output, "pred"), field(output, "label")
        self.update(output if len(output) != 2 else (*output, field(engine.state.batch, self.group_key)))

    def update(self, output: Any) -> None:
        if len(output) != 3:
            name = type(self).__name__
            raise ValueError(f"{name} needs (y_pred, y, group), got {len(output)} items. Set output_transform.")
        y_pred, y, group = output
        if self.group_names is not None:
            group = [self.group_names[int(code)] if code >= 0 else None for code in as_list(group)]
        self._metric(y_pred, y, group)

    def compute(self) -> float:
        self._details = self._metric.details()
        return self._details[self.figure]

    def _table(self) -> np.ndarray:
        return self._details["values"]

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        vars(engine.state).setdefault("metric_details", {})[name] = _Details(self._details, self._table())
        metrics, plain_name = engine.state.metrics, self.figure.removeprefix("es_").removeprefix("worst_group_")
        for stale in [key for key in metrics if key.startswith(f"{name}/")]:
            del metrics[stale]
        metrics[f"{name}/{plain_name}"] = self._details[plain_name]
        for group, values in self._details["groups"].items():
            metrics[f"{name}/{plain_name}_{group}"] = values[plain_name]


class ESAUC(_GroupMetric):
    """ES-AUC for ``key_val_metric`` or any ignite engine. The details go to ``engine.state.metric_details``.

    ``engine.state.metrics`` also gets the plain AUC as ``NAME/auc``, and each group's as ``NAME/auc_GROUP``.

    Args:
        output_transform: turns ``engine.state.output`` into ``(y_pred, y)`` or ``(y_pred, y, group)``.
            MONAI's output, with the keys ``pred`` and ``label``, needs none.
        group_key: where ``engine.state.batch`` has the groups, if the output does not.
        group_names: a name for each code, if the groups are codes.
        figure: the metric to report in place of ES-AUC, such as ``"auc"`` or ``"worst_group_auc"``.
        softmax: as in `compute_es_auc`.
        raw: take a MONAI engine's output before its postprocessing, which often makes hard decisions of it.
    """

    def __init__(
        self,
        output_transform: Callable[[Any], Any] = lambda output: output,
        *,
        group_key: str | int = "group",
        group_names: Sequence[str] | None = None,
        figure: str = "es_auc",
        softmax: bool | None = None,
        raw: bool = False,
    ) -> None:
        if figure not in _FIGURES:
            raise ValueError(f"figure must be one of {_FIGURES}, got {figure!r}.")
        self.raw = raw
        super().__init__(ESAUCMetric(softmax=softmax), figure, output_transform, group_key, group_names)

    def attach(self, engine: Engine, name: str, usage: str | MetricUsage = EpochWise.usage_name) -> None:
        if self.raw and isinstance(engine, Workflow):
            engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._keep_raw)
        super().attach(engine, name, usage)

    def _keep_raw(self, engine: Any) -> None:
        # Without decollation, postprocessing may work in place.
        self._raw_output = {key: engine.state.output[key].detach().clone() for key in ("pred", "label")}

    def _output(self, engine: Engine) -> Any:
        return self._raw_output if self.raw and isinstance(engine, Workflow) else engine.state.output

    def _table(self) -> np.ndarray:
        """An AUC has no value for one sample, so every row holds those of the classes."""
        details = self._details
        samples = sum(figures["n"] for figures in (*details["groups"].values(), details["unknown"]) if figures)
        row = [figures[self.figure] for figures in details.get("classes", [details])]
        return np.broadcast_to(row, (samples, len(row)))


class EquityScaled(_GroupMetric):
    """`EquityScaledMetric` for ``key_val_metric`` or any ignite engine, with its details as `ESAUC` has them.

    ``engine.state.metrics`` also gets the plain mean as ``NAME/mean``, and each group's as ``NAME/mean_GROUP``.

    Args:
        metric: as in `EquityScaledMetric`.
        output_transform: as in `ESAUC`.
        group_key: where ``engine.state.batch`` has the groups, if the output does not.
        group_names: a name for each code, if the groups are codes.
        higher_is_better: as in `EquityScaledMetric`.
    """

    def __init__(
        self,
        metric: Callable,
        output_transform: Callable[[Any], Any] = lambda output: output,
        *,
        group_key: str | int = "group",
        group_names: Sequence[str] | None = None,
        higher_is_better: bool | None = None,
    ) -> None:
        scaled = EquityScaledMetric(metric, higher_is_better=higher_is_better)
        super().__init__(scaled, "es_mean", output_transform, group_key, group_names)
