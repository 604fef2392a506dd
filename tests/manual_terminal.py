"""Runs the manual's steps as they are typed. It only makes the work smaller, and gives the servers free ports."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, chdir
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import yaml
from conftest import FORKS, ROOT
from manual_files import fundus_files, oct_files, own_script
from manual_pages import Step, steps_of, text_of

from fas_monai.cli import COMMANDS, main
from fas_monai.methods import METHODS
from tests.hospital import until

_TINY = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "epochs": 1, "views": 1, "amp": False}
_OURS = re.compile(r"(_fas|^oct)/configs/train\.json")
_LOOPBACK = "127.0.0.1"


def _flags(words):
    return {flag[2:]: value for flag, value in pairwise(words) if flag.startswith("--")}


def output_of(words):
    flags = _flags(words)
    is_training = "train.json" in flags.get("config_file", "")
    names = "out", "eval_dir", "predictions", *["output_dir"] * is_training
    return next((flags[name] for name in names if name in flags), None)


def is_slow(step):
    """Whether it needs new interpreters, or first writes a bundle's thousand synthetic images."""
    words = step.words if step.kind == "command" else [""]
    flags = _flags(words)
    is_on_phantoms = _OURS.search(flags.get("config_file", "")) and "manifest" not in flags
    return words[0] in ("pip", "torchrun") or words[:2] == ["make", "demo"] or bool(is_on_phantoms)


def _call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return done.stdout + done.stderr


