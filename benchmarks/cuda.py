"""`make cuda`: the checks and benchmarks of a GPU, offline and with the core dependencies alone."""

import json
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import fire
import torch

import fas_monai
from benchmarks import epoch_speed, input_speed, library_speed
from benchmarks.cuda_checks import CHECKS
from fas_monai.core.files import write_text

_PACKAGES = ("monai", "pytorch-ignite", "timm", "numpy")


def _step(work, arguments, log):
    os.setpgrp()  # Its loader workers end with it.
    multiprocessing.set_start_method(None, force=True)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    work(*arguments)


def _attempt(context, work, arguments, seconds):
    """In a process of its own, which a CUDA error would spoil."""
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        process = context.Process(target=_step, args=(work, arguments, log.name))
        process.start()
        start = time.perf_counter()
        try:
            process.join(seconds)
            result = {None: "out of time", 0: "passed"}.get(process.exitcode, "failed")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
        lines = [line for line in log.read().splitlines() if line.strip() and "%|" not in line and " INFO " not in line]
    return {"result": result, "seconds": round(time.perf_counter() - start, 1), "output": "\n".join(lines[-40:])}


def run_steps(steps, device, out, seconds, most_each):
    """`steps` has a function and its arguments by name. `out` is written after each. Returns whether all passed."""
    deadline, context = time.perf_counter() + seconds, multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.cuda_checks", "benchmarks.epoch_speed", "monai.handlers"])
    on_gpu = torch.device(device).type == "cuda"
    versions = {"python": platform.python_version(), "fas_monai": fas_monai.__version__, "torch": torch.__version__}
    versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version() if on_gpu else None}
    report = {
        "device": f"{device}: {torch.cuda.get_device_name(device) if on_gpu else platform.machine()}",
        "versions": versions | {name: version(name) for name in _PACKAGES},
        "steps": {name: {"result": "not run"} for name in steps},
    }
    for name, (work, *arguments) in steps.items():
        if (left := deadline - time.perf_counter()) > 1:
            report["steps"][name] = _attempt(context, work, arguments, min(left, most_each))
        print(f"{name}: {report['steps'][name]['result']}", flush=True)
        write_text(Path(out), json.dumps(report, indent=2) + "\n")
    return all(step["result"] == "passed" for step in report["steps"].values())


def main(device="cuda:0", out="runs/cuda.json", seconds=540, only=None):
    """`--device cpu` tries the command without a GPU. The slower steps then run out of time.

    `--only` names some steps, with commas between.
    """
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    checks = {name: (check, device) for name, check in CHECKS.items()}
    speeds = {f"epoch_speed_{bundle}": (epoch_speed.main, device, bundle) for bundle in epoch_speed.ON_GPU}
    # The short steps come first, and then each bundle's two in turn, so that a slow machine gives some of each kind.
    steps = {name: step for name, step in checks.items() if name not in epoch_speed.ON_GPU}
    steps["library_speed"] = library_speed.main, device
    for bundle, (name, speed) in zip(epoch_speed.ON_GPU, speeds.items(), strict=True):
        steps |= {bundle: checks[bundle], name: speed}
    steps["input_speed"] = input_speed.main, 16, device
    if only:
        steps = {name: steps[name] for name in ([only] if isinstance(only, str) else only)}
    passed = run_steps(steps, device, out, seconds, most_each=seconds / min(len(steps), 5))
    print(f"The results are in {out}")
    sys.exit(not passed)


if __name__ == "__main__":
    fire.Fire(main)
