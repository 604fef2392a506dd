"""`fas-monai upgrade`: the configs of an export or of a copied bundle, as today's release writes them."""

import json
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from fas_monai.core.errors import InputError, listing
from fas_monai.core.files import json_text, write_text
from fas_monai.runs import TrainedModel
from fas_monai.runs.migrations.configs import (
    Config,
    bundle_origins,
    is_outdated,
    released_configs,
    upgraded,
    with_todays_keys,
)
from fas_monai.workflows.export.configs import exported_config

_NAMES = ("train", "evaluate", "inference", "multi_gpu_train")


def _read(path: Path) -> Config:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a config in JSON: {error}") from error


def _export_origins(name: str, trained: TrainedModel) -> Iterator[tuple[Config, Config]]:
    assert trained.record.export
    written = {key: trained.settings[key] for key in ("backbone", "image_size")}
    written |= {"name": trained.record.export.name, "output_dir": "@bundle_root"}
    written["bundle_root"] = "$fas_monai.runs.bundle_root()"
    for bundle, config in released_configs(name):
        if bundle == trained.kind.template_bundle:
            yield config | written, exported_config(name, trained)


def _free_name(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.old{number if number > 1 else ''}") for number in count(1))
    return next(name for name in names if not name.exists())


def upgrade_configs(folder: Path) -> None:
    folder = folder.parent if folder.name == "configs" else folder
    stored = {path: _read(path) for name in _NAMES if (path := folder / "configs" / f"{name}.json").is_file()}
    if not any("fas_monai" in json.dumps(config) for config in stored.values()):
        raise InputError(
            f"{folder} holds no configs of fas_monai. Runs, studies and deployment folders need no upgrade."
        )
    trained, lost, is_changed = TrainedModel(folder), [], False
    for path, config in stored.items():
        if is_outdated(config):
            is_exported = trained.record.export and path.stem in ("evaluate", "inference")
            origins = _export_origins(path.stem, trained) if is_exported else bundle_origins(path.stem)
            today, keys = upgraded(config, origins)
            lost += [f"'{key}' of {path.name}" for key in keys]
        elif (today := with_todays_keys(path.stem, config)) == config:
            continue
        shutil.copy2(path, kept := _free_name(path))
        write_text(path, json_text(today))
        print(f"Rewrote {path}. The old file is {kept.name}.")
        is_changed = True
    if not is_changed:
        print(f"The configs in {folder} are up to date.")
    if lost:
        raise InputError(
            f"These changes of yours have no place in today's configs, and are only in the old files: "
            f"{listing(lost, most=50)}. Make them again by hand before you use the bundle."
        )
