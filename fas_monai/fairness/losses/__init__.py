"""Fair Adaptive Scaling."""

from fas_monai.fairness.losses.fas import FASLossWrapper

__all__ = ["FASLossWrapper"]
