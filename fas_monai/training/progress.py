"""Watches the steps of a run: it shows them, and stops at a loss that is not finite."""

import re
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events

from fas_monai.core import processes
from fas_monai.core.errors import InputError
from fas_monai.fairness.losses.collectives import over_processes


def check_finite(what: str, *tensors: torch.Tensor) -> None:
    finite = [tensor.isfinite().all() for tensor in tensors]  # All are queued before the first is waited for.
    if not all(finite):
        raise InputError(
            f"Training diverged: {what} turned NaN or infinite. The last finished epoch, if any, is kept. "
            "Start again with a lower --learning_rate, or with --amp false."
        )


class Progress:
    """Shows a bar for each epoch, and adds its mean loss to the metrics.

    The metrics go to `metric_details["epoch"]` as they are. Later handlers get them under names that MLflow takes,
    whatever the groups are called.
    """

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._end)
        processes.show_progress(engine, "Epoch")

    def _start(self, trainer: Any) -> None:
        trainer.state.metrics.clear()
        self._total = torch.zeros((), device=trainer.state.device)

    def _step(self, trainer: Any) -> None:
        state = trainer.state
        self._total += state.output["loss"].detach().as_subclass(torch.Tensor)
        # MONAI's stock handlers, those of --tracking among them, find the loss only in a list of outputs.
        state.output = [state.output]
        if self._total.is_cpu:  # A GPU would have to be waited for, so there the epoch's end tells.
            check_finite(f"in epoch {state.epoch}, the loss", self._total)

    def _end(self, trainer: Any) -> None:
        state = trainer.state
        loss = over_processes(self._total).item() / state.epoch_length / idist.get_world_size()
        state.metric_details["epoch"] = metrics = {"train_loss": loss, **state.metrics}
        state.metrics = {re.sub(r"[^\w .-]", "_", name): value for name, value in metrics.items()}
        check_finite(f"in epoch {state.epoch}, the loss", self._total)
        check_finite(f"in epoch {state.epoch}, a weight", *trainer.network.state_dict().values())
