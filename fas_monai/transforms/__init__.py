"""The one preprocessing chain, for training and inference."""

from fas_monai.transforms.dictionary import LoadImageFiled, Prepared

__all__ = ["LoadImageFiled", "Prepared"]
