"""Finds the runs of a study that an earlier release trained. It named them by its own settings and whole config."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from fas_monai.core.files import digest
from fas_monai.images.kinds import IMPLIED_KINDS
from fas_monai.networks.names import VOLUME_NETWORKS
from fas_monai.runs.migrations.records import EARLIER_FAS

_OWNERS = {"fas_": "fas", "adversary_": "adversarial", "dro_": "group_dro", "transfer_": "transfer"}
_NO_EFFECT = {"manifest", "dataset_dir", "weights", "cache_dir", "output_dir", "num_workers", "report", "replicates"}
_NO_EFFECT |= {"overwrite", "device", "cache"}


def _identity(recipe: Any, settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in (recipe.flags | settings | recipe.changes).items()
        if key not in _NO_EFFECT
        and all(settings["method"] == method for start, method in _OWNERS.items() if key.startswith(start))
    }


def _was_given_more(recipe: Any, record: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether the run had a value, other than the config's, for a key that the study no longer names."""
    given = {key.replace("::", "#").partition("#")[0] for key in (*recipe.flags, *recipe.changes, *_NO_EFFECT)}
    recorded, stock = (json.loads(json.dumps(part).replace("::", "#")) for part in (record["config"], config))
    return any(recorded[key] != stock.get(key) for key in recorded.keys() - given)


def _made(recipe: Any, name: str, record: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether the run of this name came from the recipe's flags and data."""
    now, then = _identity(recipe, recipe.settings), _identity(recipe, record["settings"])
    if any(now.get(key) != then.get(key) for key in recipe.flags) or _was_given_more(recipe, record, config):
        return False
    return name == f"{then['method']}_{digest((sorted(then.items()), config, recipe.data_stamp, recipe.weights))[:12]}"


def names_of_format_3(recipes: Mapping[str, Any], runs: Path, configs: Sequence[dict[str, Any]]) -> dict[str, str]:
    """The name that each recipe's run had, or nothing unless that release finished them all.

    A finished study then stays finished after an upgrade, and no study mixes the defaults of two releases. `configs`
    are the `train.json` that it may have used.
    """
    finished, names = defaultdict(list), {}
    for path in sorted(runs.glob("*/run.json")):
        record = json.loads(path.read_text(encoding="utf-8"))
        has_tables = all(path.with_name(name).exists() for name in ("predictions.csv", "val_predictions.csv"))
        if record["format_version"] == 3 and record["finished"] and has_tables:
            finished[record["settings"]["method"], record["settings"]["seed"]].append((path.parent.name, record))
    for name, recipe in recipes.items():
        candidates = product(finished[recipe.settings["method"], recipe.settings["seed"]], configs)
        if not (
            found := next((old for (old, record), config in candidates if _made(recipe, old, record, config)), None)
        ):
            return {}
        names[name] = found
    return names


def _name_in_format_4(recipe: Any, config: dict[str, Any]) -> str:
    unset = {key for key, value in recipe.settings.items() if value in (None, []) and key not in config}
    left_out = {*_NO_EFFECT, "encoding", "plugin", "compile", "repeatable", *unset, *recipe.other_methods_flags}
    if recipe.settings["image_kind"] == IMPLIED_KINDS[recipe.settings["spatial_dims"]]:
        left_out.add("image_kind")
    left_out |= {flag for flag, value in EARLIER_FAS.items() if recipe.settings.get(flag) == value}
    values = (config | recipe.flags | recipe.settings | recipe.changes).items()
    identity = sorted((key, value) for key, value in values if key not in left_out)
    return f"{recipe.settings['method']}_{digest((identity, recipe.data_stamp, recipe.weights))[:12]}"


def _with_earlier_defaults(recipe: Any, config: dict[str, Any]) -> Any:
    """The recipe with that release's defaults for FAS and for volumes, where the study's file names no others."""
    defaults = EARLIER_FAS | {"fas_c": config["fas_c"]}
    if (settings := recipe.settings)["image_kind"] == "oct_volume":
        defaults |= {"preprocess": "contrast"}
        if settings["backbone"] in VOLUME_NETWORKS:
            defaults |= {"pretrained": False}
    unnamed = {flag: value for flag, value in defaults.items() if flag in recipe.settings and flag not in recipe.flags}
    return replace(recipe, settings=recipe.settings | unnamed)


def names_of_format_4(
    recipes: Mapping[str, Any], runs: Path, configs: Sequence[dict[str, Any]], *, earlier_defaults: bool = False
) -> dict[str, str]:
    """The name of each recipe's run that that release began, unless today's has one too.

    A run of that release's defaults may be another model than today's, and then counts only with `earlier_defaults`.
    """
    names = {}
    for (name, recipe), config in product(recipes.items(), configs):
        earlier = _name_in_format_4(_with_earlier_defaults(recipe, config) if earlier_defaults else recipe, config)
        if (runs / earlier / "run.json").exists() and not (runs / name).exists():
            names[name] = earlier
    return names
