"""What the bundles' configs wire together. Users reach it through the configs' keys."""

from fas_monai.runs.dataset import Cachedd, ImageDataset
from fas_monai.runs.epochs import EpochKeeper, Progress
from fas_monai.runs.evaluation import Evaluation
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.inference import Inference
from fas_monai.runs.precision import TrainingInferer
from fas_monai.runs.settings import EvaluateSettings, InferenceSettings, TrainSettings
from fas_monai.runs.startup import start
from fas_monai.runs.trained import TrainedModel
from fas_monai.runs.training import Training

__all__ = [
    "Cachedd",
    "EpochKeeper",
    "EvaluateSettings",
    "Evaluation",
    "ImageDataset",
    "Inference",
    "InferenceSettings",
    "Progress",
    "RunFolder",
    "TrainSettings",
    "TrainedModel",
    "Training",
    "TrainingInferer",
    "start",
]
