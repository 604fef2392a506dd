"""How well one variable predicts a label: the cross-validated AUC of a histogram classifier, with folds by patient.

The classifier cuts the variable's order into bins and predicts each bin's share of positive rows. So it finds a trend,
a run of cases in the middle of the order, and a category alike. The AUC is the mean over the folds, and its standard
error is that of the influence curve, summed by patient (LeDell, Petersen and van der Laan 2015, R's cvAUC).
In the AUC, each patient of a class has the same weight. Otherwise one with dozens of images could decide a fold.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from fas_monai.stats.logistic import patient_folds
from fas_monai.stats.power import auc_variance, score_limit

FOLDS = 5


def quantile_bins(values: np.ndarray, patients: int) -> np.ndarray:
    """Each row's bin, of as many as the square root of the number of patients. Equal values share a bin.

    >>> quantile_bins(np.array([10, 20, 30, 40, 50, 60]), patients=9).tolist()
    [0, 0, 1, 1, 2, 2]
    """
    count = math.isqrt(patients)
    distinct, codes = np.unique(values, return_inverse=True)
    return codes if len(distinct) <= count else ((rankdata(codes) - 0.5) * count // len(codes)).astype(np.intp)


class CrossValidatedAUC(NamedTuple):
    """`positives` and `negatives` count patients."""

    value: float
    se: float
    positives: int
    negatives: int

    def interval(self, tests: int) -> tuple[float, float]:
        """The 95% interval that holds for this many AUCs at once (Bonferroni).

        It spans the score interval, as the standard error of a few patients can be 0. It is widened by sqrt(2), for
        the reason that `intervals.allowing_for_folds` gives.
        """
        z = math.sqrt(2) * ndtri(1 - 0.025 / tests)
        low, high = score_limit(self.value, auc_variance(self.positives, self.negatives), np.array([-z, z])).tolist()
        return max(min(low, self.value - z * self.se), 0.0), min(max(high, self.value + z * self.se), 1.0)


class PatientFolds:
    """Stratified folds of whole patients. `label` is 0 or 1, and `patient` a whole number, for each row."""

    def __init__(self, label: np.ndarray, patient: np.ndarray) -> None:
        ids, self.patient = np.unique(patient, return_inverse=True)
        self.label, self.patients = label.astype(np.intp), len(ids)
        has_negative, has_positive = (np.bincount(self.patient[label == c], minlength=len(ids)) > 0 for c in (0, 1))
        self.positives, self.negatives = int(has_positive.sum()), int(has_negative.sum())
        # Patients with both labels come between the others, so the patients of each class are dealt out in one run.
        stratum = (has_positive.astype(int) - has_negative)[self.patient]
        self.fold = patient_folds(self.patient, stratum, FOLDS, np.random.default_rng(0))
        of_class = 2 * self.patient + self.label
        self.weight = 1 / np.bincount(of_class)[of_class]

    @property
    def has_both_classes(self) -> bool:
        """Whether every fold has."""
        return min(self.positives, self.negatives) >= FOLDS

    def auc(self, bins: np.ndarray) -> CrossValidatedAUC:
        """Rows of one fold, class and bin are alike, so most steps work on the table of their counts."""
        shape = FOLDS, 2, int(bins.max()) + 1
        cell = np.ravel_multi_index((self.fold, self.label, bins), shape)
        counts, tested = (np.bincount(cell, weight, math.prod(shape)).reshape(shape) for weight in (None, self.weight))
        trained = counts.sum(axis=0) - counts
        cases, rows = trained[:, 1], trained.sum(axis=1)
        all_cases, all_rows = cases.sum(axis=1, keepdims=True), rows.sum(axis=1, keepdims=True)
        # One more row at the prevalence gives an empty bin a score. With one division, equal shares tie exactly.
        score = (cases * all_rows + all_cases) / ((rows + 1) * all_rows)
        above = (np.sign(score[:, :, None] - score[:, None, :]) + 1) / 2
        sizes = tested.sum(axis=2, keepdims=True)
        negative, positive = np.moveaxis(tested / sizes, 1, 0)
        # For a row in each cell, the share of the other class that it is ranked correctly against.
        placement = np.stack([np.einsum("fij,fi->fj", above, positive), np.einsum("fij,fj->fi", above, negative)], 1)
        aucs = (placement[:, 1] * positive).sum(axis=1)
        influence = (placement - aucs[:, None, None]) / sizes / FOLDS
        se = np.linalg.norm(np.bincount(self.patient, self.weight * influence.ravel()[cell]))
        return CrossValidatedAUC(float(aucs.mean()), float(se), self.positives, self.negatives)
