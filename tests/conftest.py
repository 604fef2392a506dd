import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from scipy.special import expit

from fas_monai.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]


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
