"""Watches the steps of a run: it shows them, and stops at a lost image or a loss that is not finite."""

from typing import Any

import torch
from ignite.engine import Engine, Events

from fas_monai.errors import InputError
from fas_monai.losses.collectives import over_processes
from fas_monai.runs import processes
from fas_monai.runs.dataset import lost_image


def _check_finite(what: str, *tensors: torch.Tensor) -> None:
    finite = [tensor.isfinite().all() for tensor in tensors]  # All are queued before the first is waited for.
    if not all(finite):
        raise InputError(
            f"Training diverged: {what} turned NaN or infinite. The last finished epoch, if any, is kept. "
            "Start again with a lower --learning_rate, or with --amp false."
        )


def check_validation(validator: Any) -> None:
    batch = validator.state.batch
    for place, problem in enumerate(batch.get("problem", ())):
        if problem:
            raise lost_image(batch["path"][place], problem)
    _check_finite("a validation score", validator.state.output["pred"])


class Progress:
    """Shows a bar for each epoch, and puts its mean loss in the metrics."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._end)

    def _start(self, trainer: Any) -> None:
        state = trainer.state
        self._bar = processes.progress_bar(f"Epoch {state.epoch}/{state.max_epochs}", state.epoch_length)
        self._total = torch.zeros((), device=state.device)

    def _step(self, trainer: Any) -> None:
        state = trainer.state
        self._total += state.output["loss"].detach().as_subclass(torch.Tensor)
        self._bar.update()
        if self._total.is_cpu:  # A GPU would have to be waited for, so there the epoch's end tells.
            _check_finite(f"in epoch {state.epoch}, the loss", self._total)

    def _end(self, trainer: Any) -> None:
        state = trainer.state
        self._bar.close()
        state.metrics["train_loss"] = over_processes(self._total).item() / state.epoch_length / processes.count()
        _check_finite(f"in epoch {state.epoch}, the loss", self._total)
        _check_finite(f"in epoch {state.epoch}, a weight", *trainer.network.state_dict().values())
