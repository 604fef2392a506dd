"""Notices a group that more weight does not help, as when its labels are wrong."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fas_monai.fairness.losses.record import Means

PATIENCE = 4000
SHARE = 0.7
SEPARATION = 0.75
SLOPE = 0.5
MIRROR = 0.5


def at_chance(means: Means) -> Tensor:
    """Which groups' scores are of no more use than a constant.

    Calibrated logits have a distance between the classes equal to their variance. At under half of it, their
    cross-entropy is above a constant's. Scores that still rank well, with an AUC of about 0.7, are only overconfident.
    """
    distance, variance = means.separation
    return (distance < SLOPE * variance) & (distance < SEPARATION * variance.sqrt())


def at_limit(raised: Tensor, shares: Tensor, at_bound: Tensor) -> Tensor:
    """Which of the `raised` groups can get little more: they hold most of the budget together, or are at the bound."""
    return raised & (at_bound | ((shares * raised).sum() > SHARE))


def backwards(means: Means, others: Tensor, num_samples: int | None) -> Tensor:
    """Which groups are ranked the wrong way, at least half as well as the `others` are ranked the right way.

    Swapped labels look so. They must be caught before they get more weight, under which a model learns them by heart.
    """
    distance, variance = means.separation
    separation, sizes = distance / variance.sqrt(), means.sizes * others
    weighted = (separation * sizes).nan_to_num(0, 0, 0)
    rest = (weighted.sum() - weighted) / (sizes.sum() - sizes)
    return (rest > 0) & (separation < -torch.maximum(MIRROR * rest, 2 * means.separation_error(num_samples)))


class GivingUp(nn.Module):
    """Gives up on a group, for good, once it has been failing for `patience` samples more than it has not."""

    in_vain: Tensor
    groups: Tensor

    def __init__(self, num_groups: int, patience: int) -> None:
        super().__init__()
        self.patience = patience
        self.register_buffer("in_vain", torch.zeros(num_groups))
        self.register_buffer("groups", torch.zeros(num_groups, dtype=torch.bool))
        self._on_host: Tensor | None = None
        self._announced: set[int] = set()

    def update(self, failing: Tensor, samples: Tensor) -> Tensor:
        """Count `samples` against the `failing` groups. Returns whether it has just given up on one."""
        self.in_vain.add_(torch.where(failing, samples, -samples)).clamp_(min=0)
        new = self.in_vain >= self.patience
        self.groups.logical_or_(new)
        self.in_vain.masked_fill_(new, 0)
        return new.any()

    def announce(self, names: Sequence[str]) -> None:
        """Warn of each group once. An accelerator's verdict is copied without waiting, so it may show a call later."""
        if self.groups.is_meta:
            return
        if self._on_host is None:
            pinned = self.groups.is_cuda and torch.cuda.is_initialized()
            self._on_host = torch.zeros(len(names), dtype=torch.bool, device="cpu", pin_memory=pinned)
        for code, given_up in enumerate(self._on_host.copy_(self.groups, non_blocking=True).tolist()):
            if given_up and code not in self._announced:
                self._announced.add(code)
                warnings.warn(
                    f"FAS gave up on group {names[code]}: the model ranks its samples backwards, or no better than "
                    "chance with all the weight that FAS can add. Check that group's labels. From now on its samples "
                    "count as in plain training.",
                    stacklevel=2,
                )
