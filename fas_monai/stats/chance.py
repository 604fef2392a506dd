"""The ES-AUC that a model with no gap between the groups would get from noise alone."""

from collections.abc import Callable

import numpy as np

from fas_monai.stats.equity import equity_scaled
from fas_monai.stats.intervals import Estimate, percentile_interval
from fas_monai.stats.resampling import permuted_groups
from fas_monai.stats.roc import Curves, Ranking, observed


def varies_within(group: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """The patients whose rows are not all in one group."""
    one = np.empty(patient.max() + 1, group.dtype)
    one[patient] = group
    return np.unique(patient[one[patient] != group])


def chance_range(
    score: np.ndarray,
    label: np.ndarray,
    group: np.ndarray,
    patient: np.ndarray,
    defined: list[int],
    replicates: int,
    rng: np.random.Generator,
    progress: Callable[[int], object],
) -> Estimate:
    """The mean and central 95% of ES-AUC under permutation of the `defined` groups, with a one-sided p-value."""
    auc = observed(score, label, np.arange(len(score))).auc()[0]
    rows = np.flatnonzero(np.isin(group, defined))
    ranking = Ranking(score[rows], label[rows], np.arange(len(rows)))

    def es_auc(groups: np.ndarray) -> np.ndarray:
        aucs = [Curves(ranking, (groups == code).view(np.int8)).auc() for code in defined]
        return equity_scaled(auc, np.stack(aucs, axis=-1))

    parts = []
    for groups in permuted_groups(group[rows], label[rows], patient[rows], replicates, rng):
        parts.append(es_auc(groups))
        progress(len(groups))
    draws = np.concatenate(parts)
    as_low = np.count_nonzero(draws <= es_auc(group[rows][None])[0] + 1e-12)
    return Estimate(draws.mean(), draws.std(ddof=1), *percentile_interval(draws), p=(as_low + 1) / (replicates + 1))
