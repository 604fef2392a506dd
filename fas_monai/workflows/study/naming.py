"""A run's folder is named by all that decides its result, so a changed study trains only what is new."""

import json
from dataclasses import dataclass
from typing import Any

from fas_monai.core.files import digest
from fas_monai.methods import METHODS, method_flags
from fas_monai.runs.wiring import stock_config, user_wiring
from fas_monai.training.settings import TrainSettings


def applies(key: str, method: str) -> bool:
    """Whether a key is anything but a flag of other methods alone."""
    return key not in method_flags() or (method in METHODS and key in METHODS[method].model_fields)


@dataclass(frozen=True)
class RunIdentity:
    """`flags` are the study file's and `changes` our own. `settings` are what the bundle makes of the flags.

    `weights` changes with any local file of weights, and with the code of a plugin.
    """

    flags: dict[str, Any]
    changes: dict[str, Any]
    settings: dict[str, Any]
    data_stamp: str
    weights: list[Any]

    @property
    def other_methods_flags(self) -> set[str]:
        return {key for key in method_flags() if not applies(key, self.settings["method"])}

    def name(self, config: dict[str, Any]) -> str:
        """From the settings that affect the model, and the user's own changes to the bundle's `config`.

        An unset flag is left out, so that a release's new flag renames no run.
        """
        method, about = self.settings["method"], TrainSettings.about()
        no_effect = {key for key in about if not about[key].affects_model} - {"save_features"} | {"device"}
        settings = {
            key: value
            for key, value in (self.flags | self.settings | self.changes).items()
            if key not in no_effect and applies(key, method) and value not in (None, [])
        }
        added = {key: config[key] for key in config.keys() - stock_config().keys()}
        identity = settings, user_wiring(config), added, self.data_stamp, self.weights
        return f"{method}_{digest(json.dumps(identity, sort_keys=True, default=str))[:12]}"
