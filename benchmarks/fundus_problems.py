"""Each method on a linear head over frozen features of real fundus photographs. See benchmarks/README.md."""

from pathlib import Path

import fire
import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

from benchmarks.fundus_features import features
from benchmarks.methods import METHODS, Recipe, train

RECIPE = Recipe(batch_size=64, learning_rate=0.001, epochs=12, bundle_like=True)
FLIPPED = {"noisy": 0.3, "swapped": 1.0}
PROBLEMS = (*FLIPPED, "sites", "confounded")


def table(problem, data, seed):
    """The rows of a problem. `used` and `train_label` say how a row takes part in training."""
    rng, rows = np.random.default_rng(seed), pd.read_csv(data / "sites.csv")
    rows = rows.assign(label=rows["grade"] >= 2, group=rows["site"], used=True)
    rows["train_label"] = rows["label"]
    if problem == "confounded":
        rows["used"] = (rows["site"] == "odir") | rows["label"] | (rng.random(len(rows)) < 0.1)
    if problem in FLIPPED:
        rows = rows.query("site == 'odir'").reset_index(drop=True)
        patients = rows["patient"].unique()
        chosen = rows["patient"].isin(rng.choice(patients, round(0.05 * len(patients)), replace=False))
        rows["group"] = np.where(chosen, "mislabelled", "others")
        rows["train_label"] ^= chosen & (rng.random(len(rows)) < FLIPPED[problem])
    return rows


def predictions(method, rows, x, on, seed):
    """The scored rows with their logits: the test rows, or all the others in four folds by patient."""
    known, scored = rows.query("split != 'test'"), []
    folds = [(known.index[a], known.index[b]) for a, b in GroupKFold(4).split(known, groups=known["patient"])]
    group, y = torch.tensor(pd.factorize(rows["group"], sort=True)[0]), torch.tensor(rows["train_label"]).float()
    for fit, held_out in [(known.index, rows.index.difference(known.index))] if on == "test" else folds:
        fit, held_out = fit[rows["used"][fit]].tolist(), held_out.tolist()
        scaled = torch.from_numpy(StandardScaler().fit(x[fit].numpy()).transform(x.numpy()))
        model = train(method, scaled[fit], y[fit], group[fit], RECIPE, seed)
        logit = model.logits(scaled[held_out], group[held_out])
        scored.append(rows.loc[held_out].assign(logit=logit, gave_up=len(model.given_up)))
    return pd.concat(scored)


def metrics(problem, rows):
    """The odds gap is the larger range over the sites, of sensitivity and of specificity, at 85% pooled sensitivity."""
    label, logit, group = rows["label"].to_numpy(bool), rows["logit"].to_numpy(), rows["group"].to_numpy()
    members = {name: group == name for name in sorted(set(group))}
    found = {"auc": roc_auc_score(label, logit)}
    if problem in FLIPPED:
        return found
    aucs = {name: roc_auc_score(label[own], logit[own]) for name, own in members.items()}
    right = (logit >= np.quantile(logit[label], 0.15, method="lower")) == label
    odds_gap = max(np.ptp([right[own & (label == side)].mean() for own in members.values()]) for side in (True, False))
    excess = {f"excess_{name}": expit(logit[own]).mean() - label[own].mean() for name, own in members.items()}
    return found | {"worst_auc": min(aucs.values()), "odds_gap": odds_gap} | excess


def mean_metrics(problem, runs, places=slice(None)):
    return pd.DataFrame([metrics(problem, run.iloc[places]) for run in runs]).mean()


def intervals(problem, runs, plain, replicates=200):
    """Of the seeds' mean minus plain training's, by resampling the patients."""
    rng, patients = np.random.default_rng(0), list(plain[0].groupby("patient").indices.values())
    draws = (
        np.concatenate([patients[i] for i in rng.integers(len(patients), size=len(patients))])
        for _ in range(replicates)
    )
    differences = pd.DataFrame([mean_metrics(problem, runs, at) - mean_metrics(problem, plain, at) for at in draws])
    return differences.quantile([0.025, 0.975]).set_axis(["fas minus plain, from", "to"])


def main(data, cache, on="folds", problems=PROBLEMS, methods=METHODS, seeds=(0, 1, 2), backbone="dinov2"):
    """Print a table for each problem.

    Args:
        data: the folder with sites.csv.
        cache: a folder for the features.
        on: folds, to choose settings without the test rows, or test, to report them.
        problems: several of noisy, swapped, sites and confounded.
        methods: several of those in benchmarks/methods.py.
        seeds: of the order of the samples, and of the rows that are mislabelled or dropped.
        backbone: dinov2, or resnet18, whose features are poorer and take a fifth of the time.
    """
    if on not in ("folds", "test") or set(problems) - set(PROBLEMS) or set(methods) - set(METHODS):
        raise SystemExit(f"Give --on folds or test, a list of --problems in {PROBLEMS} and of --methods in {METHODS}.")
    torch.set_num_threads(1)
    for problem in problems:
        tables = {seed: table(problem, Path(data), seed) for seed in seeds}
        x = torch.from_numpy(features(data, tables[seeds[0]]["image"].tolist(), cache, backbone))
        runs = {m: [predictions(m, rows, x, on, seed) for seed, rows in tables.items()] for m in methods}
        result = pd.DataFrame({method: mean_metrics(problem, own) for method, own in runs.items()}).T
        result["gave_up"] = [pd.concat(own)["gave_up"].mean() for own in runs.values()]
        if on == "test" and {"fas", "plain"} <= set(runs):
            result = pd.concat([result, intervals(problem, runs["fas"], runs["plain"])])
        print(f"\n{problem}, on {on}\n{result.round(3).to_string(na_rep='')}", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
