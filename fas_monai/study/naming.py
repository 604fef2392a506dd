"""A run's folder is named by all that decides its result, so a changed study trains only what is new."""

from dataclasses import dataclass
from typing import Any

from fas_monai.files import digest
from fas_monai.methods import METHODS, method_flags
from fas_monai.settings import TrainSettings

# An unset flag is no part of a name, so that a new flag renames no run. These were part of it in format 4, and stay so.
_NAMED_WHEN_UNSET = {"image_column", "label_column", "patient_column", "split_column", "eye_column", "attribute"}
_NAMED_WHEN_UNSET |= {"positive", "negative", "ungradable", "unknown", "known", "levels", "folds", "fold", "finding"}
_NAMED_WHEN_UNSET |= {"pretrained", "image_size", "preprocess", "amp", "fraction_group"}
_NAMED_WHEN_UNSET |= {"specificity", "sensitivity", "sensitivity_floor"}


def applies(key: str, method: str) -> bool:
    """Whether a key is anything but a flag of other methods alone."""
    return key not in method_flags() or (method in METHODS and key in METHODS[method].model_fields)


@dataclass(frozen=True)
class Recipe:
    """`flags` are the study file's and `changes` our own. `settings` are what the bundle makes of the flags.

    `weights` changes with any local file of weights, and with the code of a plugin.
    """

    flags: dict[str, Any]
    changes: dict[str, Any]
    settings: dict[str, Any]
    data_stamp: str
    weights: list[Any]

    def name(self, config: dict[str, Any]) -> str:
        method, about = self.settings["method"], TrainSettings.about()
        no_effect = {key for key in about if not about[key].affects_model} - {"save_features"} | {"device"}
        no_effect |= {key for key in about if self.settings.get(key) in (None, [])} - _NAMED_WHEN_UNSET
        values = (config | self.flags | self.settings | self.changes).items()
        identity = sorted((key, value) for key, value in values if key not in no_effect and applies(key, method))
        return f"{method}_{digest((identity, self.data_stamp, self.weights))[:12]}"
