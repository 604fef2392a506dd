"""What a release promises to keep, and the direction of the imports."""

import ast
import inspect
import json
from pathlib import Path

import pytest
from conftest import ROOT, config

import fas_monai
import fas_monai.deploy
from fas_monai import cli

PROMISED = json.loads((Path(__file__).parent / "surface.json").read_text(encoding="utf-8"))
LAYERS = [
    {"stats", "errors", "drawing"},
    {"arguments", "files", "shipped", "losses", "metrics", "networks"},
    {"tables", "handlers"},
    {"flags", "data"},
    {"audit", "transforms", "admission", "trainer"},
    {"runs"},
    {"study", "export", "deploy"},
    {"serve"},
    {"cli"},
]


def surface():
    def parameters(function):
        return list(inspect.signature(function).parameters)

    names = {name: getattr(fas_monai, name) for name in fas_monai.__all__ if name != "InputError"}
    configs = {name: Path(config("fundus_resnet_fas", name)).read_text() for name in ("train", "evaluate", "inference")}
    return {
        "fas_monai": fas_monai.__all__,
        "fas_monai.deploy": fas_monai.deploy.__all__,
        **{name: parameters(value) for name, value in names.items()},
        **{f"fas-monai {name}": parameters(cli.load_command(name)) for name in cli.COMMANDS},
        **{f"{name}.json": list(json.loads(text)) for name, text in configs.items()},
    }


def test_no_public_name_flag_or_config_key_is_lost_or_added_unnoticed():
    assert {key: sorted(names) for key, names in surface().items()} == {
        key: sorted(names.split()) for key, names in PROMISED.items()
    }


@pytest.mark.parametrize("level", range(len(LAYERS)))
def test_a_layer_imports_only_those_below_it(level):
    package, below = ROOT / "fas_monai", set().union(*LAYERS[:level])
    for part in LAYERS[level]:
        paths = list(package.glob(f"{part}.py")) + list(package.glob(f"{part}/*.py"))
        nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert paths and {name.split(".")[1] for name in modules if name.startswith("fas_monai.")} <= below | {part}
