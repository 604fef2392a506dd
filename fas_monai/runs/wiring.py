"""The parts of a `train.json`, beside its flags, that decide what is learned."""

import json
from typing import Any

from fas_monai.core.shipped import shipped_config
from fas_monai.runs.migrations.configs import REMOVED, Config, edits, with_todays_keys
from fas_monai.runs.migrations.paths import with_todays_paths

_COMPONENTS = ("preprocessing", "network_def", "loss", "optimizer", "lr_scheduler", "train", "validate")


def stock_config() -> Config:
    """All bundles are wired alike, and differ in their flags and their `augment`."""
    return shipped_config("fundus_resnet_fas", "train")


def user_wiring(config: Config) -> dict[str, Any]:
    """The config's `augment`, and what a user has changed in each of its components.

    Our own wiring is left out, so that a release can move or rename its classes and still find a run. So are the
    handlers, which only watch a run.
    """
    # A config that has run has each # respelt as ::.
    config, stock = with_todays_keys("train", json.loads(json.dumps(config).replace("::", "#"))), stock_config()
    config = with_todays_paths(config)  # A user's overlay on today's bundle may still name a class by its old path.
    changes = {
        name: sorted(
            ["#".join(key), None if value is REMOVED else value]
            for key, value in edits(stock[name], config[name])
            if key != ("handlers",)
        )
        for name in _COMPONENTS
        if name in config
    }
    return {"augment": config.get("augment"), **changes}
