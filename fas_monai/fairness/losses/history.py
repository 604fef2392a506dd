"""Each sample's loss at its last visit."""

import torch
from torch import Tensor

from fas_monai.fairness.losses.collectives import over_processes, several_processes


def without_repeats(index: Tensor) -> bool:
    """Whether the batch is known to hold no sample twice. It is false if finding out needs a device sync."""
    return index.device.type == "cpu" and not several_processes() and len(set(index.tolist())) == len(index)


def swap_past_losses(
    past_loss: Tensor, visited: Tensor, index: Tensor, losses: Tensor, counted: Tensor, *, distinct: bool
) -> Tensor:
    """Store the `counted` losses, and return each sample's previous loss, or its current one at a first visit.

    A sample that the batch holds more than once stores its mean.
    """
    past, known = past_loss[index], visited[index]
    if several_processes():
        rows = torch.stack([counted.float(), losses]).flatten(1)
        count, total = over_processes(losses.new_zeros(2, len(past_loss)).index_add_(1, index.flatten(), rows))
        past_loss.copy_(torch.where(count > 0, total / count, past_loss))
        visited.logical_or_(count > 0)
    else:
        latest = losses.where(counted, past)
        visited[index] = known | counted
        if distinct:
            past_loss[index] = latest
        else:
            _store_means(past_loss, index.flatten(), latest.flatten())
    return past.where(known, losses)


def _store_means(past_loss: Tensor, index: Tensor, losses: Tensor) -> None:
    # The history's slots serve as counters of the repeats. scatter_reduce would fill a tensor as long as the history.
    repeats = past_loss.index_fill_(0, index, 0).index_add_(0, index, torch.ones_like(losses))[index]
    past_loss.index_fill_(0, index, 0).index_add_(0, index, losses / repeats)
