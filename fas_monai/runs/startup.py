"""The first step of every config: refuse unknown keys, and show refusals as messages."""

import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from monai.bundle import ConfigComponent, ConfigParser, ConfigWorkflow, create_workflow

from fas_monai.errors import InputError, message_of, nearest, print_any_text, refusal_in
from fas_monai.runs.resuming import take_own_settings
from fas_monai.runs.settings import TrainSettings

_MONAI_KEYS = {"_meta_", "initialize", "run", "finalize", "imports", "save_execute_config"}
_EPOCHS = "train#trainer#max_epochs"


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _workflow() -> ConfigWorkflow | None:
    """MONAI gives a config no way to see its own keys, so find the workflow that is evaluating it."""
    return next((found for frame in _frames() if isinstance(found := frame.f_locals.get("self"), ConfigWorkflow)), None)


def bundle_root() -> str:
    """The folder of the bundle that is running. MONAI's own default is the working directory."""
    workflow = _workflow()
    return str(Path(workflow.config_root_path).resolve().parent) if workflow else "."


def _arguments(component: dict[str, Any], workflow: ConfigWorkflow) -> set[str] | None:
    """The keys that a component takes, or None if they cannot be told."""
    from pydoc import locate

    target: Any = ConfigComponent(component, locator=workflow.parser.locator).resolve_module_name()
    target = locate(target) if isinstance(target, str) else target
    names = set(ConfigComponent.non_arg_keys)
    if hasattr(target, "model_fields"):
        return names | set(target.model_fields)
    for layer in target.__mro__[:-1] if inspect.isclass(target) else [target] if callable(target) else []:
        parameters = inspect.signature(layer).parameters.values()
        names |= {parameter.name for parameter in parameters}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return names
    return None


def _unknown_keys(node: Any, files: list[Any], path: str, used: set[str], workflow: ConfigWorkflow) -> Iterator[str]:
    """Keys that are in no loaded file, that nothing refers to, and that their component does not take."""
    if isinstance(node, list):
        node, files = dict(enumerate(node)), [dict(enumerate(file)) for file in files if isinstance(file, list)]
    files = [file for file in files if isinstance(file, dict)]
    if not isinstance(node, dict) or not files:
        return
    known = {key for file in files for key in file}
    new = [key for key in node if isinstance(key, str) and key not in known and path + key not in used]
    allowed = _arguments(node, workflow) if new and "_target_" in node else set()
    for key in new:
        if allowed is not None and key not in allowed:
            choices = [f"{path}{choice}" for choice in known | allowed]
            yield f"This config has no key '{path}{key}'.{nearest(path + key, choices, cutoff=0)}"
    for key in known & set(node):
        yield from _unknown_keys(node[key], [file.get(key) for file in files], f"{path}{key}#", used, workflow)


def _given(config: dict[str, Any], files: list[dict[str, Any]]) -> set[str]:
    """The settings that the command names, or that an overlay changes. `files` are the bundle's own configs."""
    # Only MONAI's own arguments tell a flag that repeats its default from one that was left out.
    caller = next((frame for frame in _frames() if frame.f_code is create_workflow.__code__), None)
    given = {key.replace("::", "#") for key in caller.f_locals.get("_args", ())} if caller else set()
    own = ConfigParser(files[0] if files else {})
    places = [*config, _EPOCHS, *(f"settings#{key}" for key in config["settings"])]
    merged = ConfigParser(config)

    def text(parser: ConfigParser, place: str) -> str:
        return json.dumps(parser.get(place)).replace("::", "#")  # MONAI respells the references.

    given |= {place for place in places if text(merged, place) != text(own, place)}
    return {"epochs" if place == _EPOCHS else place.removeprefix("settings#") for place in given}


def _show_refusals() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        cause = refusal_in(error)
        if cause is None:
            previous(kind, error, traceback)
        else:
            text = "Interrupted." if isinstance(cause, KeyboardInterrupt) else f"Error: {message_of(cause)}"
            print(text, file=sys.stderr)

    sys.excepthook = hook


def start() -> dict[str, Any]:
    """Check the overrides, give an unfinished run its own settings, and return the config as it was merged."""
    _show_refusals()
    print_any_text()
    workflow = _workflow()
    if workflow is None:
        return {}
    text = json.dumps({key: value for key, value in workflow.parser.get().items() if key != "_meta_"}, default=str)
    config = json.loads(text)
    beside = [Path(workflow.config_root_path, f"{name}.json") for name in ("train", "evaluate", "inference")]
    files = [json.loads(path.read_text(encoding="utf-8")) for path in beside if path.is_file()]
    used = {reference.replace("::", "#") for reference in re.findall(r"@(\w+(?:(?:#|::)\w+)*)", text)}
    used |= {reference.partition("#")[0] for reference in used}
    used |= _MONAI_KEYS | {workflow.init_id, workflow.run_id, workflow.final_id}
    if "save_execute_config" not in config:  # --tracking adds keys of its own.
        loaded = [file for file in files if set(file) <= set(config)]
        if faults := list(_unknown_keys(config, loaded, "", used, workflow)):
            raise InputError("\n".join(faults))
    if "settings" in config and isinstance(settings := workflow.parser.get_parsed_content("settings"), TrainSettings):
        take_own_settings(settings, _given(config, [file for file in files if "train" in file]))
    return config
