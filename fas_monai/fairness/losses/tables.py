"""Lookup tables of the weights, by group and class. They are rebuilt at each update."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Tables(NamedTuple):
    """Each has a row for every group, then one for the samples that do not count, and last the unknown group's.

    An entry's flat index is ``group * classes + class``, so the unknown group, -1, counts from the end.
    """

    fixed: Tensor  # the part of the weight that does not follow the losses
    mass: Tensor  # the base weight over the number of a sample's entries, or zero if it gets no adaptive weight
    log_adaptive: Tensor  # log(mass) + c * beta / tau
    uncounted: Tensor  # an index in the row of the samples that do not count


def tabulate(base: Tensor, beta: Tensor, given_up: Tensor, *, budget: float, scale: float, entries: int) -> Tables:
    """`base` has the base weights of each group, and last the unknown group's. `scale` is c / tau."""
    base = F.pad(base, (0, 0, 0, 1), value=1)
    excluded = F.pad(F.pad(given_up, (0, 1), value=True), (0, 1))
    adaptive = base.masked_fill(excluded[:, None], 0)
    mass = adaptive if entries == 1 else adaptive / entries
    return Tables(
        fixed=torch.sub(base, adaptive, alpha=budget),
        mass=mass,
        log_adaptive=torch.add(mass.log(), F.pad(beta, (0, 2))[:, None], alpha=scale),
        uncounted=base.new_full((), len(beta) * base.shape[1], dtype=torch.long),
    )
