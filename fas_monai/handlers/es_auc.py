"""The equity-scaled AUC as an ignite metric."""

from collections.abc import Callable, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric

from fas_monai.handlers.batches import field
from fas_monai.metrics import ESAUCMetric

_FIGURES = (
    "es_auc",
    "auc",
    "worst_group_auc",
    "sensitivity_at_spec90",
    "sensitivity_at_spec95",
    "es_sensitivity_at_spec90",
    "es_sensitivity_at_spec95",
)


class ESAUC(Metric):
    """ES-AUC for ``key_val_metric`` or any ignite engine. The details go to ``engine.state.metric_details``.

    Args:
        output_transform: turns ``engine.state.output`` into ``(y_pred, y)`` or ``(y_pred, y, group)``.
            MONAI's output, with the keys ``pred`` and ``label``, needs none.
        group_key: where ``engine.state.batch`` has the groups, if the output does not.
        figure: the figure to report in place of ES-AUC, such as ``"auc"`` or ``"worst_group_auc"``.
    """

    def __init__(
        self,
        output_transform: Callable[[Any], Any] = lambda output: output,
        *,
        group_key: str | int = "group",
        figure: str = "es_auc",
    ) -> None:
        if figure not in _FIGURES:
            raise ValueError(f"figure must be one of {_FIGURES}, got {figure!r}.")
        self._metric = ESAUCMetric()
        self._details: dict[str, Any] = {}
        self.group_key, self.figure = group_key, figure
        super().__init__(output_transform)

    def reset(self) -> None:
        self._metric.reset()

    def iteration_completed(self, engine: Engine) -> None:
        output = self._output_transform(engine.state.output)
        if isinstance(output, Mapping) or isinstance(output[0], Mapping):
            output = field(output, "pred"), field(output, "label")
        self.update(output if len(output) != 2 else (*output, field(engine.state.batch, self.group_key)))

    def update(self, output: Any) -> None:
        if len(output) != 3:
            raise ValueError(f"ESAUC needs (y_pred, y, group), got {len(output)} items. Set output_transform.")
        self._metric(*output)

    def compute(self) -> float:
        self._details = self._metric.details()
        return self._details[self.figure]

    def completed(self, engine: Engine, name: str) -> None:
        super().completed(engine, name)
        vars(engine.state).setdefault("metric_details", {})[name] = self._details
