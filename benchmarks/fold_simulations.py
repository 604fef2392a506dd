"""How often the AUC's 95% interval covers 0.5 in cross-validation, on synthetic features that hold no signal."""

import logging

import fire
import numpy as np
import pandas as pd
from scipy.special import expit

from fas_monai.data.split import fold_splits
from fas_monai.stats.bootstrap import Model, bootstrap
from fas_monai.stats.roc import observed
from fas_monai.tasks.calibration import fit_platt

FEATURES, EPOCHS, PREVALENCE, BETWEEN_EYES = 32, 8, 0.3, 0.7


def fold_scores(x, label, split, rng):
    """Train a logistic regression, keep its best epoch on validation, calibrate it there and score the test rows."""
    train, val, test = (np.flatnonzero(split == name) for name in ("train", "val", "test"))
    weights, epochs = rng.normal(0, 0.01, x.shape[1]), []
    for _ in range(EPOCHS):
        for batch in np.array_split(rng.permutation(train), -(-len(train) // 64)):
            weights = weights - 0.1 * x[batch].T @ (expit(x[batch] @ weights) - label[batch]) / len(batch)
        epochs.append(weights)
    logits = x @ max(epochs, key=lambda own: observed(x @ own, label, val).auc()[0])
    slope, intercept = fit_platt(logits[val], label[val])
    return expit(slope * logits[test] + intercept)


def auc_of(score, label, patient, replicates):
    patient = np.unique(patient, return_inverse=True)[1]
    return bootstrap([Model(score)], label, patient, [], replicates, 0, int)[0][0]["auc"].estimate


def one_run(patients, folds, replicates, rng):
    """Each patient has two eyes with one label, and their features correlate."""
    patient = np.arange(patients).repeat(2)
    label = (rng.random(patients) < PREVALENCE).astype(np.int8)[patient]
    x = np.sqrt(BETWEEN_EYES) * rng.standard_normal((patients, FEATURES))[patient]
    x = np.c_[x + np.sqrt(1 - BETWEEN_EYES) * rng.standard_normal(x.shape), np.ones(len(x))]
    splits, score = fold_splits(patient, label, np.zeros(len(x)), 0, None, folds), np.empty(len(x))
    for split in splits:
        score[split == "test"] = fold_scores(x, label, split, rng)
    first = splits[0] == "test"
    pooled = auc_of(score, label, patient, replicates)
    alone = auc_of(score[first], label[first], patient[first], replicates)
    return {
        "auc": pooled.value,
        "standard error": pooled.se,
        "covers": pooled.low <= 0.5 <= pooled.high,
        "lies above": pooled.low > 0.5,
        "one fold covers": alone.low <= 0.5 <= alone.high,
    }


def simulate(patients, folds, runs, replicates=500, seed=0):
    logging.getLogger(fit_platt.__module__).setLevel(logging.ERROR)  # It warns of each model without signal.
    rng = np.random.default_rng([seed, patients, folds])
    table = pd.DataFrame([one_run(patients, folds, replicates, rng) for _ in range(runs)])
    return pd.Series({**table.mean(), "standard deviation": table["auc"].std()})


def main(runs=600, replicates=500, seed=0):
    designs = ((300, 2), (300, 5), (1500, 5))
    table = {design: simulate(*design, runs, replicates, seed) for design in designs}
    print(pd.DataFrame(table).rename_axis(columns=["patients", "folds"]).round(4).to_string())


if __name__ == "__main__":
    fire.Fire(main)