class Terminal:
    """One reader in an empty folder, into which each of their `files` is put when a step first names it.

    Args:
        page: The page's text. A run writes its report only if the page refers to it.
        made: The output of each command that any reader of these files has run. It is copied, and not made again.
    """

    def __init__(self, folder, files, cache_dir, page, made):
        self.folder, self.files, self.cache_dir, self.page, self.made = folder, files, cache_dir, page, made
        self.variables, self.outputs, self.service, self.archive = {"__name__": "manual"}, [], None, None

    def follow(self, steps):
        with chdir(self.folder), patch.dict(METHODS), ExitStack() as self._servers:
            for step in steps:
                try:
                    self._take(step)
                except (Exception, SystemExit) as error:
                    raise AssertionError(f"This step of the manual fails:\n{step.text}") from error

    def _take(self, step):
        if step.kind == "file":
            Path(step.name).write_text(step.text, encoding="utf-8")
        elif step.kind == "python":
            self._provide(" ".join(re.findall(r'"([^"\n]*)"', step.text)))
            exec(step.text, self.variables)
        else:
            output = output_of(step.words)
            self._provide(" ".join(word for word in step.words if word != output))
            runner_of(step)(self, step.words)
            if output:
                assert Path(output).exists()
                self.outputs.append(output)

    def _provide(self, text):
        for name in self.files.names:
            if re.search(rf"(?<![\w/.-]){re.escape(name)}(?![\w.-])", text) and not Path(name).exists():
                if name in self.files.recipes:
                    self._take(Step("command", self.files.recipes[name]))
                else:
                    source = self.files.folder / name
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, name)

    def _once(self, words, run):
        output, key = output_of(words), tuple(sorted(words))
        if output and key in self.made and not Path(output).exists():
            (shutil.copytree if self.made[key].is_dir() else shutil.copy)(self.made[key], output)
        else:
            run()
            if output:
                self.made[key] = self.folder / output

    def _shrunk(self, words):
        flags = _flags(words)
        if "evaluate.json" in flags["config_file"]:
            return [*words, "--replicates=20"]
        if not _OURS.search(flags["config_file"]):
            return words
        tiny = _TINY | {"replicates": 20, "num_workers": 0, "cache_dir": self.cache_dir}
        tiny["report"] = f"{output_of(words)}/report.html" in self.page or "output_dir" not in flags
        if "oct" in flags["config_file"]:
            tiny |= {"image_size": "32,64"} if "manifest" in flags else {"backbone": "resnet10t", "batch_size": 60}
        return [*words, *(f"--{key}={value}" for key, value in tiny.items())]

    def bundle(self, words):
        def run():
            with patch.object(sys, "argv", words[2:]):
                runpy.run_module("monai.bundle", run_name="__main__")

        self._once(words := self._shrunk(words), run)

    def torchrun(self, words):
        _call(Path(sys.executable).with_name(words[0]), "--local-addr", _LOOPBACK, *self._shrunk(words)[1:])

    def command(self, words):
        if words[1] == "deploy":
            pytest.importorskip("holoscan_cli", reason="MONAI Deploy needs Linux and the extra deploy.")
        if words[1] in ("audit", "compare", "explain", "adapt") and "--replicates" not in words:
            words = [*words, "--replicates", "20"]
        self._once(words, lambda: main(words[1:]))

    def study(self, words):
        study = yaml.safe_load(Path(words[2]).read_text(encoding="utf-8"))
        self._provide(str(study.get("settings")))
        tiny = {key: value for key, value in _TINY.items() if key != "backbone"} | {"cache_dir": self.cache_dir}
        study |= {"settings": study.get("settings", {}) | tiny, "backbones": [_TINY["backbone"]], "seeds": [0]}
        Path(words[2]).write_text(yaml.safe_dump(study | {"replicates": 20, "umap": False}))
        with patch(
            "fas_monai.workflows.study.launch.ProcessPoolExecutor",
            lambda count, _, *start: ProcessPoolExecutor(count, FORKS, *start),
        ):
            self.command(words if "--workers" in words else [*words, "--workers", "1"])

    def serve(self, words):
        from tests.clinic import Archive, Service

        flags = _flags(words)
        assert flags.get("host", _LOOPBACK) == _LOOPBACK
        self.typed_port, out = flags.pop("port", "11112"), self.folder / flags.pop("out")
        if "forward" in flags:
            assert f"@{_LOOPBACK}:" in flags["forward"]
            self.archive = self._servers.enter_context(Archive())
            flags["forward"] = self.archive.address
        others = [word for flag, value in flags.items() for word in (f"--{flag}", value)]
        self.service = self._servers.enter_context(Service(FORKS, words[2], out, *others))
        assert self.service.port, self.service.log

    def send(self, words):
        address = words.index(_LOOPBACK)
        assert self.service and words[address + 1] == self.typed_port
        if not (program := sys.executable if words[0] == "python" else shutil.which(words[0])):
            pytest.skip("dcmtk is not installed.")
        _call(program, *words[1 : address + 1], self.service.port, *words[address + 2 :])
        referrals = self.service.out / "referrals.csv"
        until(lambda: referrals.exists() and len(referrals.read_text().splitlines()) > 1, 60)
        until(lambda: not self.archive or self.archive.stored, 60)

    def make(self, words):
        """The demo's recipe is run. A test cannot run the tests, so any other target only gets a dry run."""
        recipe = _call("make", "--dry-run", "--no-print-directory", "--old-file", "install", *words[1:], cwd=ROOT)
        assert recipe.strip() and "Nothing to be done" not in recipe
        if words[1] == "demo":
            for line in recipe.splitlines():
                self._take(Step("command", line.removeprefix(".venv/bin/")))

    def pip(self, words):
        """Into a new environment that sees our dependencies, so that pip downloads none."""
        from test_installed import SOURCES

        for name in SOURCES:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, name)
        _call(sys.executable, "-m", "venv", "--without-pip", "env")
        site = Path(sysconfig.get_path("purelib", "venv", {"base": "env"}))
        (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        assert "does not provide the extra" not in _call("env/bin/python", "-m", *words, env=env)
        assert "audit" in _call("env/bin/fas-monai", "--help", env=env)


_RUNNERS = {
    r"fas-monai study ": Terminal.study,
    r"fas-monai serve ": Terminal.serve,
    rf"fas-monai ({'|'.join(COMMANDS)}) ": Terminal.command,
    r"python -m monai\.bundle run ": Terminal.bundle,
    r"torchrun --standalone ": Terminal.torchrun,
    rf"(python -m pynetdicom |/usr/bin/)storescu .*{_LOOPBACK} ": Terminal.send,
    r"make ": Terminal.make,
    r'pip install "?\.': Terminal.pip,
}


def runner_of(step):
    return next((runner for start, runner in _RUNNERS.items() if re.match(start, step.text)), None)


class Reader:
    """Follows each page once, in a folder of its own."""

    def __init__(self, new_folder, pictures, cache_dir):
        self._new_folder, self._pictures, self._cache_dir = new_folder, pictures, cache_dir
        self._files, self._followed = {}, {}

    def terminal(self, page):
        is_oct = page in ("tutorial.md", "oct.md")
        if is_oct not in self._files:
            folder = self._new_folder("files")
            self._files[is_oct] = oct_files(folder) if is_oct else fundus_files(folder, self._pictures), {}
        files, made = self._files[is_oct]
        return Terminal(self._new_folder("page"), files, self._cache_dir, text_of(page), made)

    def after(self, page):
        """The terminal once the page's quick steps have run."""
        if page not in self._followed:
            torch.manual_seed(0)
            terminal = self.terminal(page)
            terminal.variables |= own_script() if page == "README.md" else {}
            terminal.follow([step for step in steps_of(page) if not is_slow(step)])
            self._followed[page] = terminal
        return self._followed[page]
