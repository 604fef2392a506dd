"""Whether a command starts a run, continues one, or is refused."""

import logging
from collections.abc import Collection
from typing import Any

from fas_monai.errors import InputError, listing
from fas_monai.losses import FASLossWrapper
from fas_monai.runs.cohort import Cohort
from fas_monai.runs.folder import FORMAT_VERSION, RunFolder, load_tensors
from fas_monai.runs.migrations import migrate
from fas_monai.runs.settings import TrainSettings

logger = logging.getLogger(__name__)

# The data are compared by content, wherever they lie.
_PLACE_OF_DATA = {"manifest", "dataset_dir", "encoding"}
# These belong to the command and the machine, and not to the run.
_OF_THE_COMMAND = {"output_dir", "overwrite", "cache", "cache_dir", "num_workers", "compile", "repeatable"}
_OF_THE_COMMAND |= {"report", "replicates", "save_features", "device", "bundle_root", "initialize", "finalize"}
_MAY_CHANGE = _PLACE_OF_DATA | _OF_THE_COMMAND | {"weights", "views", "finding"}


def _differs(folder: RunFolder, what: str) -> InputError:
    return InputError(
        f"{folder.path} holds an unfinished run that differs in {what}. "
        "Repeat its command to continue it, pass another --output_dir, or pass --overwrite true to start again."
    )


def take_own_settings(settings: TrainSettings, given: Collection[str]) -> None:
    """If the folder holds an unfinished run, put that run's values in place of the defaults.

    `given` are the settings that the command names. They stay, so that `run_to_continue` can refuse a conflict.
    """
    folder = RunFolder(settings.output_dir)
    if settings.overwrite or not folder.checkpoint.exists():
        return
    record = folder.read_record()
    if record is None or record["finished"] or record["settings"]["bundle"] != settings.bundle:
        return
    own, kept = TrainSettings(**migrate(record)["settings"]), {*given, *_OF_THE_COMMAND}
    if settings.manifest:
        kept |= _PLACE_OF_DATA
    if own.weights and not own.weights.exists():
        kept.add("weights")  # The checkpoint has replaced them.
    taken = {key: value for key, value in own if key not in kept and value != getattr(settings, key)}
    for key, value in taken.items():
        setattr(settings, key, value)
    if taken:
        flags = ", ".join(f"--{key} {value}" for key, value in own.model_dump(mode="json", include=set(taken)).items())
        logger.warning("%s holds an unfinished run, which continues with its own settings: %s.", folder.path, flags)


def fit_trainer(trainer: Any, settings: TrainSettings, config: dict[str, Any]) -> None:
    """Give a continued run's settings to the parts that the config does not build from them."""
    trainer.state.max_epochs = settings.epochs
    if isinstance(trainer.loss_function, FASLossWrapper):
        for name in {"beta_step", "beta_bound", "budget", "balance"} - set(config.get("fas", ())):
            setattr(trainer.loss_function, name, getattr(settings, f"fas_{name}"))


def run_to_continue(folder: RunFolder, settings: TrainSettings, record: dict[str, Any]) -> dict[str, Any] | None:
    """The record of the unfinished run that `record` continues, or None if it starts anew."""
    if settings.overwrite:
        return None
    advice = "Pass another --output_dir, or --overwrite true to replace it."
    earlier = folder.read_record()
    if earlier is None:
        return None
    if earlier["finished"]:
        raise InputError(f"{folder.path} holds a finished run. {advice}")
    if not folder.checkpoint.exists():
        return None
    wiring, now = earlier["config"], record["config"] | record["settings"]
    relayed = [set(run["config"].get("settings", ())) for run in (earlier, record)]
    if earlier["format_version"] < FORMAT_VERSION or relayed[0] != relayed[1]:
        wiring = {"augment": wiring.get("augment")}  # The configs of two releases are wired differently.
    then = wiring | TrainSettings(**migrate(earlier)["settings"]).model_dump(mode="json")
    if changed := [key for key in now if key not in _MAY_CHANGE and then.get(key, now[key]) != now[key]]:
        named = [f"{key} (it was {then[key]!r})" for key in changed if key in record["settings"]]
        raise _differs(folder, listing(named or changed))
    return earlier


def check_same_data(folder: RunFolder, earlier: dict[str, Any], cohort: Cohort) -> None:
    if earlier["groups"] != cohort.manifest.groups.names:
        raise _differs(folder, f"its groups (they were {listing(earlier['groups'])})")
    if earlier["data_fingerprint"] == cohort.fingerprint:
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
