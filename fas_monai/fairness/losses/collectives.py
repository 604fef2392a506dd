"""What a loss needs from the other processes. With one process, nothing is sent."""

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


def from_all(value: Tensor) -> Tensor:
    """Each process's number. The gradient that any process gives it flows back to the one that made it."""
    if not several_processes():
        return value[None]
    own = torch.arange(dist.get_world_size(), device=value.device) == dist.get_rank()
    placed = value.where(own, 0)
    values = _summed(placed.detach()).where(~own, placed)
    if values.requires_grad:
        values.register_hook(_summed)
    return values


def logsumexp_over_processes(values: Tensor) -> Tensor:
    own = values.logsumexp(dim=tuple(range(values.ndim)))
    return from_all(own).logsumexp(dim=0) if several_processes() else own


def averaging_gradient(tensor: Any) -> Any:
    """DistributedDataParallel averages the network's gradients alone. This does the same for a tensor of a loss."""
    if tensor.requires_grad and several_processes():
        tensor.register_hook(lambda gradient: _summed(gradient) / dist.get_world_size())
    return tensor
