"""What happens around each epoch: the progress bar, the best weights, and the point to resume from."""

import logging
import math
import time
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.transforms import Randomizable
from tqdm import tqdm

from fas_monai.errors import InputError
from fas_monai.runs.folder import FORMAT_VERSION, RunFolder, load_tensors, save_tensors
from fas_monai.runs.history import write_history

logger = logging.getLogger(__name__)


class Progress:
    """Shows a bar for each epoch, puts its mean loss in the metrics, and stops a run that has diverged."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._start)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._end)

    def _start(self, engine: Engine) -> None:
        state = engine.state
        self._bar = tqdm(total=state.epoch_length, desc=f"Epoch {state.epoch}/{state.max_epochs}", mininterval=1)
        self._losses: list[torch.Tensor] = []

    def _step(self, engine: SupervisedTrainer) -> None:
        self._losses.append(engine.state.output["loss"].detach())
        self._bar.update()

    def _end(self, engine: SupervisedTrainer) -> None:
        self._bar.close()
        engine.state.metrics["train_loss"] = torch.stack(self._losses).mean().item()
        if not all(tensor.isfinite().all() for tensor in engine.network.state_dict().values()):
            raise InputError(f"Training diverged in epoch {engine.state.epoch}: lower --learning_rate.")


class EpochKeeper:
    """Keeps all that a run needs to continue in one file, which is replaced whole after each epoch.

    MONAI's CheckpointSaver forgets the best metric on resuming, and can leave half a file.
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
        self.first_kept_epoch, self.curves, self.seconds = first_kept_epoch, curves, 0.0
        self.history: list[dict[str, float]] = []
        self.best_epoch = 0
        self.best_weights: dict[str, torch.Tensor] = {}
        self._scaler_state: dict[str, Any] = {}

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.STARTED, self._restore_scaler)
        engine.add_event_handler(Events.EPOCH_STARTED, self._seed_epoch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._keep)

    def _parts(self, trainer: SupervisedTrainer) -> dict[str, Any]:
        parts = {"network": trainer.network, "optimizer": trainer.optimizer, "loss": trainer.loss_function}
        return parts | {"scheduler": self.scheduler}

    def restore(self, trainer: SupervisedTrainer) -> None:
        stored = load_tensors(self.folder.checkpoint)
        for name, part in self._parts(trainer).items():
            part.load_state_dict(stored[name])
        self.history, self.best_epoch, self.best_weights = stored["history"], stored["best_epoch"], stored["best"]
        self._scaler_state, self.seconds = stored["scaler"], stored.get("seconds", math.nan)
        trainer.state.epoch = len(self.history)
        trainer.state.iteration = trainer.state.epoch * trainer.state.epoch_length
        logger.info("Continuing after epoch %d.", trainer.state.epoch)

    def _restore_scaler(self, trainer: SupervisedTrainer) -> None:
        # The trainer makes its scaler only when it starts to run.
        if trainer.scaler is not None and self._scaler_state:
            trainer.scaler.load_state_dict(self._scaler_state)

    def _seed_epoch(self, trainer: Any) -> None:
        """An epoch's randomness depends on the seed and its number alone, so resuming changes nothing."""
        seed = int(np.random.SeedSequence([self.seed, trainer.state.epoch]).generate_state(1)[0])
        torch.manual_seed(seed)
        self._started = time.perf_counter()
        loader = trainer.data_loader
        if isinstance(loader.dataset.transform, Randomizable):
            loader.dataset.transform.set_random_state(seed)
        for sampler in (loader.sampler, loader.batch_sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(trainer.state.epoch)

    def _keep(self, trainer: SupervisedTrainer) -> None:
        details = self.validator.state.metric_details["val_auc"]
        row = {"epoch": trainer.state.epoch, **trainer.state.metrics}
        row |= {f"val_{name}": details[name] for name in ("auc", "es_auc", "worst_group_auc")}
        row |= {f"val_auc_{self.group_names[int(code)]}": group["auc"] for code, group in details["groups"].items()}
        self.history.append(row)
        key = f"val_{self.select_by}"
        if self.best_epoch < self.first_kept_epoch or row[key] > self.history[self.best_epoch - 1][key]:
            self.best_epoch = trainer.state.epoch
            self.best_weights = {name: t.to("cpu", copy=True) for name, t in trainer.network.state_dict().items()}
        stored = {name: part.state_dict() for name, part in self._parts(trainer).items()}
        stored |= {"history": self.history, "best_epoch": self.best_epoch, "best": self.best_weights}
        stored |= {"scaler": trainer.scaler.state_dict() if trainer.scaler else {}, "format_version": FORMAT_VERSION}
        self.seconds += time.perf_counter() - self._started
        save_tensors(stored | {"seconds": self.seconds}, self.folder.checkpoint)
        write_history(self.history, self.folder, self.curves)
        figures = f"loss {row['train_loss']:.4f}, validation AUC {row['val_auc']:.4f}, ES-AUC {row['val_es_auc']:.4f}"
        logger.info("Epoch %d: %s. The best epoch is %d.", row["epoch"], figures, self.best_epoch)
