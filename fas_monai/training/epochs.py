"""What is kept of each epoch: the best weights, and the point to resume from."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from copy import copy
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.transforms import Randomizable

from fas_monai.core import processes
from fas_monai.core.backends import full_precision
from fas_monai.core.errors import InputError
from fas_monai.core.tensors import load_tensors, save_tensors
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.migrations.records import FORMAT_VERSION
from fas_monai.training.datasets import CohortDataset
from fas_monai.training.history import log_epoch, tensorboard, write_history
from fas_monai.training.progress import check_finite

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_CURVES = 30


def _snapshot(state: Any) -> Any:
    """A copy on the host, which later steps leave alone."""
    if isinstance(state, dict):
        copied = copy(state)  # A module's state has its version as an attribute.
        copied.update({key: _snapshot(value) for key, value in state.items()})
        return copied
    if isinstance(state, list):
        return list(map(_snapshot, state))
    return state.detach().to("cpu", copy=True) if isinstance(state, torch.Tensor) else state


class EpochKeeper:
    """Keeps all that a run needs to continue in one file, which is replaced whole after each epoch.

    MONAI's CheckpointSaver forgets the best metric on resuming, and can leave half a file.
    A thread writes the file and the curves while the next epoch trains. Leaving `while_training` waits for it.
    """

    def __init__(
        self,
        folder: RunFolder,
        validator: SupervisedEvaluator,
        scheduler: torch.optim.lr_scheduler.LRScheduler,
        select_by: str,
        group_names: list[str],
        seed: int,
        first_kept_epoch: int = 1,
        curves: bool = True,
    ) -> None:
        self.folder, self.validator, self.scheduler = folder, validator, scheduler
        self.select_by, self.group_names, self.seed = select_by, group_names, seed
        self.first_kept_epoch, self.curves = first_kept_epoch, curves
        self.history: list[dict[str, float]] = []
        self.best_epoch, self.seconds, self._drawn_at = 0, 0.0, 0.0
        self.best_weights: dict[str, torch.Tensor] = {}
        self._scaler_state: dict[str, Any] = {}
        self.while_training, self._while_validating = ExitStack(), ExitStack()
        self._saving: Future | None = None

    def attach(self, trainer: Any) -> None:
        trainer.add_event_handler(Events.STARTED, self._start)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._start_epoch)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._check_saving)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._keep)
        trainer.add_event_handler(Events.COMPLETED, self.while_training.close)

    def _parts(self, trainer: SupervisedTrainer) -> dict[str, Any]:
        parts = {"network": trainer.network, "optimizer": trainer.optimizer, "loss": trainer.loss_function}
        return parts | {"scheduler": self.scheduler}

    def restore(self, trainer: SupervisedTrainer) -> None:
        stored, parts, state = load_tensors(self.folder.checkpoint), self._parts(trainer), trainer.state
        self.history, self.best_epoch, self.best_weights = stored["history"], stored["best_epoch"], stored["best"]
        self._scaler_state, self.seconds = stored["scaler"], stored["seconds"]
        state.epoch, state.iteration = len(self.history), len(self.history) * state.epoch_length
        if stored["epoch_length"] != state.epoch_length:
            # Another number of processes takes other steps, so go to the same share of their schedule.
            for _ in range(state.iteration):
                self.scheduler.step()
            stored["scheduler"] = self.scheduler.state_dict()
            stored["optimizer"]["param_groups"] = trainer.optimizer.state_dict()["param_groups"]
        for name in parts:
            try:
                parts[name].load_state_dict(stored[name])
            except (RuntimeError, ValueError) as error:
                raise InputError(
                    f"The run in {self.folder.path} began with another {name}: continue it with that."
                ) from error
        if processes.leads():
            with tensorboard(self.folder.tensorboard, self.history):  # The run may have stopped before it wrote these.
                write_history(self.history, self.folder, self.curves)
        logger.info("Continuing after epoch %d.", state.epoch)

    def _start(self, trainer: SupervisedTrainer) -> None:
        # The trainer makes its scaler only when it starts to run.
        if trainer.scaler is not None and self._scaler_state:
            trainer.scaler.load_state_dict(self._scaler_state)
        if processes.leads():
            self._events = self.while_training.enter_context(tensorboard(self.folder.tensorboard, self.history))
        self._writer = self.while_training.enter_context(ThreadPoolExecutor(1))
        self.while_training.callback(self.wait)
        self.while_training.callback(self._while_validating.close)
        for event, handler in (
            (Events.COMPLETED, self._while_validating.close),
            (Events.STARTED, self._before_validation),
            (Events.ITERATION_COMPLETED, self._check_scores),
        ):
            self.while_training.enter_context(self.validator.add_event_handler(event, handler))

    def _start_epoch(self, trainer: Any) -> None:
        """An epoch's randomness depends on the seed, its number and the process alone, so resuming changes nothing."""
        seed = int(np.random.SeedSequence([self.seed, trainer.state.epoch, idist.get_rank()]).generate_state(1)[0])
        torch.manual_seed(seed)
        self._started, self._is_validated = time.perf_counter(), False
        loader = trainer.data_loader
        if isinstance(loader.dataset.transform, Randomizable):
            loader.dataset.transform.set_random_state(seed)
        if loader.num_workers and isinstance(loader.dataset, CohortDataset):
            loader.dataset.share_seed(seed)
        if loader.persistent_workers:
            # A loader draws its workers' seed only as they start, which after a resume is in another epoch.
            loader.generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        for sampler in (loader.sampler, loader.batch_sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(trainer.state.epoch)

    def _before_validation(self, validator: Engine) -> None:
        # Each process has batch statistics of its own. All must score, and go on, with those that will be saved.
        processes.copy_from_leader(self.validator.network.buffers())
        self._while_validating.enter_context(full_precision())
        self._is_validated = True

    def _check_scores(self, validator: Any) -> None:
        check_finite("a validation score", validator.state.output["pred"])

    def _validation(self, epoch: int) -> dict[str, float]:
        details = self.validator.state.metric_details["val_auc"]
        row = {f"val_{name}": details[name] for name in ("auc", "es_auc", "worst_group_auc")}
        row |= {f"val_auc_{self.group_names[int(code)]}": group["auc"] for code, group in details["groups"].items()}
        key = f"val_{self.select_by}"
        if self.best_epoch < self.first_kept_epoch or row[key] > self.history[self.best_epoch - 1][key]:
            self.best_epoch = epoch
            self.best_weights = _snapshot(dict(self.validator.network.state_dict()))
        return row

    def _keep(self, trainer: Any) -> None:
        state = trainer.state
        if state.epoch == state.max_epochs and not self._is_validated:
            self.validator.run(state.epoch)
        row = {"epoch": state.epoch, **state.metric_details.pop("epoch", state.metrics)}
        text = f"Epoch {state.epoch}" + (f": loss {row['train_loss']:.4f}" if "train_loss" in row else "")
        if self._is_validated:
            row |= self._validation(state.epoch)
            text += f", validation AUC {row['val_auc']:.4f}"
            text += "" if np.isnan(row["val_es_auc"]) else f", ES-AUC {row['val_es_auc']:.4f}"
            text += f". The best epoch is {self.best_epoch}"
        self.history.append(row)
        self.seconds += time.perf_counter() - self._started
        if processes.leads():
            self._save(trainer)
            log_epoch(self._events, row)
        logger.info("%s.", text)

    def _save(self, trainer: SupervisedTrainer) -> None:
        self.wait()
        stored = {name: part.state_dict() for name, part in self._parts(trainer).items()}
        stored |= {"history": self.history, "best_epoch": self.best_epoch}
        stored |= {"scaler": trainer.scaler.state_dict() if trainer.scaler else {}, "seconds": self.seconds}
        stored |= {"epoch_length": trainer.state.epoch_length, "format_version": FORMAT_VERSION}
        # Drawing takes longer than a short epoch.
        is_due = (
            trainer.state.epoch == trainer.state.max_epochs or self.seconds > self._drawn_at + _SECONDS_BETWEEN_CURVES
        )
        self._drawn_at = self.seconds if is_due else self._drawn_at
        self._saving = self._writer.submit(self._write, _snapshot(stored) | {"best": self.best_weights}, is_due)

    def _write(self, stored: dict[str, Any], draw: bool) -> None:
        save_tensors(stored, self.folder.checkpoint)
        write_history(stored["history"], self.folder, self.curves and draw)

    def _check_saving(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Until the last epoch is on the disk. It raises what kept it from there."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()
