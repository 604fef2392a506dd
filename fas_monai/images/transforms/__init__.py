"""The one preprocessing chain, for training and inference."""

from fas_monai.images.transforms.dictionary import LoadImageFiled, PrepareRetinad
from fas_monai.images.transforms.preparation import Preparation

__all__ = ["LoadImageFiled", "Preparation", "PrepareRetinad"]
