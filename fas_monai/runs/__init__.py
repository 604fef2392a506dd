"""What the bundles' configs wire together. Users reach it through the configs' keys."""

from fas_monai.runs.augmentation import BatchAugmentation
from fas_monai.runs.backends import seed_all
from fas_monai.runs.cache import Cachedd
from fas_monai.runs.dataset import ImageDataset, TrainingDataset
from fas_monai.runs.epochs import EpochKeeper
from fas_monai.runs.evaluation import Evaluation
from fas_monai.runs.features import FrozenFeatures
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.forward import TrainingInferer
from fas_monai.runs.inference import Inference
from fas_monai.runs.methods import BaselineHandler, baseline_loss, prepare_batch
from fas_monai.runs.progress import Progress
from fas_monai.runs.settings import EvaluateSettings, InferenceSettings, RecipeFlags, TrainSettings
from fas_monai.runs.startup import bundle_root, start
from fas_monai.runs.trained import TrainedModel
from fas_monai.runs.training import Training

__all__ = [
    "BaselineHandler",
    "BatchAugmentation",
    "Cachedd",
    "EpochKeeper",
    "EvaluateSettings",
    "Evaluation",
    "FrozenFeatures",
    "ImageDataset",
    "Inference",
    "InferenceSettings",
    "Progress",
    "RecipeFlags",
    "RunFolder",
    "TrainSettings",
    "TrainedModel",
    "Training",
    "TrainingDataset",
    "TrainingInferer",
    "baseline_loss",
    "bundle_root",
    "prepare_batch",
    "seed_all",
    "start",
]
