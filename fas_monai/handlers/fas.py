"""Connects `FASLossWrapper` to a trainer that knows nothing of groups."""

import logging
import sys
from collections.abc import Mapping, Sequence

import torch
from ignite.engine import Engine, Events

from fas_monai.handlers.batches import field
from fas_monai.losses import FASLossWrapper
from fas_monai.losses.collectives import over_processes


class FASHandler:
    """Hands each batch's groups and indices to the loss, and reports on it after every epoch.

    The report goes to the log and to ``engine.state.metrics``: ``fas_unweighted_loss``, and for each group
    ``fas_weight_<name>`` (its samples' mean weight in the epoch) and ``fas_error_<name>`` (its running error).

    Args:
        loss: the trainer's loss.
        group_key: where the batch has its group codes: a key, or a position in a tuple.
        index_key: where it has its indices, or None to use none. A loss without ``num_samples`` uses none.
        group_names: a name for each code, for the report.
    """

    def __init__(
        self,
        loss: FASLossWrapper,
        *,
        group_key: str | int = "group",
        index_key: str | int | None = "index",
        group_names: Sequence[str] | None = None,
    ) -> None:
        self.loss, self.group_key = loss, group_key
        self.index_key = index_key if loss.num_samples else None
        self.group_names = [str(name) for name in (range(loss.num_groups) if group_names is None else group_names)]
        if len(self.group_names) != loss.num_groups:
            raise ValueError(f"Got {len(self.group_names)} group_names for a loss with {loss.num_groups} groups.")
        self.logger = logging.getLogger(__name__)
        if not self.logger.hasHandlers():
            self.logger.addHandler(logging.StreamHandler(sys.stdout))
        if not self.logger.level:
            self.logger.setLevel(logging.INFO)
        self._start_epoch()

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_STARTED, self._hand_over)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._report)

    def _start_epoch(self) -> None:
        # Rows: count, summed loss, summed weight. The last column is the unknown group.
        self._totals = torch.zeros(3, self.loss.num_groups + 1)

    def _hand_over(self, engine: Engine) -> None:
        batch, index_key = engine.state.batch, self.index_key
        if index_key == "index" and isinstance(batch, Mapping) and index_key not in batch:
            self.logger.warning("The batch has no 'index', so FAS weights samples by their current loss.")
            index_key = self.index_key = None
        self.loss.set_batch(field(batch, self.group_key), None if index_key is None else field(batch, index_key))
        self.loss.last_step = None

    def _collect(self) -> None:
        step = self.loss.last_step
        if step is None:
            raise ValueError("The step did not train with FASHandler's loss: use that wrapper, and in train() mode.")
        self._totals = self._totals.to(step.losses.device, non_blocking=True)
        columns = torch.stack([torch.ones_like(step.losses), step.losses, step.weights]).float()
        self._totals.index_add_(1, step.group.remainder(self.loss.num_groups + 1), columns)

    def _report(self, engine: Engine) -> None:
        count, loss, weight = over_processes(self._totals).cpu()
        metrics = engine.state.metrics
        metrics["fas_unweighted_loss"] = (loss.sum() / count.sum()).item()
        parts = [f"unweighted loss {metrics['fas_unweighted_loss']:.4f}"]
        figures = zip(self.group_names, (weight / count).tolist(), self.loss.group_error.tolist(), strict=False)
        for name, mean_weight, error in figures:
            metrics[f"fas_weight_{name}"], metrics[f"fas_error_{name}"] = mean_weight, error
            parts.append(f"group {name}: weight {mean_weight:.3f}, error {error:.4f}")
        self.logger.info("FAS, epoch %d: %s", engine.state.epoch, "; ".join(parts))
