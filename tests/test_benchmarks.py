"""The commands of benchmarks/README.md are valid, and the page needs every script and study."""

import ast
import json
import re
import runpy
import shlex
from functools import wraps
from importlib import import_module

import fire
import pytest
from conftest import ROOT

from fas_monai.cli import load_command
from fas_monai.core.arguments import parse

PAGE = (ROOT / "benchmarks" / "README.md").read_text(encoding="utf-8")
COMMANDS = re.findall(r"(?m)^    (\S.*)", re.sub(r"(?s)```.*?```| \\\n +", " ", PAGE))
SCRIPTS = {path.stem: path for path in (ROOT / "benchmarks").glob("[!_]*.py")}


def starting(prefix):
    return [line for line in COMMANDS if line.startswith(prefix)]


def run_script(line, monkeypatch):
    _, _, module, *arguments = shlex.split(line)
    monkeypatch.setattr("sys.argv", [module, *arguments])
    runpy.run_path(str(SCRIPTS[module.removeprefix("benchmarks.")]), run_name="__main__")


@pytest.mark.parametrize("line", starting("python -m benchmarks."))
def test_a_script_imports_and_takes_its_arguments(line, monkeypatch):
    calls, real_fire = [], fire.Fire

    def stub(function):
        return wraps(function)(lambda *args, **kwargs: calls.append(function))

    def dry_run(target, **options):
        real_fire({name: stub(entry) for name, entry in target.items()} if isinstance(target, dict) else stub(target))

    monkeypatch.setattr(fire, "Fire", dry_run)
    run_script(line, monkeypatch)
    assert len(calls) == 1


@pytest.mark.parametrize("line", starting("fas-monai "))
def test_a_command_takes_its_flags(line):
    _, name, *words = shlex.split(line)
    assert "out" in parse(name, load_command(name), words)


@pytest.mark.parametrize("line", starting("python -m monai.bundle "))
def test_a_bundle_has_the_flags_of_its_command(line):
    words = shlex.split(line)[4:]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    keys = json.loads((ROOT / flags.pop("--config_file")).read_text(encoding="utf-8"))
    assert set(flags) <= {f"--{key}" for key in keys}


def imported_by(script):
    nodes = [node for node in ast.walk(ast.parse(SCRIPTS[script].read_bytes())) if isinstance(node, ast.ImportFrom)]
    names = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
    return {name.split(".")[1] for name in names if name.startswith("benchmarks.")}


def test_every_script_is_cited_or_imported_by_a_cited_one():
    assert starting("make cuda")
    needed = set(re.findall(r"-m benchmarks\.(\w+)", PAGE + (ROOT / "Makefile").read_text(encoding="utf-8")))
    while more := set().union(*map(imported_by, needed)) - needed:
        needed |= more
    assert needed == set(SCRIPTS)


def test_the_page_cites_every_study_on_real_data():
    shipped = {path.stem for path in (ROOT / "studies").glob("*.yaml")}
    assert set(re.findall(r"studies/(\w+)\.yaml", PAGE)) | {"synthetic"} == shipped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("interval_simulations --runs 1 --replicates 20", "gap covered"),
        ("gap_simulations --runs 1 --replicates 20 --processes 1", "any of the three"),
        ("simulations --runs 1 --replicates 20 --processes 1", "chance test rejects"),
        ("fold_simulations --runs 1 --replicates 20", "the bootstrap alone covers"),
        ("floor_simulations --runs 2", "a small worse group"),
        ("planted_causes --seeds 1 --null_seeds 1", "too few examples"),
    ],
)
def test_a_simulation_prints_its_table(arguments, printed, capsys):
    module, *words = arguments.split()
    fire.Fire(import_module(f"benchmarks.{module}").main, words)
    assert printed in capsys.readouterr().out
