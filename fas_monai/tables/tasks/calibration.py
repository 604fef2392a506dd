"""The calibration of a model's probabilities, from the validation split."""

import logging

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

logger = logging.getLogger(__name__)

_LOWEST_SLOPE = 0.05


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

    slope, intercept = minimize(
        cross_entropy, [1, 0], jac=True, bounds=[(_LOWEST_SLOPE, None), (None, None)], tol=1e-12
    ).x
    if slope <= _LOWEST_SLOPE:
        logger.warning("The model does not separate the classes of the images that calibrate it.")
    return float(slope / scale), float(intercept - slope * centre / scale)


def fit_softmax(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """One positive slope for all classes and an intercept for each, of shape (2, classes)."""
    classes, counts = targets.shape[1], targets @ targets.sum(axis=0)
    soft = (targets * counts[:, None] + 1) / (counts[:, None] + classes)  # Platt's targets, for any number of classes.
    centre = logits.mean(axis=0)
    scale = max((logits - centre).std(), 1e-2)
    x = (logits - centre) / scale

    def cross_entropy(line: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(line[0] * x + line[1:], axis=1)
        error = (np.exp(logs) - soft) / len(x)
        return float(-(soft * logs).sum() / len(x)), np.array([(error * x).sum(), *error.sum(axis=0)])

    bounds = [(_LOWEST_SLOPE, None), *[(None, None)] * classes]
    slope, *intercepts = minimize(cross_entropy, [1, *[0] * classes], jac=True, bounds=bounds, tol=1e-12).x
    return np.array([np.full(classes, slope / scale), intercepts - slope * centre / scale])
