"""One run on several processes. With one process, that process leads and its share is all the work."""

import logging
import os
import time
from collections.abc import Iterable, Sized
from datetime import timedelta
from typing import Any, TypeVar

import ignite.distributed as idist
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.handlers import ProgressBar
from monai.utils import RankFilter
from tqdm import tqdm

from fas_monai.core.errors import InputError

T = TypeVar("T")


def leads() -> bool:
    """Whether this is the process that writes."""
    return idist.get_rank() == 0


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if rank >= gpus:
        raise InputError(f"This machine has {gpus} GPUs: pass torchrun --nproc_per_node {gpus}.")
    return torch.device("cuda", rank)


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
    idist.sync()
    for handler in logging.getLogger().handlers:
        handler.addFilter(RankFilter())


def leave() -> None:
    idist.barrier()
    idist.finalize()


def share(items: Sized) -> range:
    """This process's positions. Unlike a `DistributedSampler` it repeats none, so each is counted once."""
    return range(idist.get_rank(), len(items), idist.get_world_size())


def gathered(results: Iterable[T]) -> list[T]:
    """Every process's results for its `share`, back in the items' order."""
    if idist.get_world_size() == 1:
        return list(results)
    parts: Any = idist.all_gather(list(results))
    return [parts[index % len(parts)][index // len(parts)] for index in range(sum(map(len, parts)))]


def copy_from_leader(tensors: Iterable[torch.Tensor]) -> None:
    if idist.get_world_size() > 1:
        for tensor in tensors:
            dist.broadcast(dense := tensor.contiguous(), 0)
            tensor.copy_(dense)


def progress_bar(title: str, total: int) -> tqdm:
    return tqdm(total=total, desc=title, mininterval=1, disable=not leads())


def show_progress(engine: Engine, title: str) -> None:
    """ignite's bar is drawn at every event that it gets, which would slow short steps, so it gets one a second."""
    drawn = [0.0]

    def is_due(engine: Engine, iteration: int) -> bool:
        if time.monotonic() < drawn[0] + 1 and iteration % (engine.state.epoch_length or 1):
            return False
        drawn[0] = time.monotonic()
        return True

    def close(engine: Engine, error: BaseException) -> None:
        if bar.pbar is not None:
            bar.pbar.close()
        raise error

    bar = ProgressBar(persist=True, desc=title, disable=not leads())
    bar.attach(engine, event_name=Events.ITERATION_COMPLETED(event_filter=is_due))
    engine.add_event_handler(Events.EXCEPTION_RAISED, close)
