"""One run on several processes. With one process, every function here does the obvious."""

import logging
import os
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler
from tqdm import tqdm

from fas_monai.errors import InputError
from fas_monai.losses.collectives import several_processes

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if several_processes() else 0


def count() -> int:
    return dist.get_world_size() if several_processes() else 1


def leads() -> bool:
    """Whether this is the process that writes."""
    return rank() == 0


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    place, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if place >= gpus:
        raise InputError(f"This machine has {gpus} GPUs: pass torchrun --nproc_per_node {gpus}.")
    return torch.device("cuda", place)


def join(device: torch.device | str) -> None:
    if "RANK" not in os.environ:
        raise InputError(
            "Start multi_gpu_train.json with: torchrun --standalone --nproc_per_node N -m monai.bundle run"
        )
    if on_gpu := torch.device(device).type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        # The others wait while one process finishes its share of a large cache.
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(hours=2))
    if not leads():
        logging.disable(logging.WARNING)


def leave() -> None:
    wait_for_all()
    dist.destroy_process_group()


def wait_for_all() -> None:
    if several_processes():
        dist.barrier()


def share(items: Sequence[Any]) -> range:
    """This process's positions. Unlike a `DistributedSampler` it repeats none, so each is counted once."""
    return range(rank(), len(items), count())


def shuffled(dataset: Any, seed: int) -> DistributedSampler | None:
    """Equal shares in a new order each epoch. One process needs no sampler."""
    return DistributedSampler(dataset, seed=seed, drop_last=True) if several_processes() else None


def gathered(own: Iterable[T]) -> list[T]:
    """Every process's results for its `share`, back in the items' order."""
    if not several_processes():
        return list(own)
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, list(own))
    return [parts[place % len(parts)][place // len(parts)] for place in range(sum(map(len, parts)))]


def copy_from_leader(tensors: Iterable[torch.Tensor]) -> None:
    if several_processes():
        for tensor in tensors:
            dist.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)


def progress_bar(title: str, total: int) -> tqdm:
    return tqdm(total=total, desc=title, mininterval=1, disable=not leads())
