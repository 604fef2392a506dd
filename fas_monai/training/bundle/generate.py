"""Writes bundles/ and docs/flags.md from `source/` and from the flags: python -m fas_monai.training.bundle.generate"""

import json
from pathlib import Path
from typing import Any

import yaml

from fas_monai import __version__
from fas_monai.core.files import json_text, write_text
from fas_monai.methods import METHODS
from fas_monai.training.bundle.flag_tables import flags_page
from fas_monai.training.settings import SETTINGS

SOURCE = Path(__file__).with_name("source")
_JOBS = {"evaluate": "fas_monai.workflows.scoring.Evaluation", "inference": "fas_monai.workflows.scoring.Inference"}


def _source(name: str) -> Any:
    return yaml.safe_load((SOURCE / name).read_text(encoding="utf-8"))


def _defaults(*models: Any) -> dict[str, Any]:
    fields = {name: field for model in models for name, field in model.model_fields.items() if not field.is_required()}
    return {name: None if field.default == [] else field.default for name, field in fields.items()}


def _train(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    recipe = {
        "_target_": "fas_monai.training.bundle.Recipe",
        "manifest": "@manifest",
        "backbone": "@backbone",
        "frozen": "@frozen",
        "volume": "@volume",
        "image_kind": "@image_kind",
    }
    stated = {
        "name": name,
        "image_kind": entry.get("training_kind", entry["image_kind"]),
        **entry["flags"],
        **{key: f"$@defaults.{key}" for key in entry["defaults"]["always"]},
    }
    stated["defaults"] = recipe | {"cases": entry["defaults"]}
    flags = stated | _defaults(SETTINGS["train"], *METHODS.values()) | stated
    return flags | _source("common.json") | _source("train.json") | {"augment": entry["augment"]}


def _scoring(command: str, name: str, entry: dict[str, Any]) -> dict[str, Any]:
    flags = entry["flags"] | entry["defaults"]["always"]
    stated = {
        "name": name,
        "image_kind": entry["image_kind"],
        **{key: flags[key] for key in ("spatial_dims", "backbone", "batch_size")},
    }
    config = stated | _defaults(SETTINGS[command]) | _source("common.json") | _source("scoring.json")
    config["settings"]["kind"], config["job"]["_target_"] = command, _JOBS[command]
    return config


def _gpu(entry: dict[str, Any]) -> dict[str, Any]:
    return entry["gpu"] | {
        key: f"${value} if @image_kind == 'bscan' else {entry['gpu'][key]}"
        for key, value in entry.get("gpu_for_bscans", {}).items()
    }


def _metadata(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    metadata = json.loads((SOURCE / "metadata.json").read_text(encoding="utf-8"))
    metadata |= {key: metadata[key].format(name=name, **entry) for key in ("name", "task", "description")}
    metadata["version"] = metadata["required_packages_version"]["fas_monai"] = __version__
    image = metadata["network_data_format"]["inputs"]["image"]
    image |= entry["input"] | {"spatial_shape": entry["defaults"]["always"]["image_size"]}
    return metadata


def bundle_files(name: str, entry: dict[str, Any], licence: str) -> dict[str, str]:
    """The text of each file of a bundle, from its entry in `bundles.yaml`."""
    configs = {"train": _train(name, entry), **{command: _scoring(command, name, entry) for command in _JOBS}}
    configs |= {
        "multi_gpu_train": _source("multi_gpu_train.json"),
        "gpu": _gpu(entry),
        "metadata": _metadata(name, entry),
    }
    sizes = [entry["input"]["num_channels"], *entry["defaults"]["always"]["image_size"]], entry["gpu"]["image_size"]
    shape, gpu_size = (" x ".join(map(str, size)) for size in sizes)
    readme = (SOURCE / "README.md").read_text(encoding="utf-8")
    return {f"configs/{command}.json": json_text(config) for command, config in configs.items()} | {
        "configs/logging.conf": (SOURCE / "logging.conf").read_text(encoding="utf-8"),
        "docs/README.md": readme.format(name=name, shape=shape, gpu_size=gpu_size, **entry),
        "LICENSE": licence,
    }


def generated(root: Path) -> dict[Path, str]:
    """The text of every generated file of the repository at `root`."""
    licence = (root / "LICENSE").read_text(encoding="utf-8")
    return {root / "docs" / "flags.md": flags_page()} | {
        root / "bundles" / name / path: text
        for name, entry in _source("bundles.yaml").items()
        for path, text in bundle_files(name, entry, licence).items()
    }


if __name__ == "__main__":
    for file, content in generated(Path(__file__).parents[3]).items():
        write_text(file, content)
