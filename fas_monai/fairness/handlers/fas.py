"""Connects `FASLossWrapper` to a trainer that knows nothing of groups."""

import logging
import sys
from collections.abc import Mapping, Sequence

import torch
from ignite.engine import Engine, Events

from fas_monai.fairness.handlers.batches import field
from fas_monai.fairness.losses import FASLossWrapper
from fas_monai.fairness.losses.collectives import over_processes


class FASHandler:
    """Hands each batch's groups and indices to the loss, and reports on it after every epoch.

    The report goes to the log and to ``engine.state.metrics``: ``fas_unweighted_loss``, and for each group
    ``fas_weight_<name>`` (its samples' mean weight in the epoch), ``fas_share_<name>`` (its share of all the weight),
    ``fas_error_<name>`` (its running error) and ``fas_given_up_<name>`` (1 once FAS has given up on it).

    Args:
        loss: the trainer's loss.
        group_key: where the batch has its group codes: a key, or a position in a tuple.
        index_key: where it has its indices, or None to use none. A loss without ``num_samples`` uses none.
        mask_key: where it has the mask of labelled targets, if any.
        group_names: a name for each code, for the report and for the loss's warnings.
    """

    def __init__(
        self,
        loss: FASLossWrapper,
        *,
        group_key: str | int = "group",
        index_key: str | int | None = "index",
        mask_key: str | int | None = None,
        group_names: Sequence[str] | None = None,
    ) -> None:
        self.loss, self.group_key, self.mask_key = loss, group_key, mask_key
        self.index_key = index_key if loss.num_samples else None
        self.group_names = [str(name) for name in (range(loss.num_groups) if group_names is None else group_names)]
        if len(self.group_names) != loss.num_groups:
            raise ValueError(f"Got {len(self.group_names)} group_names for a loss with {loss.num_groups} groups.")
        loss.group_names = self.group_names
        self.logger = logging.getLogger(__name__)
        if not self.logger.hasHandlers():
            self.logger.addHandler(logging.StreamHandler(sys.stdout))
        if not self.logger.level:
            self.logger.setLevel(logging.INFO)
        self._start_epoch()

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(Events.ITERATION_STARTED, self._set_batch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._report)

    def _start_epoch(self) -> None:
        # Rows: labelled samples, summed loss, summed weight. The last column is the unknown group.
        self._totals = torch.zeros(3, self.loss.num_groups + 1)

    def _set_batch(self, engine: Engine) -> None:
        batch, index_key = engine.state.batch, self.index_key
        if index_key == "index" and isinstance(batch, Mapping) and index_key not in batch:
            self.logger.warning("The batch has no 'index', so FAS weights samples by their current loss.")
            index_key = self.index_key = None
        keys = self.group_key, index_key, self.mask_key
        self.loss.set_batch(*(None if key is None else field(batch, key) for key in keys))

    def _collect(self) -> None:
        step = self.loss.last_step
        if step is None:
            raise ValueError("The step did not train with FASHandler's loss: use that wrapper, and in train() mode.")
        self._totals = self._totals.to(step.losses.device, non_blocking=True)
        columns = torch.stack([torch.ones_like(step.losses), step.losses, step.weights]).float() * step.labelled
        self._totals.index_add_(1, step.group.remainder(self.loss.num_groups + 1), columns)

    def _report(self, engine: Engine) -> None:
        count, loss, weight = over_processes(self._totals).cpu()
        metrics = engine.state.metrics
        metrics["fas_unweighted_loss"] = (loss.sum() / count.sum()).item()
        parts = [f"unweighted loss {metrics['fas_unweighted_loss']:.4f}"]
        columns = weight / count, weight / weight.sum(), self.loss.group_error, self.loss.given_up.float()
        for name, *values in zip(self.group_names, *(column.tolist() for column in columns), strict=False):
            kinds = ("weight", "share", "error", "given_up")
            metrics.update({f"fas_{kind}_{name}": value for kind, value in zip(kinds, values, strict=True)})
            parts.append(f"group {name}: weight {values[0]:.3f}, error {values[2]:.4f}" + ", given up" * int(values[3]))
        self.logger.info("FAS, epoch %d: %s", engine.state.epoch, "; ".join(parts))
