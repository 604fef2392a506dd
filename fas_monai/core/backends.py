"""Settings of the whole process that a job needs. Each is put back, so that a caller's own code runs as before."""

import ctypes
import platform
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from fas_monai.core.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_GLIBC_DEFAULTS = {_M_MMAP_MAX: 65536, _M_TRIM_THRESHOLD: 128 * 1024}


def chosen_device(name: str | None) -> torch.device:
    """The device of `--device`, which by default is CUDA where there is one."""
    present = ["cpu", *["cuda"] * torch.cuda.is_available(), *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if name not in (None, *present):
        raise InputError(f"--device is {name!r}, and this machine has {', '.join(present)}.")
    return torch.device(name or present[:2][-1])


def seed_all(seed: int) -> None:
    """MONAI's `set_determinism` would also keep cuDNN from choosing its kernels, for the rest of the process."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextmanager
def _setting(owner: Any, **values: bool | str) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in values.items():
            if (before := getattr(owner, name)) != value:
                undo.callback(setattr, owner, name, before)
                setattr(owner, name, value)
        yield


@contextmanager
def full_precision() -> Iterator[None]:
    """For scoring. CUDA would otherwise round float32 to 10 bits, and a score would depend on its batch."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        for older, newer in ((cudnn, getattr(cudnn, "conv", None)), (matmul, matmul)):
            try:
                undo.enter_context(_setting(older, allow_tf32=False))
            except RuntimeError:  # PyTorch bars the older switch once a program has used the newer.
                undo.enter_context(_setting(newer, fp32_precision="ieee"))
        yield


@contextmanager
def single_thread() -> Iterator[None]:
    """For preparing images. The rounding of a sum depends on the number of threads, and an image's digest must not."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def fixed_kernels() -> AbstractContextManager[None]:
    """For a pass that is timed once, which cuDNN's search for kernels would outlast."""
    return _setting(torch.backends.cudnn, benchmark=False)


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc gives every large tensor back to the system, and each step then pays for its pages again."""
    with ExitStack() as undo:
        if platform.libc_ver()[0] == "glibc":
            mallopt = ctypes.CDLL(None).mallopt
            for option, value in {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}.items():
                undo.callback(mallopt, option, _GLIBC_DEFAULTS[option])
                mallopt(option, value)
        yield


@contextmanager
def for_training(repeatable: bool) -> Iterator[None]:
    """cuDNN times its kernels and takes the fastest, unless the run is to be `repeatable`."""
    with ExitStack() as undo:
        undo.enter_context(_keeping_freed_memory())
        undo.enter_context(_setting(torch.backends.cudnn, benchmark=not repeatable, deterministic=repeatable))
        if repeatable and not torch.are_deterministic_algorithms_enabled():
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)  # Some 3D pooling has no such kernel.
        yield
