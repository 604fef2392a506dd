"""Whether a command starts a run, continues one, or is refused."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fas_monai.core.errors import InputError, listing
from fas_monai.core.tensors import load_tensors
from fas_monai.methods import METHODS, method_flags
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.migrations.records import OLDEST_TO_CONTINUE
from fas_monai.runs.record import RunRecord
from fas_monai.runs.wiring import user_wiring
from fas_monai.training.datasets.cohort import Cohort
from fas_monai.training.settings import TrainSettings

logger = logging.getLogger(__name__)


def _differs(folder: RunFolder, what: str) -> InputError:
    return InputError(
        f"{folder.path} holds an unfinished run that differs in {what}. "
        "Repeat its command to continue it, pass another --output_dir, or pass --overwrite true to start again."
    )


def _has_an_epoch(folder: RunFolder, record: RunRecord) -> bool:
    return (folder.member(1) if record.settings.get("members") else folder).checkpoint.exists()


def _unfinished(folder: RunFolder) -> RunRecord | None:
    """The record of a run that has an epoch to continue from."""
    record = folder.read_record()
    if record is None or record.finished:
        return None
    if record.has_folds:
        return record if _has_an_epoch(folder.fold(1), record) or folder.fold(1).model.exists() else None
    if not _has_an_epoch(folder, record):
        return None
    if record.format_version < OLDEST_TO_CONTINUE:
        raise InputError(
            f"{folder.path} holds an unfinished run of format {record.format_version}. Finish it with the release "
            "that began it, or pass --overwrite true to start again."
        )
    return record


def _is_still_there(key: str, value: Any) -> bool:
    """The checkpoint has replaced the first weights, and a cache can be filled again."""
    return key in ("manifest", "dataset_dir") or not isinstance(value, Path) or value.exists()


def continued_settings(flags: Mapping[str, Any], given: Collection[str]) -> TrainSettings:
    """The settings of these flags. If their folder holds an unfinished run, its values replace the defaults.

    `given` are the flags that the command names. They stay, so that `run_to_continue` can refuse a conflict.
    """
    settings = TrainSettings(**flags)
    record = None if settings.overwrite else _unfinished(RunFolder(settings.output_dir))
    if record is None or record.settings["bundle"] != settings.bundle:
        return settings
    stored = TrainSettings(**record.settings | ({"plugin": settings.plugin} if settings.plugin else {}))
    method = METHODS[stored.method]
    now = dict(settings) | dict(method(**{flag: flags[flag] for flag in method.model_fields if flag in flags}))
    kept = {*given, *(("dataset_dir", "encoding") if settings.manifest else ())}
    for key, about in TrainSettings.about().items():
        if not about.affects_model and (now[key] not in (None, []) or not _is_still_there(key, getattr(stored, key))):
            kept.add(key)
    if taken := {key for key, value in stored if key not in kept and value != now[key]}:
        named = ", ".join(f"--{key} {value}" for key, value in stored.model_dump(mode="json", include=taken).items())
        logger.warning(
            "%s holds an unfinished run, which continues with its own settings: %s.", stored.output_dir, named
        )
    if "method" in kept and settings.method != stored.method:
        raise _differs(RunFolder(settings.output_dir), f"method (it was {stored.method!r})")
    return stored.model_copy(update={key: now[key] for key, _ in stored if key in kept})


def run_to_continue(folder: RunFolder, record: RunRecord) -> RunRecord | None:
    """The record of the unfinished run that `record` continues, or None if it starts anew."""
    if folder.finished:
        raise InputError(
            f"{folder.path} holds a finished run. Pass another --output_dir, or --overwrite true to replace it."
        )
    if (earlier := _unfinished(folder)) is None:
        return None
    fixed = {key for key, about in TrainSettings.about().items() if about.affects_model and not about.after_training}
    then, now = {"members": None} | earlier.settings, record.settings
    changed = [key for key in now if key in fixed | method_flags() and then.get(key, now[key]) != now[key]]
    if changed:
        raise _differs(folder, listing(f"{key} (it was {then[key]!r})" for key in changed))
    if earlier.plugins != record.plugins:
        raise _differs(folder, "the code of its --plugin")
    then, now = user_wiring(earlier.config), user_wiring(record.config)
    if changed := [key for key in then if then[key] != now.get(key)]:
        raise _differs(folder, listing(changed))
    return earlier


def check_same_data(folder: RunFolder, earlier: RunRecord, cohort: Cohort) -> None:
    if earlier.groups != cohort.manifest.groups.names:
        raise _differs(folder, f"its groups (they were {listing(earlier.groups)})")
    if earlier.data_fingerprint == cohort.fingerprint:
        return
    if not folder.rows.exists():
        raise _differs(folder, "the images, labels, groups or split")
    then, rows = load_tensors(folder.rows), cohort.manifest.rows
    if len(then["label"]) != len(rows):
        raise _differs(folder, f"its number of rows (it was {len(then['label']):,}, and is {len(rows):,})")
    changes = {
        name: [row for row, old, new in zip(rows, then[name], column, strict=True) if old != new]
        for name, column in cohort.content.items()
    }
    raise _differs(folder, "; ".join(f"the {name} of rows {listing(at)}" for name, at in changes.items() if at))
