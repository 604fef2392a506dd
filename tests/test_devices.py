"""The CUDA path, on a stand-in device in every run of the tests, and on a GPU where there is one."""

import json
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, config, run_config, slow
from ignite.engine import Events
from monai.bundle import ConfigParser
from stand_in import DeviceFault, stand_in
from test_training import interrupt

from benchmarks import cuda, cuda_checks
from fas_monai.networks import Classifier
from fas_monai.training import epochs
from fas_monai.workflows.study.launch import _start_worker

ON_DEVICE = {"device": "cuda:0", "num_workers": 0}
pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|GradScaler)")


def scores(path):
    return pd.read_csv(path).set_index("image")["probability"]


@pytest.mark.parametrize(
    "flags",
    [
        *({"method": name} for name in ("fas", "adversarial", "group_dro")),
        *(slow({"method": name}) for name in ("plain", "balance", "oversample", "transfer")),
        slow({"fas_mode": "released"}),
        slow({"fas_mode": "divergence"}),
        {"frozen": True, "save_features": True, "cache_dir": None},
    ],
    ids=str,
)
def test_each_method_trains_on_the_stand_in_without_a_wait_and_as_on_a_cpu(flags, tiny, tmp_path):
    with stand_in() as device:
        run_config("train", output_dir=tmp_path / "device", **tiny | ON_DEVICE | flags)
    run_config("train", output_dir=tmp_path / "cpu", **tiny | flags)
    found, expected = (scores(tmp_path / name / "predictions.csv") for name in ("device", "cpu"))
    assert device.steps >= 8 and np.ptp(expected) > 1e-3 and found.to_numpy() == pytest.approx(expected, abs=1e-4)


def test_a_run_resumes_and_is_scored_on_the_stand_in_as_on_a_cpu(tiny, pictures, tmp_path, monkeypatch):
    run_config("train", output_dir=tmp_path / "cpu", **tiny)
    run = tmp_path / "run"
    with stand_in():
        interrupt(monkeypatch, output_dir=run, **tiny | ON_DEVICE)
    with stand_in():
        run_config("train", output_dir=run, **tiny | ON_DEVICE)
        run_config("evaluate", output_dir=run, eval_dir=tmp_path / "site", replicates=50, **ON_DEVICE)
        run_config("inference", output_dir=run, manifest=pictures, predictions=tmp_path / "p.csv", **ON_DEVICE)
    expected = scores(tmp_path / "cpu" / "predictions.csv")
    for path in (run / "predictions.csv", tmp_path / "site" / "predictions.csv", tmp_path / "p.csv"):
        assert scores(path)[expected.index].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_volumes_train_on_the_stand_in(tiny, volumes, tmp_path):
    with stand_in() as device:
        run_config(
            "train", "oct_resnet_fas", output_dir=tmp_path, **tiny | ON_DEVICE | {"manifest": volumes, "batch_size": 4}
        )
    assert device.steps == 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda image: image + torch.zeros(1), "Mixed devices"),
        (lambda image: (image.detach().numpy(), image)[1], "NumPy"),
        (lambda image: image / image.max().item(), "waits for the host in item"),
        (lambda image: image[image.sum(dim=(1, 2, 3)) < torch.inf], "waits for the host in __getitem__"),
    ],
    ids=["mixed", "numpy", "item", "mask"],
)
def test_the_stand_in_finds_a_planted_fault(fault, message, tiny, tmp_path, monkeypatch):
    encode = Classifier.encode
    monkeypatch.setattr(Classifier, "encode", lambda network, image: encode(network, fault(image)))
    with stand_in(), pytest.raises(RuntimeError) as caught:
        run_config("train", output_dir=tmp_path, **tiny | ON_DEVICE)
    cause = caught.value.__cause__.__cause__  # MONAI wraps it for the step that runs, and for the work within it.
    assert isinstance(cause, DeviceFault) and message in str(cause)


@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), torch.bfloat16), ((7, 5), torch.float16)])
def test_steps_take_the_gpus_best_half_precision_and_scoring_takes_full(capability, dtype, tiny, tmp_path):
    with stand_in(capability) as device:
        run_config("train", output_dir=tmp_path, **tiny | ON_DEVICE | {"amp": None, "epochs": 1, "batch_size": 36})
    assert device.dtypes == {(True, dtype), (False, torch.float32)}
    assert device.tf32 == {(True, True), (False, False)}


def process_settings():
    cudnn = torch.backends.cudnn
    return cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled(), cudnn.allow_tf32


