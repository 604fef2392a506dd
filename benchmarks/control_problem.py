"""A linear model on synthetic data, whose minority has its signal in another feature, wrong labels, or no fault."""

from itertools import product

import fire
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.methods import METHODS, Recipe, train
from fas_monai import compute_es_auc

RECIPES = {2: Recipe(2, 0.002, 5), 32: Recipe(32, 0.01, 10), 128: Recipe(128, 0.02, 10)}
SHARES = {"control": 0.08, "random": 0.1, "swapped": 0.05, "no gap": 0.08}


def sample(size, rng, share, gap):
    label, group = rng.random(size) < 0.3, (rng.random(size) < share).astype(int)
    features = rng.standard_normal((size, 8))
    features[np.arange(size), group * gap] += 2 * (label - 0.5)
    return torch.tensor(features).float(), torch.tensor(label).float(), torch.tensor(group)


def train_and_test(problem, method, batch_size, share, seed):
    """Trains on 4,000 samples, and scores 40,000 fresh ones with clean labels."""
    rng = np.random.default_rng(seed)
    x, y, group = sample(4000, rng, share, gap=problem == "control")
    wrong = {"random": torch.tensor(rng.random(len(y)) < 0.3).float(), "swapped": 1 - y}.get(problem, y)
    model = train(method, x, y.where(group == 0, wrong), group, RECIPES[batch_size], seed)
    x, y, group = sample(40_000, rng, share, gap=problem == "control")
    score = model.logits(x, group)
    return {
        "auc": roc_auc_score(y, score),
        "minority_auc": roc_auc_score(y[group == 1], score[group == 1]),
        "es_auc": compute_es_auc(score, y, group),
        "gave_up": len(model.given_up),
    }


def with_many_features(method, size, seed):
    """A group of 5% has swapped labels, and the model has 400 features with which to learn them by heart."""
    rng = np.random.default_rng(seed)
    x = torch.tensor(rng.standard_normal((size + 4000, 400), np.float32))
    y, group = torch.tensor(rng.random(len(x)) < 0.3).float(), (torch.arange(len(x)) % 20 == 0).long()
    x[:, :20] += 0.4 * (y[:, None] - 0.5)
    data = [part[:size] for part in (x, y.where(group == 0, 1 - y), group)]
    model = train(method, *data, Recipe(100, 0.002, 40_000 // size, bundle_like=True), seed)
    return {"auc": roc_auc_score(y[size:], model.logits(x[size:], group[size:])), "gave_up": len(model.given_up)}


def mean_of_seeds(problem, method, batch_size=32, share=None, seeds=(0, 1, 2)):
    runs = [train_and_test(problem, method, batch_size, share or SHARES[problem], seed) for seed in seeds]
    return pd.DataFrame(runs).mean()


def main(methods=METHODS, seeds=(0, 1, 2), batch_size=32):
    """Print each method's results on each problem, and then with swapped labels that can be learned by heart."""
    torch.set_num_threads(1)
    for problem, method in product(SHARES, methods):
        means = mean_of_seeds(problem, method, batch_size, seeds=seeds)
        print(f"{problem}, {method}: {means.round(3).to_dict()}", flush=True)
    for size, method in product((8000, 2000), methods):
        means = pd.DataFrame([with_many_features(method, size, seed) for seed in seeds]).mean()
        print(f"swapped, 400 features, {size} samples, {method}: {means.round(3).to_dict()}", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
