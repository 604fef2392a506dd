"""How often a cross-validated AUC's 95% interval covers the truth, on synthetic features with and without signal."""

import logging

import fire
import numpy as np
import pandas as pd
from scipy.special import expit, ndtr, ndtri

from fas_monai.stats.bootstrap import ModelScores, bootstrap
from fas_monai.stats.intervals import allowing_for_folds
from fas_monai.stats.roc import observed
from fas_monai.tables.splits import fold_splits
from fas_monai.tables.tasks.calibration import fit_platt

FEATURES, EPOCHS, PREVALENCE, BETWEEN_EYES = 32, 8, 0.3, 0.7


def fold_model(x, label, split, rng):
    """A logistic regression's weights, at its best epoch on validation and calibrated there. The last is the bias."""
    train, val = (np.flatnonzero(split == name) for name in ("train", "val"))
    weights, epochs = rng.normal(0, 0.01, x.shape[1]), []
    for _ in range(EPOCHS):
        for batch in np.array_split(rng.permutation(train), -(-len(train) // 64)):
            weights = weights - 0.1 * x[batch].T @ (expit(x[batch] @ weights) - label[batch]) / len(batch)
        epochs.append(weights)
    weights = max(epochs, key=lambda own: observed(x @ own, label, val).auc()[0])
    slope, intercept = fit_platt(x[val] @ weights, label[val])
    return slope * weights + intercept * (np.arange(len(weights)) == FEATURES)


def true_auc(models, shift):
    """Of these models' pooled scores, on new patients. The positive class is shifted along the first feature."""
    variances, bias = (models[:, :-1] ** 2).sum(axis=1), models[:, -1]
    return ndtr(
        np.subtract.outer(models[:, 0] * shift + bias, bias) / np.sqrt(np.add.outer(variances, variances))
    ).mean()


def one_run(patients, folds, best_auc, replicates, rng):
    """Each patient has two eyes with one label, and their features correlate."""
    patient, shift = np.arange(patients).repeat(2), np.sqrt(2) * ndtri(best_auc)
    label = (rng.random(patients) < PREVALENCE).astype(np.int8)[patient]
    x = np.sqrt(BETWEEN_EYES) * rng.standard_normal((patients, FEATURES))[patient]
    x = np.c_[x + np.sqrt(1 - BETWEEN_EYES) * rng.standard_normal(x.shape), np.ones(len(x))]
    x[:, 0] += shift * label
    splits = fold_splits(patient, label, np.zeros(len(x)), 0, None, folds)
    models = np.array([fold_model(x, label, split, rng) for split in splits])
    score = expit((x * models[np.argmax(np.array(splits) == "test", axis=0)]).sum(axis=1))
    plain = bootstrap([ModelScores(score)], label, patient, [], replicates, 0, int)[0][0]["auc"].estimate
    audited, truth = allowing_for_folds(plain), true_auc(models, shift)
    return {
        "auc": plain.value,
        "true auc": truth,
        "covers": audited.low <= truth <= audited.high,
        "the bootstrap alone covers": plain.low <= truth <= plain.high,
    }


def simulate(patients, folds, best_auc, runs, replicates=300, seed=0):
    logging.getLogger(fit_platt.__module__).setLevel(logging.ERROR)  # It warns of each model without signal.
    rng = np.random.default_rng([seed, patients, folds, round(100 * best_auc)])
    return pd.DataFrame([one_run(patients, folds, best_auc, replicates, rng) for _ in range(runs)]).mean()


def main(runs=500, replicates=300, seed=0):
    designs = ((300, 5, 0.5), (1500, 5, 0.5), (1500, 5, 0.6), (1500, 5, 0.8))
    table = {design: simulate(*design, runs, replicates, seed) for design in designs}
    print(pd.DataFrame(table).rename_axis(columns=["patients", "folds", "best auc"]).round(3).to_string())


if __name__ == "__main__":
    fire.Fire(main)
