"""A network or a transform of a config as plain data, from which a stored model builds it again.

A description names classes and holds plain values. It never holds an expression, so opening a model that someone sent
runs no code but that of the installed packages.
"""

import ast
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from pydoc import locate
from typing import Any

from monai.bundle import ConfigComponent, ConfigParser
from monai.transforms import Transform
from torch import nn

from fas_monai.core.errors import InputError

Description = dict[str, Any]

_TARGET = "_target_"
_NETWORK_FACTORIES = ("monai.networks.", "timm.models.", "torchvision.models.")


def _as_component(expression: str) -> Description | None:
    """An expression such as ``$timm.create_model('resnet18', num_classes=1)``, if its arguments are plain."""
    call = ast.parse(expression[1:].replace("@", "").replace("::", "."), mode="eval").body
    if "@" in expression or not isinstance(call, ast.Call) or not callable(target := locate(ast.unparse(call.func))):
        return None
    try:
        names, values = inspect.signature(target).parameters, list(map(ast.literal_eval, call.args))
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except ValueError:
        return None
    return (
        {_TARGET: ast.unparse(call.func), **dict(zip(names, values, strict=False)), **keywords}
        if _builds(target)
        else None
    )


def _plain(value: Any, key: str) -> Any:
    if isinstance(value, (list, tuple)):
        return [_plain(part, key) for part in value]
    if isinstance(value, dict):
        return {str(name): _plain(part, key) for name, part in value.items()}
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise InputError(
        f"A run must be able to build '{key.partition('#')[0]}' again, and '{key}' is a {type(value).__name__}. "
        "Write it with '_target_', the name of an importable class, and arguments that are numbers, text or lists."
    )


def describe(config: ConfigParser, key: str) -> Any:
    """The value of a key, with its references followed and its expressions evaluated."""
    node = config[key]
    if isinstance(node, str) and node.startswith("@"):
        return describe(config, node[1:].replace("::", "#"))
    if isinstance(node, str) and node.startswith("$"):
        return _plain(_as_component(node) or config.get_parsed_content(key), key)
    if isinstance(node, list):
        parts = (describe(config, f"{key}#{index}") for index in range(len(node)))
        return [part for part in parts if not _is_disabled(part)]
    if isinstance(node, dict):
        names = [name for name in node if name not in ("_desc_", "_requires_")]
        described = {name: describe(config, f"{key}#{name}") for name in names}
        if _TARGET in node:
            described[_TARGET] = _plain(ConfigComponent(node, locator=config.locator).resolve_module_name(), key)
        return described
    return _plain(node, key)


def _is_disabled(description: Any) -> bool:
    return isinstance(description, dict) and ConfigComponent(description).is_disabled()


def _builds(target: Any) -> bool:
    if inspect.isclass(target):
        return issubclass(target, (nn.Module, Transform))
    return inspect.isfunction(target) and target.__module__.startswith(_NETWORK_FACTORIES)


def build(description: Any) -> Any:
    """Refuses any target but a torch module, a MONAI transform, or a function of a library of networks."""
    if isinstance(description, list):
        return [build(part) for part in description]
    if not isinstance(description, dict):
        return description
    arguments = {name: build(part) for name, part in description.items() if name not in ConfigComponent.non_arg_keys}
    if _TARGET not in description:
        return arguments
    name = description[_TARGET]
    if (target := locate(name)) is None:
        raise InputError(f"The model needs {name}, which cannot be imported. Install it, or put it on the PYTHONPATH.")
    if not _builds(target):
        raise InputError(f"{name} is no subclass of torch.nn.Module or monai.transforms.Transform, so it is not run.")
    return target(**arguments)  # type: ignore[operator]


def targets(description: Any) -> list[str]:
    """The name of every class in a description, from the outermost on."""
    parts = (
        description.values() if isinstance(description, dict) else description if isinstance(description, list) else ()
    )
    named = [description[_TARGET]] if isinstance(description, dict) and _TARGET in description else []
    return named + [name for part in parts for name in targets(part)]


def check_targets(config: ConfigParser, key: str) -> None:
    """MONAI would end with a traceback at a class that it cannot find."""
    for name in (name for name in targets(config[key]) if isinstance(name, str)):
        found = ConfigComponent({_TARGET: name}, locator=config.locator).resolve_module_name()
        if locate(found) is None:
            raise InputError(f"'{key}' names {name}, which is not a class of MONAI and cannot be imported.")


def is_local_file(value: Any) -> bool:
    return isinstance(value, str) and Path(value).stem != value and os.path.exists(os.path.expanduser(value))


def without(description: Any, is_unwanted: Callable[[str, Any], bool]) -> Any:
    """Without the arguments, at any depth, for whose name and value the function is true."""
    if isinstance(description, list):
        return [without(part, is_unwanted) for part in description]
    if not isinstance(description, dict):
        return description
    return {
        name: without(part, is_unwanted)
        for name, part in description.items()
        if name == _TARGET or not is_unwanted(name, part)
    }
