"""Many ridge logistic regressions on one table of features at once, as cross-validation needs.

scikit-learn's takes no offset, so it cannot shrink toward an earlier model, and it fits one model at a time.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


@dataclass(frozen=True)
class Components:
    """Standardised features in their principal axes: `values` is `(features - centre) @ axes`.

    A row's mean squared length is 1, so weights of standard deviation s move a logit by about s.
    """

    values: np.ndarray
    centre: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, most: int = 512) -> "Components":
        features = features.astype(np.float64)
        centre, spread = features.mean(axis=0), features.std(axis=0)
        # The floor keeps a feature that hardly varies here from swamping the others on new images.
        scale = np.maximum(spread, 0.5 * spread.mean() + 1e-9)
        scale *= max(np.linalg.norm(spread / scale), 1.0)
        scaled = (features - centre) / scale
        axes = np.linalg.svd(scaled, full_matrices=False)[2][:most].T
        return cls(scaled @ axes, centre, axes / scale[:, None])


def cross_entropy(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, logits) - targets * logits


def fit_logistic(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, priors: np.ndarray, offset: np.ndarray | float = 0.0
) -> np.ndarray:
    """The coefficients, of shape (models, columns), of logits `offset + coefficients @ design.T`.

    Args:
        design: of shape (rows, columns). The fit is quick if the columns are about orthogonal.
        targets: 0 or 1, of shape (rows,) or (models, rows).
        weights: of each row in each model, of shape (models, rows).
        priors: each coefficient's standard deviation about zero, which broadcasts to the result. Zero fixes it.
        offset: of shape (rows,).
    """
    # A diagonal preconditioner: it evens out the curvature, so that one run of L-BFGS fits all the models.
    scale = priors / np.sqrt(1 + 0.1 * priors**2 * (weights @ design**2))
    penalty = np.divide(scale, priors, out=np.ones(scale.shape), where=priors > 0) ** 2

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        point = flat.reshape(scale.shape)
        logits = offset + (point * scale) @ design.T
        value = (weights * cross_entropy(logits, targets)).sum() + (penalty * point**2).sum() / 2
        return value, ((weights * (expit(logits) - targets)) @ design * scale + penalty * point).ravel()

    options = {"gtol": 1e-4, "ftol": 0, "maxiter": 500, "maxcor": 5}
    result = minimize(objective, np.zeros(scale.size), jac=True, method="L-BFGS-B", options=options)
    return result.x.reshape(scale.shape) * scale


def patient_folds(patient: np.ndarray, label: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold, grouped by patient and stratified by the patient's share of positive rows."""
    patient = np.unique(patient, return_inverse=True)[1]
    share = np.bincount(patient, label) / np.bincount(patient)
    return (np.argsort(np.lexsort([rng.random(len(share)), share])) % folds)[patient]
