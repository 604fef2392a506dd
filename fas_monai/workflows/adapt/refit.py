"""Refits a last layer by ridge logistic regression, shrunk toward the old layer."""

from dataclasses import dataclass

import numpy as np

from fas_monai.stats.logistic import Components, cross_entropy, fit_logistic, patient_folds

FOLDS = 10
FEWEST_PATIENTS = 5  # Of each class.
# How far the features may move a logit, as a prior's standard deviation. A larger one gained no more, and could lose.
STRENGTHS = np.array([0, 0.5, 1, 2])
_PENALTIES = 0.25 * STRENGTHS**2  # The held-out log-likelihood that each strength must gain to be chosen.
_INTERCEPT_PRIOR, _SLOPE_PRIOR = 5.0, 0.3


@dataclass(frozen=True)
class Correction:
    """The new logit is `slope * logit + features @ weight + bias`.

    `held_out` has the slope and the rest of that sum for each row, from a fit that left out the row's patient.
    """

    strength: float
    slope: float
    weight: np.ndarray
    bias: float
    held_out: tuple[np.ndarray, np.ndarray]

    @classmethod
    def none(cls, rows: int, width: int) -> "Correction":
        return cls(0.0, 1.0, np.zeros(width), 0.0, (np.ones(rows), np.zeros(rows)))

    def __call__(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        return self.slope * logits + features @ self.weight + self.bias

    def cross_fitted(self, logits: np.ndarray) -> np.ndarray:
        return self.held_out[0] * logits + self.held_out[1]


def refit(features: np.ndarray, logits: np.ndarray, labels: np.ndarray, patient: np.ndarray, seed: int) -> Correction:
    """Cross-validation by patient chooses the strength. A row whose label is NaN is scored, and not learned from."""
    patient, labelled, labels = np.unique(patient, return_inverse=True)[1], ~np.isnan(labels), np.nan_to_num(labels)
    # A patient's images are correlated, so n of them together weigh sqrt(n).
    weights = labelled / np.sqrt(np.maximum(np.bincount(patient, labelled), 1))[patient]
    components, centre = Components.of(features), logits.mean()
    design = np.c_[np.ones(len(logits)), logits - centre, components.values]
    fold = patient_folds(patient, labels, FOLDS, np.random.default_rng(seed))
    used = fold != np.arange(FOLDS + 1)[:, None]  # The last fit has every row.
    priors = np.repeat(STRENGTHS, len(used))[:, None] * np.ones(design.shape[1])
    priors[:, :2] = _INTERCEPT_PRIOR, _SLOPE_PRIOR
    fits = fit_logistic(design, labels, np.tile(used * weights, (len(STRENGTHS), 1)), priors, logits)
    fits = fits.reshape(len(STRENGTHS), len(used), -1)
    held_out = logits + (fits @ design.T)[:, fold, np.arange(len(fold))]
    best = int(np.argmin(cross_entropy(held_out, labels) @ weights + _PENALTIES))
    if STRENGTHS[best] == 0:
        return Correction.none(*features.shape)
    (intercept, extra_slope), weight = fits[best, -1, :2], components.axes @ fits[best, -1, 2:]
    bias, slopes = intercept - extra_slope * centre - components.centre @ weight, 1 + fits[best, fold, 1]
    return Correction(float(STRENGTHS[best]), 1 + extra_slope, weight, bias, (slopes, held_out[best] - slopes * logits))
