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
    sets, kinds = [np.arange(len(label)), *subsets], np.unique(strata)
    parts = [rows[strata[rows] == kind] for rows in sets for kind in kinds]
    ((_, *tallies),) = bootstrap([ModelScores(score)], label, patient, parts, replicates, 0, int)
    found, rng = [], np.random.default_rng(0)
    for start in range(0, len(parts), len(kinds)):
        places = [place for place in range(start, start + len(kinds)) if tallies[place]["auc"].defined] or [start]
        if len(places) == 1:
            found.append(tallies[places[0]]["auc"])
            continue
        weights, rows = [label[parts[place]].sum() for place in places], np.concatenate([parts[p] for p in places])
        values = np.average([tallies[place]["auc"].plain for place in places], axis=0, weights=weights)
        negative, positive = patients_by_class(label[rows], patient[rows])
        found.append(make_draws(values, min(negative, positive), auc_variance(positive, negative), rng))
    return found
