"""Fair Adaptive Scaling in a bundle."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from fas_monai.core.errors import listing
from fas_monai.core.flags import About
from fas_monai.fairness.handlers import FASHandler
from fas_monai.fairness.losses import FASLossWrapper
from fas_monai.fairness.losses.wrapped import LossFunction
from fas_monai.methods.base import Method, Samples, register


class Weighting(Method):
    """A method that trains with `FASLossWrapper`. Each of its flags is an argument of that, after `fas_`."""

    title: ClassVar[str]

    fas_offsets: Annotated[
        bool, About("Balances by offsets to the logits where the loss allows it. With `false`, always by weights.")
    ] = True

    def loss(self, loss: LossFunction, network: Any, samples: Samples) -> FASLossWrapper:
        return FASLossWrapper(loss, len(samples.names), len(samples.groups), **self.arguments())

    def arguments(self) -> dict[str, Any]:
        return {name.removeprefix("fas_"): value for name, value in self}

    def handlers(self, loss: Any, network: Any, samples: Samples) -> list[Any]:
        return [FASHandler(loss, group_names=samples.names)]

    def remarks(self, last_epoch: Mapping[str, float], samples: Samples) -> tuple[list[str], list[str]]:
        if f"fas_share_{samples.names[0]}" not in last_epoch:  # An earlier release trained that epoch.
            return [], []
        shares = [
            f"{name} {last_epoch[f'fas_share_{name}']:.1%} (with {share:.1%} of the training images)"
            for name, share in zip(samples.names, np.divide(samples.counts, len(samples.groups)), strict=True)
        ]
        note = f"In the last epoch, {self.title} gave each group this share of the weight: {'; '.join(shares)}."
        given_up = [name for name in samples.names if last_epoch[f"fas_given_up_{name}"]]
        caution = (
            f"FAS gave up on {listing(given_up, most=len(shares))}: the model ranked those training images "
            "backwards, or no better than chance with all the weight that FAS could add. Check their labels."
        )
        return [note], [caution] * bool(given_up)


@register
class FAS(Weighting):
    """Fair Adaptive Scaling: the balance, and more weight for groups and samples that are fitted badly."""

    name, title = "fas", "FAS"

    fas_budget: Annotated[float, Field(ge=0, le=1), About("The share of the weight that follows the losses.")] = 1 / 3
    fas_balance: Annotated[bool, About("Keeps each group's mix of classes out of the scores.")] = True
    fas_mode: Annotated[
        Literal["error", "divergence", "released"],
        About("How a group's weight is learned: `error`, `divergence`, or `released` as in the authors' code."),
    ] = "error"
    fas_excess: Annotated[bool, About("A group's error is its excess loss. With `false`, its whole loss.")] = True
    fas_c: Annotated[float, Field(ge=0, le=1), About("The part of the group's term, against the sample's.")] = 0.9
    fas_tau: Annotated[float, Field(gt=0), About("The temperature. A lower one gives more uneven weights.")] = 1.0
    fas_beta_step: Annotated[float, Field(ge=0), About("How fast a group's term moves.")] = 0.05
    fas_beta_bound: Annotated[float, Field(ge=0), About("How far a group's term may move from zero.")] = 6.0

    @property
    def balances_classes(self) -> bool:
        return self.fas_balance and self.fas_mode != "released"
