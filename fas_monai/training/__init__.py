"""What a bundle's `train.json` wires around MONAI's `SupervisedTrainer`."""

from fas_monai.training.augmentation import BatchAugmentation
from fas_monai.training.epochs import EpochKeeper
from fas_monai.training.forward import TrainingInferer
from fas_monai.training.job import Training
from fas_monai.training.progress import Progress

__all__ = ["BatchAugmentation", "EpochKeeper", "Progress", "Training", "TrainingInferer"]
