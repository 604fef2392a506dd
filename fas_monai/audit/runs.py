"""A training run's folder, as the table and the flags of a comparison."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fas_monai.data.manifest import Layout
from fas_monai.errors import InputError
from fas_monai.stats.groups import fold
from fas_monai.tasks import threshold_column


@dataclass(frozen=True)
class StoredRun:
    predictions: Path
    options: dict[str, Any]
    name: str
    synthetic: bool
    cautions: list[str]
    can_be_adapted: bool


def read_run(source: Any) -> StoredRun | None:
    """None unless `source` is a folder."""
    if not isinstance(source, (str, Path)) or not (folder := Path(source).expanduser()).is_dir():
        return None
    try:
        record = json.loads((folder / "run.json").read_text(encoding="utf-8"))
        settings, finished = record["settings"], record["finished"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder} is not the folder of a training run. Name a file of predictions instead."
        ) from error
    if not finished:
        raise InputError(f"The run in {folder} has not finished: repeat its command to continue it.")
    if "export" in record:
        raise InputError(f"{folder} is an exported bundle, which holds no predictions. Name its run's folder.")
    predictions, layout = folder / "predictions.csv", Layout.of(settings)
    _, layout, cautions = layout.fitted(layout.read(predictions), stored=True)
    options = {
        "id": layout.image_column,
        "threshold": record.get("threshold", threshold_column(layout.make_task().views[0])),
    }
    if not layout.make_task().has_referral:
        cautions.append(f"Of the run's {layout.task}, this is about {layout.levels[0]} alone: see --score and --label.")
    if (record.get("adaptation") or {}).get("cross_fitted"):
        cautions.append("The scores are cross-fitted, on the patients that the model was adapted on.")
    name = f"{folder.resolve().name} ({settings['method']})"
    can_be_adapted = not (record.get("wraps_network") or layout.make_task().is_exclusive)
    return StoredRun(predictions, layout.audit_options() | options, name, record["synthetic"], cautions, can_be_adapted)


def options_of(a: StoredRun | None, b: StoredRun | None, given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and the runs' own for the others."""
    runs = [run.options for run in (a, b) if run]
    own = {name: value for options in reversed(runs) for name, value in options.items() if name != "threshold"}
    if a and b:
        meanings = {(fold(run["label"]), *sorted(map(fold, run["positive"]))) for run in runs}
        if len(meanings) > 1 and not given.get("label"):
            raise InputError("The two runs were trained on different labels. Name one with --label and --positive.")
        for name in ("groups", "negative", "ungradable"):
            own[name] = list(dict.fromkeys(runs[0][name] + runs[1][name]))
        if given.get("threshold") is None:
            own |= {"threshold": runs[0]["threshold"], "threshold_b": runs[1]["threshold"]}
    if given.get("label") or given.get("positive"):  # The runs' values belong to the runs' label.
        is_same = not given.get("positive") and fold(given.get("label")) == fold(own.get("label"))
        own |= {} if is_same else dict.fromkeys(("positive", "negative", "ungradable"))
    if (
        given.get("score")
        and runs
        and fold(given["score"]) != fold(runs[0]["score"])
        and given.get("threshold") is None
    ):
        own |= {"threshold": None, "threshold_b": None}  # The runs' thresholds belong to the runs' score.
    if given.get("worse_eye") and not given.get("unit"):
        own |= {"unit": "image", "eye": None}
    options = given | {name: value for name, value in own.items() if given.get(name) is None}
    if missing := [f"--{name}" for name in ("id", "score", "label", "groups") if options.get(name) is None]:
        raise InputError(f"To compare two tables, pass {', '.join(missing)}. Two run folders need no flag.")
    return options
