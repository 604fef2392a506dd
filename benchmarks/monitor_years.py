"""The monitor's alerts in simulated years of real photographs.

The model is a logistic regression on frozen DINOv2-small features. No patient is used twice within a year, its
reference and the model's training. A replaced camera keeps its name, so that only its images show the change.
"""

from pathlib import Path

import fire
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.fundus_features import features
from fas_monai.deploy.monitor.drift import compare, find_alerts
from fas_monai.deploy.monitor.visits import visit_table
from fas_monai.deploy.schema import DeployedModel, LedgerImage
from fas_monai.stats.drift import Moments, log_odds, sketch
from tests.screened import screened

A_MONTH, TRAINING_PATIENTS, REFERENCE_PATIENTS = 300, 600, 300


def shuffled(rows, rng):
    """With each patient's rows together."""
    codes, patients = pd.factorize(rows["patient"])
    return rows.iloc[np.argsort(rng.permutation(len(patients))[codes], kind="stable")]


def like(rows, share, rng):
    """Without as many of its referable patients as leaves this share, so that the camera is what differs."""
    is_referable = rows.groupby("patient")["label"].max()
    referable = is_referable.index[is_referable]
    kept = round((~is_referable).sum() * share / (1 - share))
    return shuffled(rows[~rows["patient"].isin(rng.permutation(referable)[kept:])], rng)


def alerts_of(stream, reference):
    """A patient's visit is in the month in which their first image falls."""
    months = pd.Series(np.arange(len(stream)) // A_MONTH + 1, stream.index).groupby(stream["patient"]).transform("min")
    images = [
        LedgerImage(
            row.image, "", "", "", row.patient, row.image, row.eye, f"2024-{month:02d}-01", "", "ok", row.p, "", row.x
        )
        for row, month in zip(stream.itertuples(), months, strict=True)
    ]
    table = visit_table(screened(images, DeployedModel("logistic regression", "1", 0.2)))
    return find_alerts(compare(table, reference), table)


def main(data, cache, years=200, changes=100, seed=0):
    rng, rows = np.random.default_rng(seed), pd.read_csv(Path(data, "sites.csv"))
    x, rows["label"] = features(data, rows["image"].tolist(), cache), rows["grade"] >= 2
    home = rows[rows["site"] == "odir"]
    is_training = home["patient"].isin(rng.permutation(home["patient"].unique())[:TRAINING_PATIENTS])
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=500))
    model.fit(x[home.index[is_training]], home["label"][is_training])
    sketches = sketch(x)
    rows["p"], rows["x"] = model.predict_proba(x)[:, 1].astype(float), [own.tobytes() for own in sketches]
    home = rows.loc[home.index[~is_training]]

    def draw():
        order = shuffled(home, rng)
        own = order[is_reference := pd.factorize(order["patient"])[0] < REFERENCE_PATIENTS]
        values = {"scores": log_odds(own["p"]), "features": sketches[own.index]}
        reference = {name: Moments.of(part, own["patient"].to_numpy()) for name, part in values.items()}
        return order[~is_reference][: 12 * A_MONTH], reference

    print(f"No change: an alert in {sum(bool(alerts_of(*draw())) for _ in range(years))} of {years} years.")
    for site in ("deepdrid", "rahim"):
        found = []
        for _ in range(changes):
            (stream, reference), at = draw(), rng.integers(A_MONTH, 11 * A_MONTH)
            month, other = at // A_MONTH + 1, rows[rows["site"] == site]
            other = like(other, home.groupby("patient")["label"].max().mean(), rng)
            alerts = alerts_of(pd.concat([stream[:at], other])[: (month + 1) * A_MONTH], reference)
            delays = [(int(own.since[5:]) - month, own.latest.against) for own in alerts]
            found.append(
                [
                    any(d == 0 for d, _ in delays),
                    any(d >= 0 for d, _ in delays),
                    any(d >= 0 and a == "start" for d, a in delays),
                ]
            )
        counts = "{} in that month, {} by the next, {} without the reference".format(*np.sum(found, axis=0))
        print(f"Replaced by {site}, of {changes}: {counts}.")


if __name__ == "__main__":
    fire.Fire(main)
