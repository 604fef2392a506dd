"""Which cause `explain` names first when one is planted, on synthetic features with a linear last layer."""

from types import SimpleNamespace

import fire
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from fas_monai.audit.cases import Cases
from fas_monai.audit.gaps import find_gaps
from fas_monai.audit.subsets import measure
from fas_monai.tables.attributes import Attribute
from fas_monai.workflows.explain.diagnosis import diagnose
from fas_monai.workflows.explain.evidence import Evidence, ManifestRows
from fas_monai.workflows.explain.last_layer import LastLayer

# What is planted in group b, and what should be named. No column records the last two.
PLANTED = {name: name for name in ("case mix", "image quality", "shifted scores", "shortcut", "too few examples")}
PLANTED |= {"wrong labels": "wrong labels", "nothing": "chance", "fainter": "unexplained", "noisier": "unexplained"}
TRAIN, TEST, WIDTH, SIGNAL = 1500, 1000, 32, 2.2


def planted(cause, seed, replicates=500):
    """Both eyes of each patient, in groups a and b. Every problem has a severity, a quality and a camera."""
    rng = np.random.default_rng([seed, list(PLANTED).index(cause)])
    patient = np.arange(TRAIN + TEST).repeat(2)
    trained = patient < TRAIN

    def of_patients(chance):
        return rng.random(TRAIN + TEST)[patient] < chance

    b = of_patients(np.where(trained & (cause == "too few examples"), 0.06, 0.35))
    ill, hit = of_patients(0.35), {name: b & (cause == name) for name in PLANTED}
    mild = of_patients(np.where(hit["case mix"], 0.8, 0.25))
    quality = rng.normal(size=len(b)) - 1.5 * hit["image quality"]
    camera = of_patients(np.where(~b & (cause == "shortcut"), np.where(ill, 0.9, 0.1), 0.4))
    signal = (
        SIGNAL * ill * np.where(mild, 0.5, 1.2) * (0.3 + 0.8 * expit(2 * quality + 2)) * (1 - 0.45 * hit["fainter"])
    )
    x = 0.6 * rng.normal(size=(TRAIN + TEST, WIDTH))[patient] + 0.8 * rng.normal(size=(len(b), WIDTH))
    x[:, 0] *= 1 + 0.8 * hit["noisier"]
    # Feature 1 shows the disease of a group that has one of its own kind, and is silent in the others.
    x[:, 0] += signal * np.where(hit["too few examples"], 0.3, 1) + 0.8 * (hit["shifted scores"] & ~trained)
    x[:, 1] += signal * hit["too few examples"]
    x[:, 2] += 3 * camera
    label = (ill ^ (hit["wrong labels"] & of_patients(0.15))) * 1
    score = LogisticRegression().fit(x[trained], label[trained]).predict_proba(x)[:, 1]
    grade = np.where(label == 1, np.where(mild, 1, 2), 0)
    named = {"group": (b, ["a", "b"]), "grade": (grade, ["0", "1", "2"]), "camera": (camera, ["old", "new"])}
    columns = {name: Attribute(codes * 1, names, name) for name, (codes, names) in named.items()}
    group, *factors = (Attribute(own.codes[~trained], own.names, own.name) for own in columns.values())
    case = np.where(trained, -1, np.cumsum(~trained) - 1)
    cohort = ManifestRows(label, patient, trained, case, columns, np.arange(len(x)), x)
    threshold = float(np.quantile(score[trained & (label == 0)], 0.85))
    cases = Cases(
        [score[~trained]], label[~trained], pd.Categorical(patient[~trained]), [group], thresholds=[threshold]
    )
    return Evidence(cases, factors, replicates, seed, quality[~trained], cohort)


def diagnoses(evidence):
    """It calls what `explain` calls."""
    options = SimpleNamespace(replicates=evidence.replicates, seed=evidence.seed)
    (measured,) = measure(evidence.cases, options, int)
    return diagnose(evidence, find_gaps(measured, 0.05)[0], LastLayer(evidence, evidence.cohort))


def named_first(evidence):
    if not (found := diagnoses(evidence)):
        return "chance"
    return found[0].causes[0].cause if found[0].causes else "unexplained"


def main(seeds=20, first_seed=0, null_seeds=100):
    """Print how often each cause is named first. "chance" means that the audit found no gap."""
    named = [
        (cause, named_first(planted(cause, first_seed + seed)))
        for cause in PLANTED
        for seed in range(null_seeds if cause == "nothing" else seeds)
    ]
    rows = pd.DataFrame(named, columns=["planted", "named first"])
    print(pd.crosstab(rows["planted"], rows["named first"]).loc[list(PLANTED)].to_string())


if __name__ == "__main__":
    fire.Fire(main)
