"""An AUC that ranks cases only within their stratum, for scores that are on another scale in each."""

from collections.abc import Sequence

import numpy as np

from fas_monai.stats.bootstrap import ModelScores, bootstrap
from fas_monai.stats.intervals import Draws, make_draws
from fas_monai.stats.power import auc_variance, patients_by_class


def stratified_aucs(
    score: np.ndarray,
    label: np.ndarray,
    patient: np.ndarray,
    strata: np.ndarray,
    subsets: Sequence[np.ndarray],
    replicates: int,
) -> list[Draws]:
    """For all rows and then each subset, the mean of the strata's AUCs, weighted by their positive cases.

    That is the covariate-adjusted AUC of Janes and Pepe (2009). A stratum that lacks a class is left out.
    """
    sets, levels = [np.arange(len(label)), *subsets], np.unique(strata)
    parts = [rows[strata[rows] == level] for rows in sets for level in levels]
    ((_, *tallies),) = bootstrap([ModelScores(score)], label, patient, parts, replicates, 0, int)
    aucs, rng = [], np.random.default_rng(0)
    for start in range(0, len(parts), len(levels)):
        indices = [i for i in range(start, start + len(levels)) if tallies[i]["auc"].defined] or [start]
        if len(indices) == 1:
            aucs.append(tallies[indices[0]]["auc"])
            continue
        weights, rows = [label[parts[i]].sum() for i in indices], np.concatenate([parts[i] for i in indices])
        values = np.average([tallies[i]["auc"].plain for i in indices], axis=0, weights=weights)
        negative, positive = patients_by_class(label[rows], patient[rows])
        aucs.append(make_draws(values, min(negative, positive), auc_variance(positive, negative), rng))
    return aucs
