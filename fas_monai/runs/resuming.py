"""Whether a command starts a run, continues one, or is refused."""

from typing import Any

from fas_monai.errors import InputError, listing
from fas_monai.runs.cohort import Cohort
from fas_monai.runs.folder import FORMAT_VERSION, RunFolder, load_tensors
from fas_monai.runs.settings import TrainSettings

# These may differ when a run continues. The data are compared by content, wherever they lie.
_MAY_CHANGE = {"output_dir", "manifest", "dataset_dir", "encoding", "weights", "overwrite", "replicates", "views"}
_MAY_CHANGE |= {"device", "bundle_root", "cache", "cache_dir", "num_workers", "compile", "report", "save_features"}
_MAY_CHANGE |= {"initialize", "finalize"}
_DEFAULTS_OF_FORMAT_2 = {"fas_beta_step": 0.02, "fas_beta_bound": 2.5}
# fundus_resnet_fas: the default of earlier releases, and today's.
_RESNET_DEFAULTS = {"epochs": (8, 7), "freeze_early": (True, False)}


def _differs(folder: RunFolder, what: str) -> InputError:
    return InputError(
        f"{folder.path} holds an unfinished run that differs in {what}. "
        "Repeat its command to continue it, pass another --output_dir, or pass --overwrite true to start again."
    )


def _earlier_defaults(stored: dict[str, Any], settings: TrainSettings, config: dict[str, Any]) -> dict[str, Any]:
    """The settings that were at their default when the run began, and are at another default now."""
    changes = {key: (old, TrainSettings.model_fields[key].default) for key, old in _DEFAULTS_OF_FORMAT_2.items()}
    if settings.bundle == "fundus_resnet_fas":
        # These defaults are expressions, which a flag would have replaced.
        changes |= {key: pair for key, pair in _RESNET_DEFAULTS.items() if str(config.get(key)).startswith("$")}
    return {key: old for key, (old, new) in changes.items() if (stored[key], getattr(settings, key)) == (old, new)}


def run_to_continue(folder: RunFolder, settings: TrainSettings, record: dict[str, Any]) -> dict[str, Any] | None:
    """The record of the unfinished run that `record` continues, or None if it starts anew.

    A run that began with the defaults of an earlier release keeps them: they are put into `settings` and `record`.
    """
    if settings.manifest in folder.outputs():
        raise InputError(f"The run would replace its own manifest, {settings.manifest}: move or copy it.")
    if settings.overwrite:
        return None
    advice = "Pass another --output_dir, or --overwrite true to replace it."
    earlier = folder.read_record()
    if earlier is None:
        if taken := [path for path in folder.outputs() if path.exists()]:
            raise InputError(f"{taken[0]} is in the way. {advice}")
        return None
    if earlier["finished"]:
        raise InputError(f"{folder.path} holds a finished run. {advice}")
    if not folder.checkpoint.exists():
        return None
    stored = _DEFAULTS_OF_FORMAT_2 | earlier["settings"]
    for key, value in _earlier_defaults(stored, settings, record["config"]).items():
        setattr(settings, key, value)
        record["settings"][key] = value
    then, now = (run["config"] | run["settings"] for run in (earlier, record))
    if earlier["format_version"] < FORMAT_VERSION:
        # The shipped configs are wired differently now. The newer flags had their defaults.
        flags = TrainSettings(**stored).model_dump(mode="json")
        then = {"augment": then.get("augment")} | flags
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
