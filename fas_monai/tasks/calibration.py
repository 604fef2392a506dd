"""The calibration and the decision threshold, from the validation split."""

import logging

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from fas_monai.stats.roc import at_least, observed

logger = logging.getLogger(__name__)


def fit_platt(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Platt's slope and intercept. Unlike scikit-learn's, the slope stays positive, so the AUC stays as it was."""
    positives, negatives = int(labels.sum()), int((labels == 0).sum())
    # Platt's softened targets keep the slope finite when the classes separate.
    target = np.where(labels == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    centre, scale = logits.mean(), max(logits.std(), 1e-2)
    x = (logits - centre) / scale

    def cross_entropy(line: np.ndarray) -> tuple[float, np.ndarray]:
        z = line[0] * x + line[1]
        error = expit(z) - target
        return float(np.mean(np.logaddexp(0, z) - target * z)), np.array([np.mean(error * x), error.mean()])

    lowest = 0.05
    slope, intercept = minimize(cross_entropy, [1, 0], jac=True, bounds=[(lowest, None), (None, None)], tol=1e-12).x
    if slope <= lowest:
        logger.warning("The model does not separate the classes on the validation split.")
    return float(slope / scale), float(intercept - slope * centre / scale)


def choose_threshold(
    probabilities: np.ndarray, labels: np.ndarray, specificity: float | None, sensitivity: float | None
) -> float:
    """The threshold that just meets the target, halfway between two scores so that rounding flips no decision."""
    curve = observed(probabilities, labels, np.arange(len(labels)))
    if sensitivity:
        edge = curve.ranking.positive_scores[-at_least(sensitivity, curve.positives[0])]
    else:
        edge = curve.threshold_at(specificity or 0.9)[0]
    below = probabilities[probabilities < edge].max(initial=0.0)
    return float((below + probabilities[probabilities >= edge].min(initial=1.0)) / 2)
