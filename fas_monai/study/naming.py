"""A run's folder is named by all that decides its result, so a changed study trains only what is new."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fas_monai import __version__
from fas_monai.files import digest
from fas_monai.runs import RunFolder
from fas_monai.study import released

PATHS = ("manifest", "dataset_dir", "weights", "cache_dir")
_OWNERS = {"fas_": "fas", "adversary_": "adversarial", "dro_": "group_dro", "transfer_": "transfer"}
_NO_EFFECT = {*PATHS, "output_dir", "num_workers", "report", "replicates", "overwrite", "device", "cache"}
_NO_EFFECT_IF_EMPTY = {"negative", "ungradable", "known", "repeatable"}
_SET_BY_THE_STUDY = ("output_dir", "cache_dir", "device", "overwrite")


def applies(key: str, method: str) -> bool:
    return all(method == owner for prefix, owner in _OWNERS.items() if key.startswith(prefix))


@dataclass(frozen=True)
class Recipe:
    """`flags` are the study file's and `changes` our own. `settings` are what the bundle makes of the flags."""

    flags: dict[str, Any]
    changes: dict[str, Any]
    settings: dict[str, Any]
    data_stamp: str
    weights: list[Any]

    def _identity(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in (self.flags | settings | self.changes).items()
            if key not in _NO_EFFECT and applies(key, settings["method"]) and (value or key not in _NO_EFFECT_IF_EMPTY)
        }

    def name(self, config: dict[str, Any], settings: dict[str, Any] | None = None) -> str:
        identity = sorted(self._identity(settings or self.settings).items())
        return f"{self.settings['method']}_{digest((identity, config, self.data_stamp, self.weights))[:12]}"

    def made(self, name: str, record: dict[str, Any], config: dict[str, Any], *, is_shipped: bool) -> bool:
        """Whether another release, with its own defaults, made the run of this name from the same flags and data."""
        now, then = self._identity(self.settings), self._identity(record["settings"])
        if any(now.get(key) != then.get(key) for key in self.flags):
            return False
        if is_shipped:  # That release's config is the recorded one, less what the study put into it.
            given = {
                key.replace("::", "#").partition("#")[0] for key in (*self.flags, *self.changes, *_SET_BY_THE_STUDY)
            }
            recorded = json.loads(json.dumps(record["config"]).replace("::", "#"))  # MONAI respells the references.
            defaults = config | released.FLAGS.get(config["name"], {})
            config = {key: defaults.get(key) if key in given else value for key, value in recorded.items()}
        return self.name(config, record["settings"]) == name


def earlier_names(
    recipes: dict[str, Recipe], runs: Path, config: dict[str, Any], *, is_shipped: bool
) -> dict[str, str]:
    """The name of each run as an earlier release finished it, or nothing unless it finished them all.

    A finished study then stays finished after an upgrade, and no study mixes the defaults of two releases.
    """
    today, records = next(iter(recipes.values())).settings, defaultdict(list)
    for path in sorted(runs.glob("*/run.json")):
        folder = RunFolder(path.parent)
        # The name rests on the record as it was written, not as a migration would complete it.
        is_other = folder.path.name not in recipes and folder.read_record()
        record = json.loads(path.read_text(encoding="utf-8")) if is_other else None
        if record and record["finished"] and folder.predictions.exists() and folder.validation.exists():
            settings, version = record["settings"], record["versions"]["fas_monai"]
            if version != __version__ or set(settings) != set(today):
                records[version, *settings].append((folder.path.name, record))
    for of_release in records.values():
        by_seed, names = defaultdict(list), {}
        for name, record in of_release:
            by_seed[record["settings"]["method"], record["settings"]["seed"]].append((name, record))
        for name, recipe in recipes.items():
            candidates = by_seed[recipe.settings["method"], recipe.settings["seed"]]
            found = next((old for old, r in candidates if recipe.made(old, r, config, is_shipped=is_shipped)), None)
            if found is None:
                break
            names[name] = found
        else:
            return names
    return {}
