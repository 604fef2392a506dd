"""Glue for ignite engines and MONAI's trainers."""

from fas_monai.handlers.es_auc import ESAUC
from fas_monai.handlers.fas import FASHandler

__all__ = ["ESAUC", "FASHandler"]
