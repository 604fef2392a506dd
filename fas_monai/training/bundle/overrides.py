"""What a command has changed in a bundle's configs. MONAI accepts a misspelt override in silence."""

import inspect
import json
import re
from collections import UserString
from collections.abc import Callable, Collection, Iterator
from pydoc import locate
from typing import Any

from monai.bundle import DEFAULT_MLFLOW_SETTINGS, ConfigComponent, ConfigParser

from fas_monai.core.errors import nearest

_MONAI_KEYS = {"_meta_", "initialize", "run", "finalize", "imports", *DEFAULT_MLFLOW_SETTINGS["configs"]}  # type: ignore[misc]
EPOCHS = "train#trainer#max_epochs"


def _text(value: Any) -> str:
    return json.dumps(value, default=str).replace("::", "#")  # MONAI respells the references.


def _arguments(component: dict[str, Any]) -> set[str] | None:
    """The keys that a component takes, or None if they cannot be told."""
    target: Any = ConfigComponent(component).resolve_module_name()
    target = locate(target) if isinstance(target, str) else target
    names = set(ConfigComponent.non_arg_keys)
    for layer in target.__mro__[:-1] if inspect.isclass(target) else [target] if callable(target) else []:
        parameters = inspect.signature(layer).parameters.values()
        names |= {parameter.name for parameter in parameters}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return names
    return None


def _unknown(node: Any, files: list[Any], path: str, used: set[str]) -> Iterator[str]:
    if isinstance(node, list):
        node, files = dict(enumerate(node)), [dict(enumerate(file)) for file in files if isinstance(file, list)]
    files = [file for file in files if isinstance(file, dict)]
    if not isinstance(node, dict) or not files:
        return
    known = {key for file in files for key in file}
    new = [key for key in node if isinstance(key, str) and key not in known and path + key not in used]
    allowed = _arguments(node) if new and "_target_" in node else set()
    for key in new:
        if allowed is not None and key not in allowed:
            choices = [f"{path}{choice}" for choice in known | allowed | (set() if path else used)]
            yield f"This config has no key '{path}{key}'.{nearest(path + key, choices, cutoff=0)}"
    for key in known & set(node):
        yield from _unknown(node[key], [file.get(key) for file in files], f"{path}{key}#", used)


def unknown_keys(config: dict[str, Any], files: list[dict[str, Any]], allowed: Collection[str]) -> list[str]:
    """A sentence for each key that is in no loaded file, that nothing refers to, and that no component takes."""
    used = set(re.findall(r"[@%](\w+(?:#\w+)*)", _text(config)))
    used |= {reference.partition("#")[0] for reference in used} | _MONAI_KEYS | set(allowed)
    return list(_unknown(config, [file for file in files if set(file) <= set(config)], "", used))


def changed_flags(config: ConfigParser, on_disk: dict[str, Any]) -> set[str]:
    """The top keys whose values are not those of the bundle's own file."""
    stock = ConfigParser(on_disk)
    changed = {key for key in (*config.get(), EPOCHS) if _text(config.get(key)) != _text(stock.get(key))}
    return {"epochs" if key == EPOCHS else key for key in changed}


def _each_value(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each_value(change, part) for key, part in value.items()}
    return [_each_value(change, part) for part in value] if isinstance(value, list) else change(value)


def verbatim(flag: Any) -> Any:
    """A flag for a config. MONAI would take a string that starts with $, @ or % for code or a reference."""
    return _each_value(
        lambda part: UserString(part) if isinstance(part, str) and part.startswith(("$", "@", "%")) else part, flag
    )


def as_typed(flag: Any) -> Any:
    """The inverse of `verbatim`."""
    return _each_value(lambda part: str(part) if isinstance(part, UserString) else part, flag)
