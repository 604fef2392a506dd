"""The bundles' networks."""

from fas_monai.networks.classifier import Classifier, Design
from fas_monai.networks.transfer import GroupClassifier

__all__ = ["Classifier", "Design", "GroupClassifier"]
