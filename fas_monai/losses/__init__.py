"""Fair Adaptive Scaling."""

from fas_monai.losses.fas import FASLossWrapper

__all__ = ["FASLossWrapper"]
