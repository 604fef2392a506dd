"""The bundles' networks."""

from fas_monai.networks.classifier import Classifier

__all__ = ["Classifier"]
