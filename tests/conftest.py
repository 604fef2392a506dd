import multiprocessing
import os
import shutil
import subprocess
import sys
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
FORKS.set_forkserver_preload(["fas_monai.workflows.study.command", "monai.handlers", "timm", "hypothesis", "pytest"])


def slow(*values):
    """A case of a parametrised test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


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


def bundle_command(verb, *arguments, cwd=None):
    """`python -m monai.bundle` as a user types it, with no network."""
    typed = [sys.executable, "-m", "monai.bundle", verb, *map(str, arguments)]
    return subprocess.run(typed, capture_output=True, text=True, cwd=cwd, env=os.environ | {"HF_HUB_OFFLINE": "1"})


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
def quick(pictures):
    """The flags of a run that takes seconds."""
    flags = {"manifest": pictures, "attribute": "group", "pretrained": False, "backbone": "resnet10t"}
    return flags | {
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
    run_config("train", output_dir=folder, **quick)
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
