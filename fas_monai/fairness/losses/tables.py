"""What a weight needs of the slow state, worked out at each update for every pair of group and class."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Tables(NamedTuple):
    """Each has a row for every group, then one for the samples that do not count, and last the unknown group's.

    An entry's place is ``group * classes + class``, so the unknown group, -1, counts from the end.
    """

    fixed: Tensor  # the part of the weight that does not follow the losses
    mass: Tensor  # the base weight over the number of a sample's entries, or zero if FAS leaves the sample alone
    log_raised: Tensor  # the logarithm of that times exp(the group's part of z)
    uncounted: Tensor  # a place in the row of the samples that do not count


def tabulate(base: Tensor, beta: Tensor, given_up: Tensor, *, budget: float, scale: float, entries: int) -> Tables:
    """`base` has a row for every group and one of ones. The group's part of z is `scale` times its `beta`."""
    base = F.pad(base, (0, 0, 0, 1), value=1)
    left_alone = F.pad(F.pad(given_up, (0, 1), value=True), (0, 1))
    following = base.masked_fill(left_alone[:, None], 0)
    mass = following if entries == 1 else following / entries
    return Tables(
        fixed=torch.sub(base, following, alpha=budget),
        mass=mass,
        log_raised=torch.add(mass.log(), F.pad(beta, (0, 2))[:, None], alpha=scale),
        uncounted=base.new_full((), len(beta) * base.shape[1], dtype=torch.long),
    )
