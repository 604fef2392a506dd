"""Collective operations for the losses. With one process they do nothing."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def several_processes() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def over_processes(tensor: Tensor) -> Tensor:
    """The sum over all processes, in place."""
    if several_processes():
        dist.all_reduce(tensor)
    return tensor


def _summed(tensor: Tensor) -> Tensor:
    return over_processes(tensor.clone(memory_format=torch.contiguous_format))


def gather_scalars(value: Tensor) -> Tensor:
    """A differentiable all-gather of one scalar from each process."""
    if not several_processes():
        return value[None]
    is_this_rank = torch.arange(dist.get_world_size(), device=value.device) == dist.get_rank()
    one_hot = value.where(is_this_rank, 0)
    values = _summed(one_hot.detach()).where(~is_this_rank, one_hot)
    if values.requires_grad:
        values.register_hook(_summed)
    return values


def logsumexp_over_processes(values: Tensor) -> Tensor:
    local = values.logsumexp(dim=tuple(range(values.ndim)))
    return gather_scalars(local).logsumexp(dim=0) if several_processes() else local


def averaging_gradient(tensor: Any) -> Any:
    """DistributedDataParallel averages the network's gradients alone. This does the same for a tensor of a loss."""
    if tensor.requires_grad and several_processes():
        tensor.register_hook(lambda gradient: _summed(gradient) / dist.get_world_size())
    return tensor
