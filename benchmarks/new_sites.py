"""An ODIR-5K model adapted to DeepDRiD and to Rahim's set, and scored on the other patients."""

from pathlib import Path

import fire
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.fundus_features import features
from fas_monai.runs import TrainedModel
from fas_monai.stats.floor import sensitivity_floor
from fas_monai.stats.power import patients_by_class
from fas_monai.workflows.adapt.refit import FEWEST_PATIENTS, refit

FLOOR = 0.85


def linear_head(x, label):
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.003, max_iter=500)).fit(x, label)


def of_frozen_features(rows, data, cache):
    x = features(data, rows["image"].tolist(), cache)
    train = ((rows["site"] == "odir") & (rows["split"] == "train")).to_numpy()
    return rows, x, linear_head(x[train], rows["label"][train]).decision_function(x)


def of_run(rows, data, run):
    rows = rows[rows["site"] != "odir"]
    results = TrainedModel(run).predictor("cpu").predict([data / name for name in rows["image"]], features=True)
    scored = [result for result in results if not result.verdict.reason]
    rows = rows[[not result.verdict.reason for result in results]].reset_index(drop=True)
    return rows, np.stack([result.features for result in scored]), np.array([result.logits[0] for result in scored])


def one_draw(rows, x, logits, patients, rng):
    """The local patients come from the site's train and val rows. It calls what `adapt` calls."""
    label, patient, test = (
        rows["label"].to_numpy(float),
        rows["patient"].to_numpy(),
        (rows["split"] == "test").to_numpy(),
    )
    local = np.isin(patient, rng.choice(np.unique(patient[~test]), patients, replace=False))
    if min(patients_by_class(label[local], patient[local])) < FEWEST_PATIENTS:
        return {}
    correction = refit(x[local], logits[local], label[local], patient[local], 0)
    after, cross_fitted = correction(logits, x), correction.cross_fitted(logits[local])
    found = {
        "before": roc_auc_score(label[~local], logits[~local]),
        "after": roc_auc_score(label[~local], after[~local]),
    }
    found["gain"] = found["after"] - found["before"]
    found["test_gain"] = roc_auc_score(label[test], after[test]) - roc_auc_score(label[test], logits[test])
    reported = roc_auc_score(label[local], cross_fitted) - roc_auc_score(label[local], logits[local])
    found |= {"optimism": reported - found["gain"], "moved": correction.strength > 0, "held": np.nan}
    if (threshold := sensitivity_floor(cross_fitted, label[local], patient[local], None, FLOOR).threshold) is not None:
        right = (after >= threshold) == label
        found |= {"held": float(right[~local & (label == 1)].mean() >= FLOOR)}
        found |= {"specificity": right[~local & (label == 0)].mean()}
    return found


def summary(draws):
    means = draws.reindex(columns=["before", "after", "gain", "test_gain", "optimism", "specificity"]).mean()
    least = {"least_gain": draws["gain"].min(), "least_test_gain": draws["test_gain"].min()}
    counts = {"adapted": draws["gain"].count(), "moved": draws["moved"].sum()}
    return {**counts, **means, **least, "promised": draws["held"].count(), "held": int(draws["held"].sum())}


def main(data, cache=None, run=None, draws=10, seed=0):
    """Print a row for each site and number of patients.

    Args:
        data: the folder with sites.csv.
        cache: a folder for frozen DINOv2-small features, on which the ODIR-5K model is a linear head.
        run: a binary model of referable DR that was trained on ODIR-5K, in place of that one.
        draws: of the local patients.
        seed: of the draws.
    """
    data = Path(data)
    rows = pd.read_csv(data / "sites.csv").assign(label=lambda rows: rows["grade"] >= 2)
    rows, x, logits = of_run(rows, data, run) if run else of_frozen_features(rows, data, cache)
    table = {}
    for site, own in rows[rows["site"] != "odir"].groupby("site"):
        for patients in (25, 50, 100):
            rngs = (np.random.default_rng([seed, patients, draw]) for draw in range(draws))
            found = [one_draw(own, x[own.index], logits[own.index].astype(float), patients, rng) for rng in rngs]
            table[site, patients] = summary(pd.DataFrame(found))
    print(pd.DataFrame.from_dict(table, orient="index").round(3).to_string())


if __name__ == "__main__":
    fire.Fire(main)
