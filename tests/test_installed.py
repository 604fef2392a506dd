"""The package as pip installs it, outside the checkout, with the oldest MONAI that it supports."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from importlib.metadata import distribution, requires
from pathlib import Path

import pytest
from conftest import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import fas_monai

DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
OLDEST_MONAI = next(need for need in DECLARED if need.startswith("monai>=")).partition(">=")[2]
SOURCES = ("fas_monai", "bundles", "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE")


def call(*typed, fails=False, cwd=None):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, typed)), capture_output=True, text=True, cwd=cwd, env=env)
    assert bool(done.returncode) == fails, (done.stdout + done.stderr)[-3000:]
    return done.stdout + done.stderr


@pytest.fixture
def wheel(tmp_path):
    """Built from a copy, since setuptools would pack whatever an earlier build left."""
    (source := tmp_path / "source").mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    return next(tmp_path.glob("*.whl"))


@pytest.fixture
def git_url():
    return f"git+{ROOT.as_uri()}"


def dependencies():
    """The distributions that pip would install with the package and no extra."""
    found, waiting = set(), [(Requirement(need), "") for need in DECLARED]
    while waiting:
        need, of_extra = waiting.pop()
        if not need.marker or need.marker.evaluate({"extra": of_extra}):
            for name, extra in {(canonicalize_name(need.name), extra) for extra in ("", *need.extras)} - found:
                found.add((name, extra))
                waiting += [(Requirement(further), extra) for further in requires(name) or ()]
    return {name for name, _ in found}


def install(source, folder):
    """A new environment with the declared dependencies alone. They are links to ours, since PyTorch takes gigabytes."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for found in map(distribution, dependencies() - {"monai"}):
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__", *os.listdir(site)}:
            (site / name).symlink_to(found.locate_file(name))
    pip = sys.executable, "-m", "pip", "--python", folder / "bin" / "python"
    # With dependencies, pip could replace one of ours through its link.
    call(*pip, "install", "--no-deps", "--no-compile", source, f"monai=={OLDEST_MONAI}")
    call(*pip, "check")
    return folder / "bin" / "python", folder / "bin" / "fas-monai"


def test_the_changelog_begins_with_this_version():
    assert re.search(r"(?m)^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))[1] == fas_monai.__version__


def test_the_wheel_holds_every_file_of_the_package_and_the_bundles(wheel):
    def files(folder):
        paths = (path.relative_to(ROOT) for path in (ROOT / folder).rglob("*") if path.is_file())
        return {path.as_posix() for path in paths if "__pycache__" not in path.parts}

    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    assert (files("fas_monai") | {f"fas_monai/{name}" for name in files("bundles")}) - packed == set()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_the_first_command_runs_outside_the_checkout(source, request, predictions, tmp_path):
    python, script = install(request.getfixturevalue(source), tmp_path / "env")
    (work := tmp_path / "work").mkdir()
    imported = call(python, "-c", "import fas_monai; print(fas_monai.__file__)", cwd=work)
    assert Path(imported.strip()).is_relative_to(tmp_path / "env")

    call(script, "bundle", "oct_densenet_fas", "--out", "bundles/oct_densenet_fas", cwd=work)
    call(python, "-m", "monai.bundle", "run", "--config_file", "bundles/oct_densenet_fas/configs/train.json", cwd=work)
    run = work / "runs" / "oct_densenet_fas"
    assert "SYNTHETIC" in (run / "report.html").read_text(encoding="utf-8")
    used = json.loads((run / "run.json").read_text())["versions"]
    assert (used["fas_monai"], Version(used["monai"])) == (fas_monai.__version__, Version(OLDEST_MONAI))

    predictions.to_excel(work / "predictions.xlsx", index=False)
    flags = ["--score", "score", "--label", "label", "--groups", "race", "--replicates", 50]
    call(script, "audit", "predictions.xlsx", *flags, "--out", "audit", cwd=work)
    assert (work / "audit" / "report.html").exists()


@pytest.mark.slow
def test_a_command_names_the_extra_that_it_lacks(wheel, trained, tmp_path):
    _, script = install(wheel, tmp_path / "env")
    (tmp_path / "study.yaml").write_text("{methods: plain, attributes: group}")
    needs = {"study": ["study", "study.yaml"], "onnx": ["export", trained, "--onnx"], "serve": ["serve", trained]}
    for extra, typed in (needs | {"deploy": ["deploy", trained, "--input", "source"]}).items():
        said = call(script, *typed, "--out", "out", cwd=tmp_path, fails=True)
        assert f'pip install "fas_monai[{extra}]"' in said and "Traceback" not in said
