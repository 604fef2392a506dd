"""False alarms and power of the audit's verdict on gaps, on synthetic test sets with six crossed groups."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import fire
import numpy as np
import pandas as pd
from scipy.special import ndtri

from benchmarks.simulations import BETWEEN_EYES
from fas_monai.audit.cases import Cases
from fas_monai.audit.gaps import find_gaps
from fas_monai.audit.subsets import measure
from fas_monai.tables.attributes import Attribute

# The patients of FairVision's test split by race and gender, and the positive ones among them.
SIZES, POSITIVES = np.array([119, 114, 260, 192, 1286, 1029]), np.array([4, 12, 30, 29, 84, 102])
FALSE_POSITIVES = 0.13
# The AUC of every group, and the false positive rate of the third, which has 230 negative patients on average.
MODELS = {"fair": (0.80, 0.13), "fair and strong": (0.95, 0.13), "unfair": (0.80, 0.25)}


def one_run(model, eyes, replicates, seed, run):
    """Whether each metric has "a gap". It calls what `audit` calls, without the permutations for ES-AUC."""
    (auc, rate), rng = MODELS[model], np.random.default_rng([seed, run, eyes, list(MODELS).index(model)])
    patient = np.arange(SIZES.sum()).repeat(eyes)
    group = np.arange(len(SIZES)).repeat(SIZES)
    label = (rng.random(len(group)) < (POSITIVES / SIZES)[group])[patient].astype(np.int8)
    noise = np.sqrt(BETWEEN_EYES) * rng.standard_normal(len(group))[patient]
    noise += np.sqrt(1 - BETWEEN_EYES) * rng.standard_normal(len(patient))
    shifted = (group[patient] == 2) & (label == 0)
    score = noise + np.sqrt(2) * ndtri(auc) * label + shifted * (ndtri(rate) - ndtri(FALSE_POSITIVES))
    cases = Cases([score], label, pd.Categorical(patient), [Attribute(group[patient], list("abcdef"), "group")])
    (measured,) = measure(
        replace(cases, thresholds=[-ndtri(FALSE_POSITIVES)]), SimpleNamespace(replicates=replicates, seed=run), int
    )
    found = {gap.metric: gap.kind == "shown" for gap in find_gaps(measured, 0.05)[0]}
    return found | {"any of the three": any(found.values())}


def simulate(model, eyes, runs, replicates, seed=0, apply=map):
    return pd.DataFrame(apply(partial(one_run, model, eyes, replicates, seed), range(runs))).mean()


def main(runs=2000, replicates=500, seed=0, models=tuple(MODELS), processes=None):
    with ProcessPoolExecutor(processes) as pool:
        apply = partial(pool.map, chunksize=20)
        table = {(m, eyes): simulate(m, eyes, runs, replicates, seed, apply) for m in models for eyes in (1, 2)}
    print(pd.DataFrame(table).rename_axis(columns=["model", "eyes"]).round(4).to_string())


if __name__ == "__main__":
    fire.Fire(main)
