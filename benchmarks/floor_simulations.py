"""How often every group truly meets a sensitivity floor, on synthetic test sets with three groups."""

import fire
import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from benchmarks.simulations import BETWEEN_EYES
from fas_monai.stats.floor import sensitivity_floor
from fas_monai.stats.groups import Groups

# Each group's positive patients and AUC. One clearly worse group is the hard case, since its bound alone decides.
MODELS = {
    "equal groups": ((200, 100, 50), (0.90, 0.90, 0.90)),
    "a large worse group": ((100, 100, 300), (0.95, 0.95, 0.80)),
    "a small worse group": ((200, 100, 30), (0.95, 0.95, 0.80)),
}
# The fewest and the most positive eyes of a patient, and the correlation of their scores.
EYES = {
    "one": (1, 1, 0),
    "two, correlated": (2, 2, BETWEEN_EYES),
    "two, correlated 0.9": (2, 2, 0.9),
    "one or two, correlated 0.9": (1, 2, 0.9),
}


def one_run(model, eyes, floor, rng):
    """Only positive rows set the threshold, and the negative scores are standard normal."""
    (sizes, aucs), (fewest, most, correlation) = MODELS[model], EYES[eyes]
    patient = np.arange(sum(sizes)).repeat(rng.integers(fewest, most + 1, sum(sizes)))
    group, means = np.arange(3).repeat(sizes)[patient], np.sqrt(2) * ndtri(aucs)
    score = means[group] + np.sqrt(correlation) * rng.standard_normal(sum(sizes))[patient]
    score += np.sqrt(1 - correlation) * rng.standard_normal(len(patient))
    groups, label = Groups(group, ["a", "b", "c"]), np.ones(len(score))
    found = sensitivity_floor(score, label, patient, groups, floor)
    thresholds = {
        "the floor's threshold": found.threshold,
        "ignoring patients": sensitivity_floor(score, label, np.arange(len(score)), groups, floor).threshold,
        "observed sensitivity": min(np.quantile(score[group == code], 1 - floor, method="lower") for code in range(3)),
        "pooled": found.pooled.threshold,
    }
    lowest = {name: ndtr(means.min() - threshold) for name, threshold in thresholds.items()}
    met = {name: value >= floor for name, value in lowest.items()}
    return met | {"mean lowest sensitivity": lowest["the floor's threshold"]}


def simulate(model, eyes, runs, floor=0.85, seed=0):
    rng = np.random.default_rng([seed, list(MODELS).index(model), list(EYES).index(eyes)])
    return pd.DataFrame([one_run(model, eyes, floor, rng) for _ in range(runs)]).mean()


def main(runs=2000, floor=0.85, seed=0):
    table = {(model, eyes): simulate(model, eyes, runs, floor, seed) for model in MODELS for eyes in EYES}
    print(pd.DataFrame(table).T.round(3).to_string())


if __name__ == "__main__":
    fire.Fire(main)
