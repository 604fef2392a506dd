"""The bundles' networks."""

from fas_monai.networks.classifier import Calibrated, Classifier, Design
from fas_monai.networks.own import OwnClassifier
from fas_monai.networks.transfer import GroupClassifier

__all__ = ["Calibrated", "Classifier", "Design", "GroupClassifier", "OwnClassifier"]
