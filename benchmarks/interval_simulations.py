"""Coverage, false alarms and power of the intervals for good models, on synthetic test sets with two groups."""

from types import SimpleNamespace
from typing import NamedTuple

import fire
import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from benchmarks.simulations import BETWEEN_EYES, BETWEEN_MODELS
from fas_monai.audit.cases import Cases
from fas_monai.audit.differences import difference_table
from fas_monai.audit.gaps import find_gaps
from fas_monai.audit.subsets import measure
from fas_monai.tables.attributes import Attribute

NEGATIVES_PER_POSITIVE = 3
# The positive and negative cases of DeepDRiD and of ODIR-5K in the test split of the three-site run.
SITE_IMAGES, SITE_PATIENTS = ((179, 219), (186, 857)), ((50, 50), (125, 431))


class Design(NamedTuple):
    """`patients` are each group's positive and negative ones, and `aucs` each model's AUC in each group.

    The scores are normal in each class. `spread` is the standard deviation of the positive ones.
    """

    patients: tuple[tuple[int, int], ...]
    aucs: tuple[tuple[float, ...], ...]
    eyes: int
    spread: float = 1.0


def measured_models(design, replicates, rng):
    """What `audit` and `compare` measure, their cases, and the true values by metric, model and group.

    The threshold gives the first model's first group a sensitivity that equals its specificity.
    """
    sizes = np.ravel(design.patients)
    patient = np.arange(sizes.sum()).repeat(design.eyes)
    cell = np.arange(len(sizes)).repeat(sizes)[patient]
    group, label = cell // 2, (1 - cell % 2).astype(np.int8)

    def mixed(common, separate, correlation):
        return np.sqrt(correlation) * common + np.sqrt(1 - correlation) * separate

    def noise():
        return mixed(rng.standard_normal(sizes.sum())[patient], rng.standard_normal(len(patient)), BETWEEN_EYES)

    shifts, common = np.hypot(1, design.spread) * ndtri(design.aucs), noise()
    scale = np.where(label, design.spread, 1)
    scores = [shift[group] * label + scale * mixed(common, noise(), BETWEEN_MODELS) for shift in shifts]
    threshold = shifts[0, 0] / (1 + design.spread)
    attributes = [Attribute(group, list("ab"), "group")]
    cases = Cases(scores, label, pd.Categorical(patient), attributes, thresholds=[threshold] * len(scores))
    options = SimpleNamespace(replicates=replicates, seed=int(rng.integers(2**31)))
    truth = {
        "auc": np.array(design.aucs),
        "sensitivity": ndtr((shifts - threshold) / design.spread),
        "specificity": np.full(shifts.shape, ndtr(threshold)),
    }
    return measure(cases, options, int), cases, truth


def audit_run(design, replicates, rng):
    (measured,), _, truth = measured_models(design, replicates, rng)
    result = {}
    for gap in find_gaps(measured, 0.05)[0]:
        true = dict(zip("ab", truth[gap.metric][0], strict=True))
        estimates = {group.name: group.figures[gap.metric].estimate for group in gap.breakdown.groups}
        result[gap.metric, "covered"] = np.mean([e.low <= true[name] <= e.high for name, e in estimates.items()])
        found, true_gap = gap.pair.difference, true[gap.pair.higher.name] - true[gap.pair.lower.name]
        result[gap.metric, "gap covered"] = found.low <= true_gap <= found.high
        result[gap.metric, "gap found"] = found.low > 0
    return result


def compare_run(design, replicates, rng):
    """Each group is an independent comparison of the two models."""
    models, cases, truth = measured_models(design, replicates, rng)
    table, result = difference_table(*models, cases).query("group != ''"), {}
    for metric, (a, b) in truth.items():
        rows = table[table["metric"] == metric]
        result[metric, "covered"] = np.mean((rows["ci_low"] <= b - a) & (b - a <= rows["ci_high"]))
        result[metric, "found"] = np.mean(rows["p"] < 0.05)
    return result


def simulate(design, runs, replicates=300, seed=0):
    """The mean of each outcome: of an audit if the design has one model, and of a comparison if it has two."""
    run = audit_run if len(design.aucs) == 1 else compare_run
    rng = np.random.default_rng([seed, design.eyes, *np.ravel(design.patients), int(1000 * np.sum(design.aucs))])
    return pd.DataFrame([run(design, replicates, rng) for _ in range(runs)]).astype(float).mean()


def equal_groups(positives, aucs, eyes, spread=1.0):
    """Two groups of one size, in both of which each model has its entry of `aucs`."""
    patients = positives, NEGATIVES_PER_POSITIVE * positives
    return Design((patients, patients), tuple((auc, auc) for auc in aucs), eyes, spread)


def sites(counted, aucs, eyes):
    """Two groups with as many images, or as many patients, as the two sites have."""
    patients = SITE_PATIENTS if counted == "patients" else tuple((p // eyes, n // eyes) for p, n in SITE_IMAGES)
    return Design(patients, (aucs,), eyes)


TABLES = {
    "sites": {
        (counted, *aucs, eyes): sites(counted, aucs, eyes)
        for counted, aucs in (("images", (0.97, 0.90)), ("patients", (0.97, 0.90)), ("patients", (0.95, 0.95)))
        for eyes in (1, 2)
    },
    "equal": {
        (auc, positives, eyes): equal_groups(positives, [auc], eyes)
        for auc in (0.80, 0.95, 0.99)
        for positives in (20, 50, 200)
        for eyes in (1, 2)
    },
    "spread": {(auc, n): equal_groups(n, [auc], 2, spread=2.0) for auc in (0.95, 0.99) for n in (20, 50)},
    "compare": {(*aucs, n): equal_groups(n, aucs, 2) for aucs in ((0.95, 0.95), (0.95, 0.99)) for n in (20, 50)},
}


def main(runs=400, replicates=300, seed=0, tables=tuple(TABLES)):
    for name in tables:
        table = pd.DataFrame({key: simulate(design, runs, replicates, seed) for key, design in TABLES[name].items()}).T
        table.columns = pd.MultiIndex.from_tuples(table.columns)
        print(name, (100 * table).round(1).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    fire.Fire(main)
