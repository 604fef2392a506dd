"""Glue for ignite engines and MONAI's trainers."""

from fas_monai.handlers.fas import FASHandler
from fas_monai.handlers.metrics import ESAUC, EquityScaled

__all__ = ["ESAUC", "EquityScaled", "FASHandler"]
