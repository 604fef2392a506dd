"""From a manifest to the batches of a training run."""

from fas_monai.training.datasets.loading import CohortDataset, training_loader, validation_loader

__all__ = ["CohortDataset", "training_loader", "validation_loader"]
