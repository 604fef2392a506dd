"""Brings the record that any release stored in run.json to today's form."""

from typing import Any

from fas_monai.images.kinds import IMPLIED_KINDS
from fas_monai.runs.migrations.paths import with_todays_paths

FORMAT_VERSION = 5
OLDEST_TO_CONTINUE = 3

# What a run did before there was a setting for it.
_BEFORE_THE_SETTING: dict[str, Any] = {
    **{"preprocess": "contrast", "frozen": False, "hidden": 0, "views": 1, "weight_decay": 0.05, "accumulate": 1},
    **{"train_fraction": 1.0, "fraction_group": None, "val_interval": 1, "save_features": False},
    **{"negative": [], "ungradable": [], "known": [], "plugin": []},
    **{"task": "binary", "levels": [], "unit": "image", "eye_column": None, "folds": None, "fold": None},
}
_BEFORE_IN_FAS = {"fas_beta_step": 0.02, "fas_beta_bound": 2.5, "fas_budget": 1.0, "fas_balance": False}
# Up to format 4, FAS balanced by weights and followed a group's whole loss, and no flag said so.
EARLIER_FAS = {"fas_offsets": False, "fas_excess": False}
_MAY_BE_NULL = ("preprocessing", "orientation")
ASSUMED_FINDING = {"name": "diabetic retinopathy", "code": "4855003", "scheme": "SCT"}


def _preprocessing(size: list[int], preprocess: str, config: dict[str, Any]) -> dict[str, Any] | None:
    """None if the config had transforms of the user's own, which the record does not describe in full."""
    load = {"_target_": "fas_monai.images.transforms.LoadImageFiled", "keys": "image", "spatial_dims": len(size)}
    prepare = {
        "_target_": "fas_monai.images.transforms.PrepareRetinad",
        "keys": "image",
        "size": size,
        "preprocess": preprocess,
    }
    for key, stock in (("load", "LoadImageFiled"), ("prepare", "Prepared")):
        if key in config and not (isinstance(config[key], dict) and str(config[key].get("_target_")).endswith(stock)):
            return None
    prepare |= {
        key: value
        for key in ("size", "preprocess")
        if (value := config.get("prepare", {}).get(key)) and value[0] not in ("$", "@")
    }
    return {"_target_": "monai.transforms.Compose", "transforms": [load, prepare]}


def with_image_kind(stored: dict[str, Any]) -> dict[str, Any]:
    """Settings, a config or a ledger's model. Up to format 4 they had no `image_kind`: `spatial_dims` implied it."""
    implied = [name for dims, name in IMPLIED_KINDS.items() if dims == stored.get("spatial_dims")]
    return {"image_kind": implied[0]} | stored if implied else stored


def _with_earlier_fas(settings: dict[str, Any]) -> dict[str, Any]:
    flags = {"fas": list(EARLIER_FAS), "balance": ["fas_offsets"]}.get(settings.get("method", ""), [])
    return {flag: EARLIER_FAS[flag] for flag in flags} | settings


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """A copy that says all that the run did. Its `format_version` stays that of its writer."""
    # An export has null for what its run lacked.
    record = {key: value for key, value in record.items() if value is not None or key in _MAY_BE_NULL}
    record["settings"] = _with_earlier_fas(with_image_kind(record["settings"]))
    if "preprocessing" in record:
        return record | {key: with_todays_paths(record[key]) for key in ("preprocessing", "network") if key in record}
    if record["settings"].get("folds"):
        return record
    is_fas = record["settings"]["method"] == "fas"
    settings = _BEFORE_THE_SETTING | (_BEFORE_IN_FAS if is_fas else {}) | record["settings"]
    # Bundles without --negative had a default finding, which says nothing of the label.
    config = record.get("config", {})
    if "negative" not in config and config.get("finding") == settings["finding"] == ASSUMED_FINDING:
        settings["finding"] = None
    size = settings["image_size"]
    design = record.get("design", {"image_size": size})
    balances = settings["method"] == "balance" or (
        is_fas and settings["fas_balance"] and settings["fas_mode"] != "released"
    )
    return record | {
        "settings": settings,
        "config": {"augment": config.get("augment")},  # Its other keys were wired differently.
        "design": design,
        "preprocessing": _preprocessing(size, design.get("preprocess", "contrast"), config),
        "input_shape": [3 if len(size) == 2 else 1, *size],
        "network": None,
        "wraps_network": settings["method"] == "transfer",
        "balances_classes": balances,
    }
