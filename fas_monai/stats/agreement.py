"""How well predicted classes agree with the true ones: the confusion matrix, Cohen's kappa and accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.sparse import csr_array

from fas_monai.stats.intervals import Estimate, make_draws, percentile_interval
from fas_monai.stats.power import share_variance
from fas_monai.stats.resampling import bootstrap_weights
from fas_monai.stats.roc import ratio


@dataclass(frozen=True)
class Agreement:
    """`confusion` has a row for each true class, and a column for each predicted one."""

    confusion: np.ndarray
    patients: int
    kappa: Estimate
    accuracy: Estimate


def kappa(confusion: np.ndarray, quadratic: bool) -> np.ndarray:
    """Cohen's kappa of confusion matrices in the last two axes, or NaN where only one true class occurs.

    >>> float(kappa(np.array([[3, 1], [1, 3]]), quadratic=False))
    0.5
    """
    codes = np.arange(confusion.shape[-1])
    distance = np.subtract.outer(codes, codes)
    cost = distance**2 if quadratic else distance != 0
    true, predicted = confusion.sum(axis=-1), confusion.sum(axis=-2)
    by_chance = ((true @ cost) * predicted).sum(axis=-1) * (np.count_nonzero(true, axis=-1) > 1)
    return 1 - ratio((confusion * cost).sum(axis=(-2, -1)) * true.sum(axis=-1), by_chance)


def _kappa_estimate(values: np.ndarray) -> Estimate:
    """Kappa with its percentile interval, or with none if the replicates do not vary, as when all are right."""
    value, replicates = float(values[0]), values[1:][~np.isnan(values[1:])]
    if np.isnan(value) or len(replicates) < 2 or np.ptp(replicates) < 1e-12:
        return Estimate(value)
    low, high = percentile_interval(replicates)
    return Estimate(value, float(replicates.std(ddof=1)), min(low, value), max(high, value))


def agreements(
    true: np.ndarray,
    predicted: np.ndarray,
    patient: np.ndarray,
    subsets: Sequence[np.ndarray],
    *,
    classes: int,
    quadratic: bool,
    replicates: int,
    seed: int,
) -> list[Agreement]:
    """The agreement in each subset of the rows, with intervals from a bootstrap of whole patients."""
    cell, rng = true * classes + predicted, np.random.default_rng([seed, 3])
    cells = [csr_array((np.ones(len(rows)), (cell[rows], rows)), shape=(classes**2, len(cell))) for rows in subsets]
    parts: list[list[np.ndarray]] = [[] for _ in subsets]
    for weights in chain([np.ones((1, len(cell)))], bootstrap_weights(patient, replicates, rng)):
        columns = np.ascontiguousarray(weights.T, float)
        for chunks, counter in zip(parts, cells, strict=True):
            confusion = (counter @ columns).T.reshape(-1, classes, classes)
            accuracy = ratio(np.trace(confusion, axis1=1, axis2=2), confusion.sum(axis=(1, 2)))
            chunks.append(np.stack([kappa(confusion, quadratic), accuracy]))
    results = []
    for rows, chunks in zip(subsets, parts, strict=True):
        (kappas, accuracies), patients = np.concatenate(chunks, axis=1), len(np.unique(patient[rows]))
        confusion = np.bincount(cell[rows], minlength=classes**2).reshape(classes, classes)
        estimate = make_draws(accuracies, patients, share_variance(patients), rng).estimate
        results.append(Agreement(confusion, patients, _kappa_estimate(kappas), estimate))
    return results
