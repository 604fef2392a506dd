"""What a release promises to keep, and the direction of the imports."""

import ast
import inspect
import json
from pathlib import Path

from conftest import ROOT, config

import fas_monai
import fas_monai.deploy
from fas_monai import cli, methods, networks
from fas_monai.audit import views

PROMISED = json.loads((Path(__file__).parent / "surface.json").read_text(encoding="utf-8"))
LAYERS = [
    {"core"},
    {"stats", "networks"},
    {"tables"},
    {"images", "fairness"},
    {"methods"},
    {"runs"},
    {"audit"},
    {"training"},
    {"workflows", "deploy"},
    {"cli"},
]


def surface():
    def parameters(function):
        return list(inspect.signature(function).parameters)

    names = {name: getattr(fas_monai, name) for name in fas_monai.__all__ if name != "InputError"}
    hooks = ("check", "wrap", "loss", "sampler", "handlers", "first_kept_epoch", "remarks")
    names |= {f"Method.{name}": getattr(methods.Method, name) for name in hooks}
    names |= {"Samples": methods.Samples, "register": methods.register}
    names |= {"Calibrated": networks.Calibrated, "Calibrated.calibrated": networks.Calibrated.calibrated}
    names |= {name: getattr(views, name) for name in ("View", "ClassColumns", "audit_views")}
    configs = {name: Path(config("fundus_resnet_fas", name)).read_text() for name in ("train", "evaluate", "inference")}
    return {
        "fas_monai": fas_monai.__all__,
        "fas_monai.deploy": fas_monai.deploy.__all__,
        "fas_monai.methods": methods.__all__,
        "fas_monai.networks": networks.__all__,
        "fas_monai.audit.views": dir(views),
        "Method": dir(methods.Method) + list(methods.Method.__class_vars__),
        **{name: parameters(value) for name, value in names.items()},
        **{f"fas-monai {name}": parameters(cli.load_command(name)) for name in cli.COMMANDS},
        **{f"{name}.json": list(json.loads(text)) for name, text in configs.items()},
    }


def test_no_public_name_or_flag_is_lost():
    found = surface()
    lost = {key: set(names.split()) - set(found.get(key, ())) for key, names in PROMISED.items()}
    assert {key: names for key, names in lost.items() if names} == {}


def test_what_the_guides_pass_by_position_keeps_its_order():
    found = surface()
    for key in PROMISED:
        if key.startswith("Method.") or key in ("View", "ClassColumns"):
            assert " ".join(found[key]).startswith(PROMISED[key])


def parts_imported_by(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports name the package in full."
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    parts = {name.split(".")[1] for name in names if name.startswith("fas_monai.")} - {"__version__"}
    return {getattr(fas_monai, part).__module__.split(".")[1] if part in fas_monai.__all__ else part for part in parts}


def test_every_form_of_import_is_seen():
    source = "import fas_monai.runs\nfrom fas_monai import cli, FASHandler\nfrom fas_monai.core.files import digest"
    assert parts_imported_by(source) == {"runs", "cli", "fairness", "core"}


def test_every_part_is_in_a_layer_and_imports_only_those_below_it():
    package, level = ROOT / "fas_monai", {part: level for level, parts in enumerate(LAYERS) for part in parts}
    upward = set()
    for path in set(package.rglob("*.py")) - set(package.glob("__*")):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        imported = parts_imported_by(path.read_text(encoding="utf-8")) - {own}
        upward |= (
            {(own, part) for part in imported if level[part] >= level[own]} if own in level else {(own, "no layer")}
        )
    assert upward == set()
