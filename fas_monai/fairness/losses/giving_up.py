"""Notices a group that more weight does not help, as when its labels are wrong."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fas_monai.fairness.losses.record import Means

PATIENCE = 4000  # In samples.
_MOST_OF_BUDGET = 0.7
_USEFUL_SEPARATION = 0.75  # Between the classes, in standard deviations. That is an AUC of about 0.7.
_USEFUL_SLOPE = 0.5  # The calibration slope below which logits have a higher loss than a constant.
_REVERSED_SHARE = 0.5  # Of the other groups' separation.


def at_chance(means: Means) -> Tensor:
    """Which groups' scores are of no more use than a constant.

    Calibrated logits have a distance between the classes equal to their variance. At under half of it, their
    cross-entropy is above a constant's. Scores that still rank well, with an AUC of about 0.7, are only overconfident.
    """
    distance, variance = means.separation
    return (distance < _USEFUL_SLOPE * variance) & (distance < _USEFUL_SEPARATION * variance.sqrt())


def at_limit(upweighted: Tensor, shares: Tensor, at_bound: Tensor) -> Tensor:
    """Which `upweighted` groups can get little more weight: they hold most of the budget, or are at the bound."""
    return upweighted & (at_bound | ((shares * upweighted).sum() > _MOST_OF_BUDGET))


def ranked_backwards(means: Means, others: Tensor, num_samples: int | None) -> Tensor:
    """Which groups are ranked the wrong way, at least half as well as the `others` are ranked the right way.

    Swapped labels look so. They must be caught before they get more weight, under which a model learns them by heart.
    """
    distance, variance = means.separation
    separation, sizes = distance / variance.sqrt(), means.sizes * others
    weighted = (separation * sizes).nan_to_num(0, 0, 0)
    rest = (weighted.sum() - weighted) / (sizes.sum() - sizes)
    return (rest > 0) & (separation < -torch.maximum(_REVERSED_SHARE * rest, 2 * means.separation_error(num_samples)))


class GivingUp(nn.Module):
    """Gives up on a group, for good, when its count of `failing_samples` reaches `patience`.

    The count rises with every training sample while the group is failing, and falls toward zero while it is not.
    """

    failing_samples: Tensor
    groups: Tensor

    def __init__(self, num_groups: int, patience: int) -> None:
        super().__init__()
        self.patience = patience
        self.register_buffer("failing_samples", torch.zeros(num_groups))
        self.register_buffer("groups", torch.zeros(num_groups, dtype=torch.bool))
        self._on_host: Tensor | None = None
        self._announced: set[int] = set()

    def update(self, failing: Tensor, samples: Tensor) -> Tensor:
        """Count `samples` against the `failing` groups. Returns whether it has just given up on one."""
        self.failing_samples.add_(torch.where(failing, samples, -samples)).clamp_(min=0)
        new = self.failing_samples >= self.patience
        self.groups.logical_or_(new)
        self.failing_samples.masked_fill_(new, 0)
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
