"""What a config asks of the command that runs it: its flags, its own keys, and its errors as messages."""

import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import ignite.distributed as idist
from monai.bundle import ConfigParser, ConfigWorkflow, create_workflow, scripts
from monai.utils import ensure_tuple

from fas_monai.core import processes
from fas_monai.core.backends import seed_all
from fas_monai.core.components import check_targets, describe
from fas_monai.core.errors import InputError, message_of, print_any_text, refusal_in
from fas_monai.core.flags import Flags
from fas_monai.methods import method_flags
from fas_monai.runs import RunFolder
from fas_monai.runs.migrations.configs import upgrade_advice
from fas_monai.runs.migrations.records import EARLIER_FAS
from fas_monai.training import Training
from fas_monai.training.bundle.overrides import EPOCHS, as_typed, changed_flags, unknown_keys, verbatim
from fas_monai.training.folds import cross_validate
from fas_monai.training.members import Member, train_ensemble
from fas_monai.training.resuming import continued_settings
from fas_monai.training.settings import SETTINGS, TrainSettings, load_plugin_flag

T = TypeVar("T")


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _caller(kind: type[T]) -> T | None:
    """MONAI gives a config no way to see its own keys, so find the object that is evaluating it."""
    return next((found for frame in _frames() if isinstance(found := frame.f_locals.get("self"), kind)), None)


def running_config() -> ConfigParser:
    if (config := _caller(ConfigParser)) is None:
        raise RuntimeError("Only a bundle's config can call this.")
    return config


def description(key: str) -> Any:
    """A key of the running config as plain data."""
    return describe(running_config(), key)


def bundle_root() -> str:
    """The folder of the export whose config is being read. MONAI's own default is the working directory."""
    if workflow := _caller(ConfigWorkflow):
        return str(Path(workflow.config_root_path).resolve().parent)
    # ckpt_export, onnx_export, trt_export and verify_net_in_out read the config without a workflow.
    for frame in _frames():
        if frame.f_globals is vars(scripts) and (files := frame.f_locals.get("config_file_")):
            return str(Path(ensure_tuple(files)[0]).resolve().parent.parent)
    if not RunFolder(Path()).record.exists():
        raise InputError("This config needs its export's run.json: set 'bundle_root' to the export's folder.")
    return "."


def _bundle_files() -> dict[str, dict[str, Any]]:
    """The configs of the running bundle, as they lie on the disk."""
    workflow = _caller(ConfigWorkflow)
    paths = {name: Path(workflow.config_root_path, f"{name}.json") for name in SETTINGS} if workflow else {}
    return {name: json.loads(path.read_text(encoding="utf-8")) for name, path in paths.items() if path.is_file()}


def _value(config: ConfigParser, key: str) -> Any:
    return as_typed(config.get_parsed_content(key))


def read_settings(kind: str) -> Flags:
    """The running config's flags, checked. `kind` is train, evaluate or inference."""
    config = running_config()
    load_plugin_flag(_value(config, "plugin"))
    if kind != "train":
        return SETTINGS[kind](**{name: _value(config, name) for name in SETTINGS[kind].model_fields if name in config})
    keys = {name: name for name in (*SETTINGS[kind].model_fields, *method_flags())} | {
        "bundle": "name",
        "epochs": EPOCHS,
    }
    flags = {name: _value(config, key) for name, key in keys.items() if key in config}
    if "fas_c" in flags:  # A copy of an earlier bundle has that release's `fas_c`, and keeps the rule that it was for.
        flags = EARLIER_FAS | flags
    # Only the command's own arguments tell a flag that repeats its default from one that was left out.
    command = next((frame for frame in _frames() if frame.f_code is create_workflow.__code__), None)
    given = {"epochs" if key == EPOCHS else key for key in command.f_locals["kwargs"]} if command else set()
    return continued_settings(flags, given | changed_flags(config, _bundle_files().get("train", {})))


@contextmanager
def _refusals_as_messages() -> Iterator[None]:
    """On MONAI's command line a refusal ends the process with its message. A program gets the exception."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        program = getattr(sys.modules["__main__"], "__spec__", None)
        if not (cause := refusal_in(error)) or getattr(program, "name", "") != "monai.bundle.__main__":
            raise
        sys.exit("Interrupted." if isinstance(cause, KeyboardInterrupt) else f"Error: {message_of(cause)}")


def start(distributed: bool = False) -> None:
    """A config's first step. It joins the other processes if it is `distributed`, and checks the keys and the flags."""
    print_any_text()
    with _refusals_as_messages():
        config, workflow = running_config(), _caller(ConfigWorkflow)
        if distributed:
            processes.join(config.get_parsed_content("device"))
        idist.sync()  # A program may have joined them itself.
        load_plugin_flag(_value(config, "plugin"))
        steps = [workflow.init_id, workflow.run_id, workflow.final_id] if workflow else []
        allowed = [*steps, *(method_flags() if "train" in config else ())]
        if faults := unknown_keys(config.get(), list(_bundle_files().values()), allowed):
            advice = upgrade_advice(_bundle_files(), Path(workflow.config_root_path).parent) if workflow else ""
            raise InputError("\n".join([*faults, advice]).strip())
        if hasattr(settings := config.get_parsed_content("settings"), "seed"):
            seed_all(settings.seed)


def _run_member(config: dict[str, Any], key: str, member: Member) -> None:
    parser, settings = ConfigParser(deepcopy(config)), member.settings
    flags = {"seed": settings.seed, "output_dir": str(settings.output_dir)}  # A user's own keys may refer to these.
    parser.update(flags | {"job": member, "settings": settings})
    seed_all(settings.seed)
    parser.get_parsed_content(key)


def _evaluate(config: ConfigParser, key: str) -> None:
    if isinstance(settings := config.get_parsed_content("settings"), TrainSettings) and settings.members:
        train_ensemble(config.get_parsed_content("job"), partial(_run_member, config.get(), key))
    else:
        config.get_parsed_content(key)


def _start_fold(config: dict[str, Any], key: str, flags: dict[str, Any]) -> tuple[Training, Callable[[], object]]:
    parser = ConfigParser(deepcopy(config))
    parser.update({"name" if name == "bundle" else name: verbatim(value) for name, value in flags.items()})
    seed_all(flags["seed"])
    return parser.get_parsed_content("job"), partial(_evaluate, parser, key)


def run(key: str) -> None:
    """Evaluate a key of the running config, with all that it refers to. That is once for each fold and member."""
    with _refusals_as_messages():
        config = running_config()
        settings = config.get_parsed_content("settings")
        for part in config.get():  # Only now is the bundle's own folder on the path.
            check_targets(config, part)
        if isinstance(settings, TrainSettings) and settings.folds and not settings.fold:
            cross_validate(settings, config.get(), partial(_start_fold, config.get(), key))
        else:
            _evaluate(config, key)
