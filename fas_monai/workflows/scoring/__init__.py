"""The jobs of a bundle's `evaluate.json` and `inference.json`."""

from fas_monai.workflows.scoring.evaluation import Evaluation
from fas_monai.workflows.scoring.inference import Inference

__all__ = ["Evaluation", "Inference"]
