import gc
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings
from scipy.special import expit

from fas_monai.cli import main
from fas_monai.core.errors import refusal_in
from fas_monai.images.kinds import kind_named
from fas_monai.images.phantoms import write_phantoms

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

# Processes that start at once, from one that has imported everything and trained nothing.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("fas_monai.training", "fas_monai.workflows.scoring", "fas_monai.workflows.study.command", "monai.handlers"),
        *("timm", "hypothesis", "pytest", "sklearn.metrics", "highdicom", "pynetdicom", "torch.utils.tensorboard"),
    ]
)
os.environ["HF_HUB_OFFLINE"] = "1"  # No test downloads weights, and neither does a process that it starts.


def slow(*values):
    """A case of a parametrised test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


@cache
def _source():
    paths = (path for suffix in ("py", "html", "md") for path in (ROOT / "fas_monai").rglob(f"*.{suffix}"))
    return " ".join(" ".join(path.read_text(encoding="utf-8").split()) for path in paths)


def omits(text, phrase):
    """Whether the text lacks a phrase that the package can write. Any other phrase would be lacking for ever."""
    assert phrase in _source(), f"The package no longer has the phrase {phrase!r}."
    return phrase not in text


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks through all that torch and MONAI have imported.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("There is no CUDA device.")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FAS_MONAI_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("The real data are absent: set FAS_MONAI_DATA to their folder.")
    return folder


@pytest.fixture
def predictions():
    """Synthetic predictions for both eyes of 600 patients. The model is poor in group b."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(600), 2)
    race, sex = rng.choice(["a", "b", "c"], 600, p=[0.5, 0.3, 0.2])[patient], rng.choice(["F", "M"], 600)[patient]
    label = (rng.random(600) < 0.35)[patient] * 1
    logit = np.where(race == "b", 0.5, 2.0) * label + rng.normal(size=600)[patient] * 0.7 + rng.normal(size=1200) * 0.7
    return pd.DataFrame(
        {
            "id": [f"image{i}" for i in range(1200)],
            "patient": [f"p{i}" for i in patient],
            "eye": ["left", "right"] * 600,
            "race": race,
            "sex": sex,
            "age": rng.integers(20, 90, 600)[patient],
            "label": label,
            "score": expit(logit - 1).round(2),
        }
    )


@pytest.fixture
def command():
    """Runs `fas-monai` in this process."""
    return lambda *arguments: main([str(argument) for argument in arguments])


@pytest.fixture
def browser(tmp_path):
    """Opens a page in headless Chromium and returns what it printed."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH.")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []

    def visit(page, *more):
        arguments = [chromium, *flags, "--enable-logging=stderr", *more, page.as_uri()]
        return subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=120)

    return visit


def config(bundle, name):
    return str(ROOT / "bundles" / bundle / "configs" / f"{name}.json")


def run_config(name, bundle="fundus_resnet_fas", **flags):
    """`monai.bundle run` in this process. It raises the refusal that MONAI wraps."""
    from monai.bundle import run

    flags = {key: str(value) if isinstance(value, Path) else value for key, value in flags.items()}
    files = [config(bundle, part) for part in name.split("+")]
    try:
        run(config_file=files if len(files) > 1 else files[0], **{"device": "cpu"} | flags)
    except RuntimeError as error:
        if cause := refusal_in(error):
            raise cause from None
        raise


def _run_module(words, cwd, streams):
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    sys.argv = words
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def bundle_command(verb, *arguments, cwd=None, fresh=False):
    """`python -m monai.bundle` as a user types it. Only a `fresh` interpreter takes the time to import everything."""
    words = ["monai.bundle", verb, *map(str, arguments)]
    if fresh:
        return subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, cwd=cwd)
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "stdout"), Path(folder, "stderr")
        process = FORKS.Process(target=_run_module, args=(words, cwd or Path.cwd(), streams))
        process.start()
        process.join()
        return subprocess.CompletedProcess(words, process.exitcode, *(path.read_text() for path in streams))


@pytest.fixture
def forked_workers(monkeypatch):
    """A study's workers come from the fork server, and not from new interpreters."""
    monkeypatch.setattr(
        "fas_monai.workflows.study.launch.ProcessPoolExecutor",
        lambda count, _, *start: ProcessPoolExecutor(count, FORKS, *start),
    )


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """The manifest of 120 synthetic fundus pictures of 60 patients, in a folder with spaces and accents."""
    folder = tmp_path_factory.mktemp("données de l'œil")
    rows = pd.read_csv(write_phantoms(folder, kind_named("fundus"))).sample(frac=1, random_state=0)
    rows = rows.groupby(["group", "label"]).head(30).sort_values(["group", "label"]).reset_index(drop=True)
    rows["patient"] = [f"{i // 2:03d}" for i in rows.index]
    rows["split"] = [("train", "train", "train", "val", "test")[i // 2 % 5] for i in rows.index]
    rows["sex"] = [("F", "M")[i // 2 % 2] for i in rows.index]
    rows.to_csv(folder / "few.csv", index=False)
    return folder / "few.csv"


@pytest.fixture(scope="session")
def quick(pictures, tmp_path_factory):
    """The flags of a run that takes seconds. Such runs share a cache, since preparing the images takes longest."""
    flags = {"manifest": pictures, "attribute": "group", "pretrained": False, "backbone": "resnet10t"}
    return flags | {
        "cache_dir": str(tmp_path_factory.mktemp("cache")),
        "image_size": 32,
        "epochs": 2,
        "replicates": 50,
        "amp": False,
        "finding": "diabetic retinopathy,4855003",
    }


@pytest.fixture(scope="session")
def tiny(quick):
    """The flags of a run that takes about a second."""
    return quick | {"backbone": "test_resnet", "report": False, "views": 1}


@pytest.fixture(scope="session")
def trained(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "première run"
    run_config("train", output_dir=folder, **quick | {"cache_dir": None})
    return folder


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "modèle 1"
    main(["export", str(trained), "--out", str(folder), "--name", "Rétine", "--version", "1.2.3"])
    return folder


@pytest.fixture(scope="session")
def volumes(tmp_path_factory):
    """The manifest of 24 synthetic OCT volumes."""
    folder = tmp_path_factory.mktemp("volumes")
    rows = pd.read_csv(write_phantoms(folder, kind_named("oct_volume"))).groupby(["split", "group", "label"]).head(2)
    rows.to_csv(folder / "few.csv", index=False)
    return folder / "few.csv"


@pytest.fixture(scope="session")
def exported_oct(tmp_path_factory):
    """A model of the bundle's own phantoms. Its run is beside it, in `run`."""
    root = tmp_path_factory.mktemp("oct")
    flags = {"backbone": "resnet10t", "epochs": 1, "batch_size": 60, "report": False, "replicates": 50, "amp": False}
    run_config("train", "oct_resnet_fas", output_dir=root / "run", **flags)
    main(["export", str(root / "run"), "--out", str(root / "model")])
    return root / "model"


@pytest.fixture(scope="session")
def reader(tiny, tmp_path_factory):
    """Someone who follows the manual's pages."""
    from manual_terminal import Reader

    return Reader(tmp_path_factory.mktemp, tiny["manifest"], tiny["cache_dir"])
