"""Glue for ignite engines and MONAI's trainers."""

from fas_monai.fairness.handlers.fas import FASHandler
from fas_monai.fairness.handlers.metrics import ESAUC, EquityScaled

__all__ = ["ESAUC", "EquityScaled", "FASHandler"]
