"""Transfer learning from everyone to each group."""

from typing import Annotated, Any

from ignite.engine import Engine, Events

from fas_monai.core.errors import InputError
from fas_monai.core.flags import About, Count
from fas_monai.methods.base import Method, Samples, register
from fas_monai.networks import Calibrated, GroupClassifier


class _Branching:
    def __init__(self, network: GroupClassifier, epoch: int) -> None:
        self.network, self.epoch = network, epoch

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED(once=self.epoch), self.network.branch)


@register
class Transfer(Method):
    """One model is trained on everyone, and then a copy for each group. It needs each image's group in use."""

    name = "transfer"
    needs_group_in_use = True

    transfer_epochs: Annotated[
        Count | None, About("How many of the epochs train the groups' copies.", default="A third")
    ] = None

    def first_kept_epoch(self, epochs: int) -> int:
        return epochs - (self.transfer_epochs or max(epochs // 3, 1)) + 1

    def check(self, epochs: int, trains_features: bool) -> None:
        if self.first_kept_epoch(epochs) < 2:
            raise InputError("--method transfer needs 2 --epochs or more, and more than its --transfer_epochs.")

    def wrap(self, network: Calibrated, num_groups: int) -> GroupClassifier:
        return GroupClassifier(network, num_groups)

    def handlers(self, loss: Any, network: Any, samples: Samples) -> list[Any]:
        return [_Branching(network, self.first_kept_epoch(samples.epochs))]
