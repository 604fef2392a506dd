"""Coverage, false alarms and power of `audit` and `compare`, on synthetic test sets of FairVision's size."""

import contextlib
import io
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import fire
import numpy as np
import pandas as pd
from scipy.special import ndtri

from fas_monai import audit_predictions, compare_predictions

PEOPLE, PREVALENCE = 3000, 0.091
SHARES = np.array([0.076, 0.146, 0.778])
AUCS = {"fair": np.array([0.80, 0.80, 0.80]), "unfair": np.array([0.70, 0.72, 0.83])}
GAINS = {"fair": np.array([0.04, 0.04, 0.04]), "unfair": np.array([0.12, 0.10, 0.0])}
BETWEEN_EYES, BETWEEN_MODELS = 0.7, 0.7  # correlations of the scores within a class
COLUMNS = {"score": "score", "label": "label", "groups": "group", "patient": "patient"}


def truth(aucs):
    """Negatives score alike in all groups, so the overall AUC is the groups' weighted mean."""
    auc = SHARES @ aucs
    return {"auc": auc, "es_auc": auc / (1 + np.abs(aucs - auc).sum()), "max_disparity": np.ptp(aucs) / (auc - 0.5)}


def predictions(rng, models, eyes, people=PEOPLE):
    """A table for each of the `models`, which are given as their groups' AUCs."""
    patient = np.repeat(np.arange(people), eyes)
    group, label = rng.choice(3, people, p=SHARES)[patient], (rng.random(people) < PREVALENCE)[patient]

    def mixed(common, own, correlation):
        return np.sqrt(correlation) * common + np.sqrt(1 - correlation) * own

    def noise():
        return mixed(rng.standard_normal(people)[patient], rng.standard_normal(len(patient)), BETWEEN_EYES)

    rows = pd.DataFrame({"id": np.arange(len(patient)), "patient": patient, "group": group, "label": label * 1})
    common = noise()
    return [
        rows.assign(score=np.sqrt(2) * ndtri(a)[group] * label + mixed(common, noise(), BETWEEN_MODELS)) for a in models
    ]


def one_run(model, eyes, replicates, with_power, run):
    aucs, options = AUCS[model], COLUMNS | {"replicates": replicates, "seed": run}
    a, equal, better = predictions(
        np.random.default_rng([run, eyes, model == "fair"]), [aucs, aucs, aucs + GAINS[model]], eyes
    )
    others = {"false alarms": equal} | ({"power": better} if run < with_power else {})
    with contextlib.redirect_stderr(io.StringIO()):
        audit = audit_predictions(a, **options)
        compared = {name: compare_predictions(a, b, id="id", **options).differences for name, b in others.items()}
    figures, result = audit.metrics.query("group == ''").set_index("metric"), {}
    for metric, true in truth(aucs).items():
        low, high = figures.loc[metric, ["ci_low", "ci_high"]]
        result |= {f"{metric} coverage": low - 1e-12 <= true <= high + 1e-12, f"{metric} width": high - low}
    result["chance test rejects"] = figures.loc["es_auc_chance", "p"] < 0.05
    for name, table in compared.items():
        p = table.query("group == ''").set_index("metric")["p"]
        result |= {f"compare {metric} {name}": p[metric] < 0.05 for metric in ("auc", "es_auc")}
    return result


def simulate(model, eyes, runs, replicates, with_power, apply=map):
    """The mean of each outcome. The first `with_power` runs also compare with a better model."""
    return pd.DataFrame(apply(partial(one_run, model, eyes, replicates, with_power), range(runs))).astype(float).mean()


def main(runs=2000, replicates=500, with_power=500, processes=None):
    with ProcessPoolExecutor(processes) as pool:
        apply = partial(pool.map, chunksize=20)
        table = {(m, eyes): simulate(m, eyes, runs, replicates, with_power, apply) for m in AUCS for eyes in (1, 2)}
    print(pd.DataFrame(table).rename_axis(columns=["model", "eyes"]).round(3))


if __name__ == "__main__":
    fire.Fire(main)