@pytest.mark.parametrize("repeatable", [False, True])
def test_cudnn_chooses_its_kernels_unless_asked_and_every_setting_is_put_back(repeatable, tiny, tmp_path, monkeypatch):
    before, seen, start = process_settings(), [], epochs.EpochKeeper._start_epoch
    monkeypatch.setattr(epochs.EpochKeeper, "_start_epoch", lambda k, t: (seen.append(process_settings()), start(k, t)))
    interrupt(monkeypatch, output_dir=tmp_path, repeatable=repeatable, **tiny)
    assert process_settings() == before
    run_config("train", output_dir=tmp_path, repeatable=repeatable, **tiny)
    assert set(seen) == {(not repeatable, repeatable, repeatable, True)} and process_settings() == before


@pytest.mark.slow
def test_loader_workers_start_once_and_a_resumed_run_ends_the_same(tiny, tmp_path, monkeypatch):
    # This transform has no batched form, so the workers draw for it.
    flags = tiny | {
        "epochs": 3,
        "num_workers": 2,
        "augment": [{"_target_": "RandGaussianNoised", "keys": "image", "prob": 1}],
    }
    flags["cache_dir"], forks, fork = tmp_path / "cache", [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    run_config("train", output_dir=tmp_path / "whole", **flags)
    assert len(forks) == 2 * 6  # To prepare, train, validate, calibrate, sample for the detector, and test.
    interrupt(monkeypatch, output_dir=tmp_path / "cut", **flags)
    run_config("train", output_dir=tmp_path / "cut", **flags)
    assert (tmp_path / "cut" / "predictions.csv").read_text() == (tmp_path / "whole" / "predictions.csv").read_text()
    forks.clear()
    monkeypatch.setattr("fas_monai.training.datasets.features._SHARD", 20)
    run_config("train", output_dir=tmp_path / "frozen", **flags | {"frozen": True})
    assert len(forks) == 2  # For all six shards of features.


def test_a_studys_worker_starts_its_loader_workers_as_a_run_alone_does(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda _: None)
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        _start_worker(torch.get_num_threads(), None)
        assert multiprocessing.get_start_method() == multiprocessing.get_all_start_methods()[0]
    finally:
        multiprocessing.set_start_method(before, force=True)


def test_the_next_epoch_trains_while_the_last_is_saved(tiny, tmp_path, monkeypatch):
    stepped, saved, save, attach = threading.Event(), [], epochs.save_tensors, epochs.EpochKeeper.attach

    def held_up(stored, path):
        saved.append(
            (stepped.wait(60), all(torch.equal(stored["network"][k], own) for k, own in stored["best"].items()))
        )
        save(stored, path)

    def attach_watching(keeper, trainer):
        attach(keeper, trainer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: trainer.state.epoch == 2 and stepped.set())

    monkeypatch.setattr(epochs, "save_tensors", held_up)
    monkeypatch.setattr(epochs.EpochKeeper, "attach", attach_watching)
    run_config("train", output_dir=tmp_path, **tiny)
    assert saved[0] == (True, True)  # It was saved after a step of epoch 2, with the weights of epoch 1.
    assert len(pd.read_csv(tmp_path / "history.csv")) == 2 and not (tmp_path / "checkpoint.pt").exists()


@pytest.mark.parametrize("bundle", sorted(path.name for path in (ROOT / "bundles").glob("*_fas")))
def test_the_overlay_for_a_gpu_keeps_the_images_size(bundle, pictures, volumes):
    parser = ConfigParser()
    parser.read_config([config(bundle, "train"), config(bundle, "gpu")])
    parser.update({"manifest": str(volumes if "oct" in bundle else pictures), "attribute": "group"})
    sizes = {"fundus": [512, 512], "general": [448, 448], "oct": [128, 200, 200]}
    assert parser.get_parsed_content("settings").image_size == sizes[bundle.partition("_")[0]]


def test_the_cuda_command_goes_on_after_a_failure_and_a_hang(tmp_path):
    steps = {"fails": (int, "x"), "hangs": (time.sleep, 600), "passes": (print, "fine")}
    results = cuda.run_steps(steps, "cpu", tmp_path / "cuda.json", seconds=300, most_each=8)
    stored = json.loads(Path(tmp_path / "cuda.json").read_text())
    assert [step["result"] for step in stored["steps"].values()] == ["failed", "out of time", "passed"] and not results
    assert "ValueError" in stored["steps"]["fails"]["output"] and stored["steps"]["passes"]["output"] == "fine"
    assert stored["device"].startswith("cpu") and stored["versions"]["torch"] == torch.__version__


@pytest.mark.cuda
@pytest.mark.parametrize("name", cuda_checks.CHECKS)
def test_on_a_gpu(name):
    cuda_checks.CHECKS[name]("cuda:0")


def test_scoring_works_after_a_program_has_used_the_newer_tf32_switch():
    script = "import torch\nfrom fas_monai.core.backends import full_precision\nmatmul = torch.backends.cuda.matmul\n"
    script += "matmul.fp32_precision = 'tf32'\nwith full_precision():\n    print(matmul.fp32_precision)\n"
    script += "print(matmul.fp32_precision)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.split() == ["ieee", "tf32"], done.stderr
