"""A run's folder, its trained model, and the scoring of images with it."""

from fas_monai.migrations.configs import refuse_outdated_config as start
from fas_monai.runs.evaluation import Evaluation
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.inference import Inference
from fas_monai.runs.predictor import Predictor
from fas_monai.runs.trained import TrainedModel

# `start` is the first step of every config of an earlier release, which stops there with the way to upgrade it.
__all__ = ["Evaluation", "Inference", "Predictor", "RunFolder", "TrainedModel", "start"]
