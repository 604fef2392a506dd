"""The files that `monai-deploy package` builds a container from.

The tests run the entry point outside a container, and give `app.yaml` to the packager's reader. Building is untested:

    monai-deploy package model/app --config model/app/app.yaml --models model --tag NAME:VERSION --platform x86_64
"""

import shutil
from importlib.metadata import requires
from pathlib import Path

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fas_monai

_MAIN = '''"""The container's entry point. The packager sets the HOLOSCAN variables. FAS_MONAI_GROUP is --group."""

import os
from pathlib import Path

from fas_monai.cli import main

models = Path(os.environ["HOLOSCAN_MODEL_PATH"])
bundle = next(models.rglob("run.json"), models / "run.json").parent
flags = ["--input", os.environ["HOLOSCAN_INPUT_PATH"], "--out", os.environ["HOLOSCAN_OUTPUT_PATH"]]
if group := os.environ.get("FAS_MONAI_GROUP"):
    flags += ["--group", group]
main(["deploy", str(bundle), *flags])
'''


def write_app(folder: Path, name: str, version: str, needs_transformers: bool) -> None:
    """The app holds a copy of this package, so the container runs the code that was checked."""
    unwanted = shutil.ignore_patterns("__pycache__", "bundles", "workflows")
    shutil.copytree(Path(fas_monai.__file__).parent, folder / "fas_monai", ignore=unwanted)
    (folder / "__main__.py").write_text(_MAIN, encoding="utf-8")
    extras = ["serve", "deploy", *["transformers"] * needs_transformers]
    wanted = [
        f"{need.name}{need.specifier}\n"
        for need in map(Requirement, requires("fas_monai") or ())
        if canonicalize_name(need.name) != "fas-monai"  # `deploy` includes `serve` by this name.
        and (not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in extras))
    ]
    (folder / "requirements.txt").write_text("".join(wanted), encoding="utf-8")
    config = {
        "application": {"title": name, "version": version, "input-formats": ["file"], "output-formats": ["file"]},
        "resources": {"cpu": 2, "gpu": 0, "memory": "4Gi"},
    }
    (folder / "app.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
