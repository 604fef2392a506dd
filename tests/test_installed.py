"""The package as pip installs it, outside the checkout, with the oldest MONAI that it supports."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from conftest import ROOT
from packaging.version import Version

OLDEST = "monai==" + re.search(r'"monai>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
SOURCES = ("fas_monai", "bundles", "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE")


def call(*typed, fails=False, **options):
    done = subprocess.run(list(map(str, typed)), capture_output=True, text=True, **options)
    assert bool(done.returncode) == fails, done.stderr[-3000:]
    return done.stdout + done.stderr


@pytest.fixture
def wheel(tmp_path):
    """Built from a copy, since setuptools would pack whatever an earlier build left."""
    (source := tmp_path / "source").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    return next(tmp_path.glob("*.whl"))


def first_hour(python, script, folder, *flags, env=None):
    folder.mkdir()
    call(script, "bundle", "fundus_resnet_fas", "--out", "mine", cwd=folder, env=env)
    typed = [python, "-m", "monai.bundle", "run", "--config_file", "mine/configs/train.json", "--output_dir", "run"]
    call(*typed, *flags, cwd=folder, env=env)
    assert "SYNTHETIC" in (folder / "run" / "report.html").read_text(encoding="utf-8")
    used = json.loads((folder / "run" / "run.json").read_text())["versions"]["monai"]
    assert Version(used) == Version(OLDEST.partition("==")[2])


def test_the_wheel_holds_every_file_of_the_package_and_the_bundles(wheel):
    def files(folder):
        paths = (path.relative_to(ROOT) for path in (ROOT / folder).rglob("*") if path.is_file())
        return {path.as_posix() for path in paths if "__pycache__" not in path.parts}

    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    assert files("fas_monai") - packed == set()
    configs = [name for name in files("bundles") if "/configs/" in name]
    assert configs and [name for name in configs if not any(path.endswith(name) for path in packed)] == []


@pytest.mark.slow
def test_the_wheel_trains_with_the_oldest_monai(wheel, tmp_path):
    """The other dependencies are this environment's."""
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path / "site",
        wheel,
        OLDEST,
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    flags = ["--backbone", "test_resnet", "--epochs", 1, "--accumulate", 2, "--replicates", 50]
    first_hour(sys.executable, tmp_path / "site" / "bin" / "fas-monai", tmp_path / "work", *flags, env=env)


@pytest.mark.slow
def test_a_new_environment_from_the_wheel_and_from_git(wheel, tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "env")
    python, script = tmp_path / "env" / "bin" / "python", tmp_path / "env" / "bin" / "fas-monai"
    call(python, "-m", "pip", "install", "--no-compile", wheel, OLDEST)
    first_hour(python, script, work := tmp_path / "from_wheel", "--epochs", 1)
    (work / "s.yaml").write_text("{methods: plain, attributes: group}")
    needs = {"study": "study s.yaml", "onnx": "export run --onnx", "deploy": "deploy run --input mine"}
    for extra, typed in (needs | {"serve": "serve run"}).items():
        said = call(script, *typed.split(), "--out", "out", cwd=work, fails=True)
        assert f'pip install "fas_monai[{extra}]"' in said and "Traceback" not in said
    call(python, "-m", "pip", "uninstall", "--yes", "fas_monai")
    call(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}")
    first_hour(python, script, tmp_path / "from_git", "--epochs", 1)
    shutil.rmtree(tmp_path / "env")
