"""The base class of the training methods, and their registry."""

import importlib.util
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import Sampler

from fas_monai.core.errors import InputError
from fas_monai.core.files import sha256
from fas_monai.core.flags import Flags
from fas_monai.fairness.losses.baselines import GroupLoss
from fas_monai.fairness.losses.wrapped import LossFunction
from fas_monai.networks import Calibrated


@dataclass(frozen=True)
class Samples:
    """The training split, in the order of each item's `index`.

    Attributes:
        groups: each sample's group, as its index in `names`, or -1 if it is unknown.
        targets: a row for each sample and a column for each output, with NaN where there is no label.
        seed: the run's.
        epochs: how many the run takes.
    """

    groups: np.ndarray
    names: list[str]
    targets: np.ndarray
    seed: int
    epochs: int

    @property
    def counts(self) -> list[int]:
        """Each group's number of samples."""
        return np.bincount(self.groups + 1, minlength=len(self.names) + 1)[1:].tolist()


class GroupHandOver:
    """Gives a `GroupLoss` the groups of each batch."""

    def __init__(self, loss: GroupLoss) -> None:
        self.loss = loss

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_STARTED, self._set_batch)

    def _set_batch(self, engine: Any) -> None:
        self.loss.set_batch(engine.state.batch["group"])


class Method(Flags):
    """A way to train. Its fields are its flags, and each hook that it leaves alone does what plain training does.

    Attributes:
        name: the value of `--method`.
        uses_groups: whether it needs two known groups or more in the training split.
        needs_group_in_use: whether its network is called with each image's group, in training and afterwards.
    """

    name: ClassVar[str]
    uses_groups: ClassVar[bool] = True
    needs_group_in_use: ClassVar[bool] = False

    def check(self, epochs: int, trains_features: bool) -> None:
        """Raise `InputError` for a run that the method cannot train.

        `trains_features` is false only for a frozen backbone under a linear head.
        """

    def wrap(self, network: Calibrated, num_groups: int) -> Calibrated:
        """The network to train and to store. A model whose method wraps it cannot be exported.

        A wrapper subclasses `Calibrated`, calls `super().__init__(network.design)`, and returns
        `self.calibrated(logits)` from its forward pass.
        """
        return network

    def loss(self, loss: LossFunction, network: Calibrated, samples: Samples) -> LossFunction:
        """The trainer's loss, from one with a value for each sample. A module's parameters and state are kept."""
        return loss

    def sampler(self, samples: Samples) -> Sampler | None:
        """The order of an epoch, or None for every sample once. It must divide the samples among the processes."""
        return None

    def handlers(self, loss: LossFunction, network: nn.Module, samples: Samples) -> list[Any]:
        """Objects with `attach(trainer)`. Numbers that they put in `trainer.state.metrics` go into the history."""
        return []

    def first_kept_epoch(self, epochs: int) -> int:
        """The first epoch that may be chosen as the best."""
        return 1

    def remarks(self, last_epoch: Mapping[str, float], samples: Samples) -> tuple[list[str], list[str]]:
        """Notes and cautions for the run's report, from the last row of its history."""
        return [], []

    @property
    def balances_classes(self) -> bool:
        """Whether it gives every group the same mix of classes, which the model card must say."""
        return False


M = TypeVar("M", bound=type[Method])
METHODS: dict[str, type[Method]] = {}
_loaded: dict[str, str] = {}  # Each plugin's checksum, so that a study does not execute it again for every run.


def register(method: M) -> M:
    """A class decorator that makes a method known by its `name`."""
    if (known := METHODS.get(method.name, method)).__module__ != method.__module__:
        raise InputError(f"The name of the method '{method.name}' is taken, by {known.__module__}.")
    METHODS[method.name] = method
    return method


def method_flags() -> set[str]:
    return {flag for method in METHODS.values() for flag in method.model_fields}


def load_plugins(files: Iterable[Path]) -> None:
    """Run Python files that register methods. A later one of the same name replaces an earlier."""
    for file in files:
        spec = importlib.util.spec_from_file_location(f"fas_monai_plugin_{file.stem}", file)
        if not (file.is_file() and spec and spec.loader):
            raise InputError(f"--plugin {file} is not a Python file.")
        if _loaded.get(spec.name) != (checksum := sha256(file)) or not any(
            m.__module__ == spec.name for m in METHODS.values()
        ):
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            _loaded[spec.name] = checksum
