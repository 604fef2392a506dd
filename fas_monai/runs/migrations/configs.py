"""The configs of earlier releases, and the carrying over of what a user has changed in one."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from fas_monai.core.shipped import shipped_config
from fas_monai.runs.migrations.paths import with_todays_paths
from fas_monai.runs.migrations.records import with_image_kind

Config = dict[str, Any]
Key = tuple[Any, ...]

REMOVED = object()
_MOVED: dict[Key, Key] = {
    ("sample_loss",): ("loss",),
    ("loss",): ("train", "loss_function"),
    ("load",): ("preprocessing", "transforms", 0),
    ("prepare",): ("preprocessing", "transforms", 1),
    ("keeper",): ("train", "keeper"),
}
_FAS_FLAGS = ("budget", "balance", "mode", "c", "tau", "beta_step", "beta_bound")
_RESPELT = {
    r"@loss\b": "@train#loss_function",
    r"@sample_loss\b": "@loss",
    r"fas_monai\.transforms\.Prepared\b": "fas_monai.images.transforms.PrepareRetinad",
}


def is_outdated(config: Config) -> bool:
    return bool(re.search(r"fas_monai\.runs\.(start|processes)\b", json.dumps(config)))


def refuse_outdated_config() -> None:
    sys.exit(
        "Error: an earlier release of fas_monai wrote this config. Rewrite it with: fas-monai upgrade BUNDLE_FOLDER"
    )


@cache
def released_bundles(run_format: int) -> dict[str, dict[str, Config]]:
    """Each bundle's configs by their names, in the release that wrote runs of this format."""
    stored = json.loads((Path(__file__).with_name("released") / f"{run_format}.json").read_text(encoding="utf-8"))
    return {
        bundle: {name: config | differences.get(name, {}) for name, config in stored["configs"].items()}
        for bundle, differences in stored["differences"].items()
    }


def edits(stock: Any, edited: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The edits that turn `stock` into `edited`. A component of another class is one edit, and so is a list."""
    if isinstance(stock, dict) and isinstance(edited, dict) and stock.get("_target_") == edited.get("_target_"):
        for name in {**stock, **edited}:
            yield from edits(stock.get(name, REMOVED), edited.get(name, REMOVED), (*key, name))
    elif edited != stock:
        yield key, edited


def _at(config: Any, key: Key) -> Any:
    for part in key:
        if isinstance(config, list) and str(part).isdigit() and int(part) < len(config):
            config = config[int(part)]
        elif not isinstance(config, dict) or (config := config.get(part, REMOVED)) is REMOVED:
            return REMOVED
    return config


def _respelt(value: Any) -> Any:
    text = json.dumps(value)
    for old, new in _RESPELT.items():
        text = re.sub(old, new, text)
    return with_todays_paths(json.loads(text))


def _has_counterpart(key: Key, old_key: Key, old: Config, new: Config) -> bool:
    """Today's config has this key, or it is the user's own, or it is an argument of a component that is still there."""
    parent = _at(new, key[:-1])
    is_argument = isinstance(parent, dict) and "_target_" in parent and key[0] not in ("settings", "job")
    is_new = isinstance(parent, dict) and _at(old, old_key) is REMOVED
    return key[0] not in ("initialize", "run") and (_at(new, key) is not REMOVED or is_argument or is_new)


def _today(key: Key) -> Key:
    if key[0] == "fas" and key[1:]:
        return (f"fas_{key[1]}",) if key[1] in _FAS_FLAGS else key
    return key[1:] if key[0] == "settings" and key[1:] else _MOVED.get(key[:1], key[:1]) + key[1:]


def _can_be_evaluated(value: Any, config: Config) -> bool:
    text = json.dumps(value).replace("::", "#")
    references = (tuple(found.split("#")) for found in re.findall(r"\W@(\w+(?:#\w+)*)", text))
    return "fas_monai.runs." not in text and all(_at(config, key) is not REMOVED for key in references)


def carry_over(edited: Config, old: Config, new: Config) -> tuple[Config, list[str]]:
    """`new` with the user's edits of `old`, and the keys of the edits that do not apply to it."""
    config, lost = deepcopy(new), []
    known = {key: edited[key] for key in edited if key not in old} | new
    for old_key, value in edits(old, edited):
        if old_key[0] == "sample_loss":  # Today's default is the task's, and not a component with arguments.
            old_key, value = old_key[:1], edited.get("sample_loss", REMOVED)
        key, stock = _today(old_key), _at(old, old_key)
        is_extended = isinstance(stock, list) and isinstance(value, list) and all(part in value for part in stock)
        is_added = key[-1] in ("handlers", "imports") and is_extended
        if value is not REMOVED:
            value = _respelt([part for part in value if part not in stock] if is_added else value)
        if not _has_counterpart(key, old_key, old, new) or not (
            len(key) > 1 if value is REMOVED else _can_be_evaluated(value, known)
        ):
            lost.append("#".join(map(str, old_key)))
        elif value is REMOVED:
            _at(config, key[:-1]).pop(key[-1], None)
        else:
            _at(config, key[:-1])[key[-1]] = [*_at(new, key), *value] if is_added else value
    return config, lost


def upgraded(edited: Config, origins: Iterable[tuple[Config, Config]]) -> tuple[Config, list[str]]:
    """As `carry_over`, from the nearest of the configs that `edited` may come from, each with today's in its place."""
    return carry_over(edited, *min(origins, key=lambda pair: len(list(edits(pair[0], edited)))))


def released_configs(name: str) -> Iterator[tuple[str, Config]]:
    """Every released config of this name that no longer runs, with its bundle's name."""
    for run_format in (3, 2, 1):
        yield from (
            (bundle, configs[name]) for bundle, configs in released_bundles(run_format).items() if name in configs
        )


def bundle_origins(name: str) -> Iterator[tuple[Config, Config]]:
    return ((config, shipped_config(bundle, name)) for bundle, config in released_configs(name))


def _merged(edited: Any, old: Any, new: Any) -> Any:
    """A three-way merge, in which the user's edits win."""
    if edited == old:
        return new
    if not all(
        isinstance(part, dict) and part.get("_target_") == edited.get("_target_") for part in (edited, old, new)
    ):
        return edited
    parts = {key: _merged(*(part.get(key, REMOVED) for part in (edited, old, new))) for key in new | edited}
    return {key: value for key, value in parts.items() if value is not REMOVED}


def with_todays_keys(name: str, config: Config) -> Config:
    """A config of format 4 still runs, but lacks the later flags. Any other config comes back as it is."""
    if "fas_monai.bundle.start" not in json.dumps(config):
        return config
    config, released = with_todays_paths(config), with_todays_paths(released_bundles(4))
    pairs = [(configs[name], shipped_config(bundle, name)) for bundle, configs in released.items() if name in configs]
    old, new = min(pairs, key=lambda pair: len(list(edits(pair[0], config))))
    return dict(_merged(with_image_kind(config), with_image_kind(old), new))


def upgrade_advice(configs: Mapping[str, Config], folder: Path) -> str:
    """A sentence for a refused flag if the bundle with these configs lacks some of today's, and else empty text."""
    if all(with_todays_keys(name, config) == config for name, config in configs.items()):
        return ""
    return f"An earlier release wrote this bundle. For today's flags, run: fas-monai upgrade {shlex.quote(str(folder))}"
