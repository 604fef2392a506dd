"""Runs bundles side by side. Each worker is a process that lives on, so that PyTorch is imported once."""

import gc
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fas_monai.core.errors import message_of, refusal_in
from fas_monai.workflows.study.grid import Run


def _start_worker(threads: int, start_method: str | None) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    torch.set_num_threads(threads)
    # A spawned process would spawn its loader workers too, and each would import PyTorch anew.
    multiprocessing.set_start_method(start_method, force=True)
    # An orphan would hold its run's lock against the command that continues the study.
    threading.Thread(target=end_with_parent, daemon=True).start()


def _train(config_file: Path, overrides: dict[str, Any], log: Path) -> str:
    """Returns why the run failed, or an empty string."""
    from monai.bundle import run

    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        if (device := torch.device(overrides.get("device", "cpu"))).index is not None:
            torch.cuda.set_device(device)
        run(config_file=str(config_file), **overrides)
    except Exception as error:
        traceback.print_exc()
        return message_of(cause) if (cause := refusal_in(error)) else f"{type(error).__name__}: {error}"
    finally:
        if multiprocessing.active_children() or torch.cuda.is_initialized():
            gc.collect()  # The run's loader workers end with it, and the next run's must not inherit its tensors.
        sys.stdout.flush()
        sys.stderr.flush()
    return ""


def devices_for(runs: Sequence[Run], workers: int | None) -> list[str]:
    """A device for each worker."""
    gpus = torch.cuda.device_count()
    on_cpu = min(torch.get_num_threads(), 8) if all(run.settings.frozen for run in runs) else 1
    count = min(workers or gpus or on_cpu, len(runs))
    return [f"cuda:{index % gpus}" if gpus else "cpu" for index in range(count)]


def launch(config_file: Path, runs: Sequence[Run], devices: Sequence[str], logs: Path) -> dict[str, str]:
    """Train each run. Returns the reason of each that failed, by its name."""
    threads = max(torch.get_num_threads() // max(len(devices), 1), 1)

    start_method = multiprocessing.get_start_method(allow_none=True)

    def worker() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker, (threads, start_method))

    logs.mkdir(parents=True, exist_ok=True)
    pools, waiting, failures = [worker() for _ in devices], list(runs), {}
    running: dict[Future, tuple[int, Run]] = {}
    try:
        with tqdm(total=len(runs), desc="Runs", smoothing=0.05) as bar:
            while waiting or running:
                idle = set(range(len(pools))) - {slot for slot, _ in running.values()}
                for slot in sorted(idle)[: len(waiting)]:
                    run = waiting.pop(0)
                    # A run that is marked as finished and has lost its predictions starts again.
                    overrides = {"device": devices[slot], **run.overrides, "overwrite": run.is_damaged}
                    running[pools[slot].submit(_train, config_file, overrides, logs / f"{run.name}.log")] = slot, run
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    slot, run = running.pop(future)
                    try:
                        reason = future.result()
                    except BrokenProcessPool:
                        reason = "Its process was killed, perhaps for want of memory."
                    if reason:
                        failures[run.name] = reason
                        bar.write(f"{run.name} failed: {reason}")
                        pools[slot].shutdown()  # A CUDA error spoils the whole process.
                        pools[slot] = worker()
                    bar.update()
    finally:
        for pool in pools:
            pool.shutdown(wait=not running, cancel_futures=True)
        if running:
            for child in multiprocessing.active_children():
                child.terminate()
    return failures
