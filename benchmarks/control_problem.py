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


def main(seeds=(0, 1, 2)):
    """Every method at a batch of 32, and then plain training and FAS at each batch size and size of the minority.

    A batch of 2 is slow, so outside the control problem it runs with the first seed alone.
    """
    torch.set_num_threads(1)
    cases = [(problem, method, 32, share) for problem, share in SHARES.items() for method in METHODS]
    grid = [("control", SHARES["control"])] + [(name, share) for name in list(SHARES)[1:] for share in (0.02, 0.2)]
    cases += [(name, method, size, share) for name, share in grid for size in RECIPES for method in ("plain", "fas")]
    for problem, method, size, share in dict.fromkeys(cases):
        means = mean_of_seeds(problem, method, size, share, seeds[:1] if size == 2 and problem != "control" else seeds)
        result = "  ".join(f"{name} {value:.3f}" for name, value in means.items())
        print(f"{problem:8} {method:20} batch {size:<4} minority {share:<4.0%} {result}", flush=True)
    for size, method in product((8000, 2000), ("plain", "fas", "fas by weights")):
        means = pd.DataFrame([with_many_features(method, size, seed) for seed in seeds]).mean()
        print(f"swapped, 400 features, {size} samples, {method}: {means.round(3).to_dict()}", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
