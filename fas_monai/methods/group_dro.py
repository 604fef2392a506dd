"""Group distributionally robust optimisation (Sagawa et al., arXiv 1911.08731)."""

from typing import Annotated, Any

import torch
from pydantic import Field

from fas_monai.core.flags import About
from fas_monai.fairness.losses.baselines import GroupDROLoss
from fas_monai.fairness.losses.wrapped import LossFunction
from fas_monai.methods.base import Samples, register
from fas_monai.methods.oversample import Oversample


@register
class GroupDRO(Oversample):
    """Groups are drawn equally often, and weight moves to those with the highest loss."""

    name = "group_dro"

    dro_step: Annotated[float, Field(ge=0), About("How fast the weight moves.")] = 0.01

    def loss(self, loss: LossFunction, network: Any, samples: Samples) -> GroupDROLoss:
        return GroupDROLoss(loss, torch.tensor(samples.counts) > 0, self.dro_step)
