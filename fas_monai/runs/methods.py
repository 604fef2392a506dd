"""What the baseline methods add to the bundle's trainer."""

from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import PrepareBatchDefault, SupervisedTrainer

from fas_monai.losses.baselines import AdversarialLoss, GroupDROLoss, GroupLoss
from fas_monai.losses.wrapped import LossFunction
from fas_monai.networks import GroupClassifier
from fas_monai.runs.settings import TrainSettings


def baseline_loss(settings: TrainSettings, loss: LossFunction, network: Any, counts: list[int]) -> LossFunction:
    """`counts` has each group's number of training images."""
    if settings.method == "adversarial":
        return AdversarialLoss(loss, network.head, torch.tensor(counts), settings.adversary_weight)
    if settings.method == "group_dro":
        return GroupDROLoss(loss, torch.tensor(counts) > 0, settings.dro_step)
    return loss


class BaselineHandler:
    """Hands a batch's groups to a loss that needs them, and starts the last stage of `transfer`."""

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._branch)
        engine.add_event_handler(Events.ITERATION_STARTED, self._hand_over)

    def _branch(self, trainer: SupervisedTrainer) -> None:
        if isinstance(trainer.network, GroupClassifier) and trainer.state.epoch == self.settings.first_kept_epoch:
            trainer.network.branch()

    def _hand_over(self, trainer: Any) -> None:
        if isinstance(trainer.loss_function, GroupLoss):
            trainer.loss_function.set_batch(trainer.state.batch["group"])


class _WithHostGroups(PrepareBatchDefault):
    """MONAI's `PrepareBatchExtraInput` would move the groups to the device, and reading them would wait for it."""

    def __call__(self, batchdata: Any, *args: Any, **kwargs: Any) -> tuple:
        return *super().__call__(batchdata, *args, **kwargs), (batchdata["group"],), {}


def prepare_batch(network: torch.nn.Module) -> Any:
    """The engines' `prepare_batch`. Only a network with a copy for each group is shown the group."""
    return _WithHostGroups() if isinstance(network, GroupClassifier) else PrepareBatchDefault()
