"""The flags of the bundles' configs. The configs' top keys and the tables of the docs are generated from these."""

from fas_monai.training.settings.common import Settings, load_plugin_flag
from fas_monai.training.settings.scoring import EvaluateSettings, InferenceSettings
from fas_monai.training.settings.training import TrainSettings

SETTINGS: dict[str, type[Settings]] = {
    "train": TrainSettings,
    "evaluate": EvaluateSettings,
    "inference": InferenceSettings,
}

__all__ = [
    "SETTINGS",
    "EvaluateSettings",
    "InferenceSettings",
    "TrainSettings",
    "load_plugin_flag",
]
