"""A run's folder and its record, its decision rule, and the scoring of images with its model."""

from typing import TYPE_CHECKING

from fas_monai.core.lazy import lazy_names
from fas_monai.runs.migrations.paths import moved_from

if TYPE_CHECKING:
    from fas_monai.runs.folder import RunFolder
    from fas_monai.runs.predictor import Predictor
    from fas_monai.runs.trained import TrainedModel

__all__ = ["Predictor", "RunFolder", "TrainedModel"]

_SOURCES = {
    "Predictor": "fas_monai.runs.predictor:Predictor",
    "RunFolder": "fas_monai.runs.folder:RunFolder",
    "TrainedModel": "fas_monai.runs.trained:TrainedModel",
    # The first step of every config of formats 1 to 3, which stops there with the way to upgrade it.
    "start": "fas_monai.runs.migrations.configs:refuse_outdated_config",
}

__getattr__ = lazy_names(__name__, _SOURCES | moved_from(__name__))
