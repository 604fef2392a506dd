"""Adversarial removal of the group from the features."""

from typing import Annotated, Any

import torch
from pydantic import Field

from fas_monai.core.errors import InputError
from fas_monai.core.flags import About
from fas_monai.fairness.losses.baselines import AdversarialLoss
from fas_monai.fairness.losses.wrapped import LossFunction
from fas_monai.methods.base import Method, Samples, register


@register
class Adversarial(Method):
    """A second head predicts the group from the last layer's input, and the features are trained against it."""

    name = "adversarial"

    adversary_weight: Annotated[float, Field(ge=0), About("The factor of the reversed gradient.")] = 1.0

    def check(self, epochs: int, trains_features: bool) -> None:
        if not trains_features:
            raise InputError("--method adversarial needs features that it can change: pass --hidden 128 with --frozen.")

    def loss(self, loss: LossFunction, network: Any, samples: Samples) -> AdversarialLoss:
        if network.head is None:
            raise InputError("--method adversarial needs a network whose logits come from a torch.nn.Linear.")
        return AdversarialLoss(loss, network.head, torch.tensor(samples.counts), self.adversary_weight)
