"""Calibration by logistic regression of the label on the logit (Van Calster et al., BMC Med 17:230, 2019).

Standard errors are cluster-robust (sandwich) ones, with a cluster for each patient.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, stdtrit

from fas_monai.stats.intervals import Estimate
from fas_monai.stats.logistic import cross_entropy

# Harrell's quantiles for 4 knots and for 3. The second is for data that the first separates.
_KNOTS = ((0.05, 0.35, 0.65, 0.95), (0.1, 0.5, 0.9))
_MOST_STEPS, _TOLERANCE, _CURVE_POINTS = 40, 1e-7, 120


@dataclass(frozen=True)
class _Fit:
    coefficients: np.ndarray
    covariance: np.ndarray
    critical: float

    def at(self, design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The linear predictor of each row, and its standard error."""
        return design @ self.coefficients, np.sqrt(np.abs(np.einsum("ij,jk,ik->i", design, self.covariance, design)))

    def estimate(self, index: int) -> Estimate:
        value, se = float(self.coefficients[index]), float(np.sqrt(self.covariance[index, index]))
        return Estimate(value, se, value - self.critical * se, value + self.critical * se)


@dataclass(frozen=True)
class CalibrationCurve:
    """The observed risk at each predicted probability, with its pointwise 95% interval."""

    predicted: np.ndarray
    observed: np.ndarray
    low: np.ndarray
    high: np.ndarray


def finite_logits(probability: np.ndarray) -> np.ndarray:
    """An exact 0 or 1 is taken for a rounded one, and put halfway to the nearest other value. NaN stays."""
    inside = probability[(probability > 0) & (probability < 1)]
    low, high = inside.min(initial=0.5) / 2, (1 - inside.max(initial=0.5)) / 2
    return np.where(probability == 0, logit(low), np.where(probability == 1, -logit(high), logit(probability)))


def _fit(design: np.ndarray, label: np.ndarray, patient: np.ndarray, offset: np.ndarray | float = 0.0) -> _Fit | None:
    """Newton's method with step halving. None if the likelihood has no maximum, as when the classes are separated."""
    coefficients = np.zeros(design.shape[1])

    def loss(point: np.ndarray) -> float:
        return cross_entropy(offset + design @ point, label).mean()

    for _ in range(_MOST_STEPS):
        fitted = expit(offset + design @ coefficients)
        information = design.T @ (design * (fitted * (1 - fitted))[:, None])
        if np.linalg.matrix_rank(information, hermitian=True) < len(coefficients):
            return None
        step = np.linalg.solve(information, design.T @ (label - fitted))
        if np.abs(step).max() < _TOLERANCE:
            break
        before = loss(coefficients)
        while loss(coefficients + step) > before + _TOLERANCE:
            step /= 2
        coefficients += step
    else:
        return None
    cluster = np.unique(patient, return_inverse=True)[1]
    scores = np.stack([np.bincount(cluster, column * (label - fitted)) for column in design.T])
    influence, clusters = np.linalg.solve(information, scores), scores.shape[1]
    return _Fit(coefficients, influence @ influence.T * clusters / (clusters - 1), stdtrit(clusters - 1, 0.975))


def calibration_intercept(logits: np.ndarray, label: np.ndarray, patient: np.ndarray) -> Estimate:
    """Calibration-in-the-large, with the slope fixed at 1. It is negative if the probabilities are too high."""
    fit = _fit(np.ones((len(logits), 1)), label, patient, logits)
    return fit.estimate(0) if fit else Estimate()


def calibration_slope(logits: np.ndarray, label: np.ndarray, patient: np.ndarray) -> Estimate:
    """It is below 1 if the probabilities are too extreme."""
    fit = _fit(np.column_stack([np.ones(len(logits)), logits]), label, patient)
    return fit.estimate(1) if fit else Estimate()


def _spline(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The basis of a restricted cubic spline, with its constant."""
    cubes = np.maximum(x[:, None] - knots, 0) ** 3
    differences = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    curved = (differences[:, :-1] - differences[:, -1:]) / (knots[-1] - knots[0])
    return np.column_stack([np.ones(len(x)), x, curved])


def calibration_curve(logits: np.ndarray, label: np.ndarray, patient: np.ndarray) -> CalibrationCurve | None:
    """A restricted cubic spline of the logit, over the range of the probabilities."""
    low, high = logits.min(), logits.max()
    predicted = np.linspace(expit(low), expit(high), _CURVE_POINTS)
    for quantiles in _KNOTS:
        knots = np.unique(np.quantile(logits, quantiles))
        if len(knots) > 2 and (fit := _fit(_spline(logits, knots), label, patient)):
            centre, se = fit.at(_spline(logit(predicted).clip(low, high), knots))
            return CalibrationCurve(predicted, *(expit(centre + side * fit.critical * se) for side in (0, -1, 1)))
    return None
