"""The rows of `metrics.csv`."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace

import numpy as np
import pandas as pd

from fas_monai.audit.calibration import Calibrations
from fas_monai.audit.cases import Cases
from fas_monai.audit.subsets import Breakdown, Measured, Subset
from fas_monai.stats import intervals
from fas_monai.stats.chance import chance_range, varies_within
from fas_monai.stats.difference import difference
from fas_monai.stats.equity import DISPARITIES
from fas_monai.stats.intervals import Estimate
from fas_monai.stats.metrics import GRADABLE, METRICS
from fas_monai.stats.pairwise import widest_range
from fas_monai.stats.power import positives_needed
from fas_monai.stats.roc import SPECIFICITIES

COLUMNS = ["attribute", "group", "metric", "value", "se", "ci_low", "ci_high", "p", "n", "positives", "note"]
_SCALED = (*SPECIFICITIES, "accuracy")
_RANGES = {
    "auc_range": ["auc"],
    "demographic_parity": ["positive_rate"],
    "equal_opportunity": ["sensitivity"],
    "specificity_range": ["specificity"],
    "equalised_odds": ["sensitivity", "specificity"],
    "gradable_share_range": [GRADABLE],
}
_NO_PAIR = "fewer than two groups have this metric"

Figure = tuple[str, Estimate, str]


@dataclass(frozen=True)
class Chance:
    """An attribute's chance range, or why it has none."""

    estimate: Estimate
    why_not: str = ""


def chance_of(
    cases: Cases,
    attribute_index: int,
    breakdown: Breakdown,
    replicates: int,
    seed: int,
    progress: Callable[[int], object],
) -> Chance:
    codes, patient = cases.attributes[attribute_index].codes, cases.patient
    defined = [int(codes[group.rows[0]]) for group in breakdown.having("auc")]
    why_not = ""
    if len(mixed := varies_within(codes, patient)):
        why_not = f"it varies within patients ({cases.name_patients(mixed)}), so whole patients cannot swap groups"
    elif len(defined) < 2:
        why_not = "fewer than two groups have an AUC"
    if why_not:
        progress(replicates)
        return Chance(Estimate(), why_not)
    rng = np.random.default_rng([seed, 2])
    score, label, codes, patient = (column[cases.ranked] for column in (cases.scores[0], cases.label, codes, patient))
    return Chance(chance_range(score, label, codes, patient, defined, replicates, rng, progress))


def cases_needed(group: Subset, everyone: Subset, margin: float) -> int:
    """Roughly how many positive cases would show this group to be `margin` below the overall AUC."""
    pattern = everyone if group.lacks else group
    return positives_needed(everyone.figures["auc"].estimate.value, pattern.positives / pattern.n, margin)


def _why_undefined(subset: Subset, metric: str) -> str:
    if (side := METRICS[metric].rests_on) in ("referred", "cleared"):
        return f"undefined: no score is {'at or above' if side == 'referred' else 'below'} the threshold"
    return f"undefined: no {subset.lacks} cases"


def _of_subset(subset: Subset, everyone: Subset, margin: float) -> Iterator[Figure]:
    for metric, draws in subset.figures.items():
        note = "" if draws.defined else _why_undefined(subset, metric)
        if draws.defined and not subset.judged(metric):
            note = "too small to judge"
        if metric == "auc" and note:
            needed = cases_needed(subset, everyone, margin)
            note += f"; a gap of {margin:g} would take about {needed:,} positive cases to see"
        yield metric, draws.estimate, note
        if METRICS[metric].has_gap and subset is not everyone:
            yield f"{metric}_gap", difference(everyone.figures[metric], draws), note


def _left_out(breakdown: Breakdown, *metrics: str) -> str:
    names = [group.name for group in breakdown.groups if not all(group.figures[m].defined for m in metrics)]
    return f"leaves out groups that lack a class: {', '.join(names)}" if names else ""


def _scaled(breakdown: Breakdown, everyone: Subset, metric: str) -> Figure:
    if not (groups := breakdown.draws(metric)):
        return f"es_{metric}", Estimate(), "undefined: no known group has this metric"
    return f"es_{metric}", intervals.equity(everyone.figures[metric], groups), _left_out(breakdown, metric)


def _of_attribute(breakdown: Breakdown, everyone: Subset, chance: Chance) -> Iterator[Figure]:
    aucs, left_out = breakdown.draws("auc"), _left_out(breakdown, "auc")
    name, estimate, note = _scaled(breakdown, everyone, "auc")
    yield name, replace(estimate, p=chance.estimate.p), note
    yield "es_auc_chance", chance.estimate, f"no chance range: {chance.why_not}" if chance.why_not else ""
    yield "worst_group_auc", intervals.worst(aucs) if aucs else Estimate(), note
    for name, measure in DISPARITIES.items():
        if len(aucs) < 2:
            yield name, Estimate(), f"undefined: {_NO_PAIR}"
            continue
        estimate = intervals.relative(measure, everyone.figures["auc"], aucs)
        if np.isnan(estimate.value):
            yield name, estimate, "undefined: the overall AUC is not above 0.5"
        else:
            yield name, estimate, "no upper end: the overall AUC may be 0.5" if np.isnan(estimate.high) else left_out
    yield from (_scaled(breakdown, everyone, metric) for metric in _SCALED if metric in everyone.figures)
    for name, metrics in _RANGES.items():
        if metrics[0] in everyone.figures:
            figures = {metric: breakdown.draws(metric) for metric in metrics}
            if min(map(len, figures.values())) < 2:
                yield name, Estimate(), f"undefined: {_NO_PAIR}"
            else:
                yield name, widest_range(figures), _left_out(breakdown, *metrics)


def metrics_table(measured: Measured, chances: list[Chance], calibrations: Calibrations, margin: float) -> pd.DataFrame:
    everyone = measured.everyone

    def of(attribute: str, subset: Subset) -> tuple[str, Subset, list[Figure]]:
        fitted = calibrations[attribute, subset.name].figures if calibrations else ()
        return attribute, subset, [*_of_subset(subset, everyone, margin), *fitted]

    parts = [of("", everyone)]
    if not measured.model.probabilities:
        why = "undefined: the scores are not all from 0 to 1"
        lacking = [name for name, metric in METRICS.items() if metric.needs == "probabilities"]
        parts.append(("", everyone, [(name, Estimate(), why) for name in lacking]))
    for breakdown, chance in zip(measured.breakdowns, chances, strict=True):
        parts.append((breakdown.name, everyone, list(_of_attribute(breakdown, everyone, chance))))
        parts += [of(breakdown.name, group) for group in breakdown.groups + breakdown.unknown]
    rows = [
        (attribute, subset.name, metric, *astuple(estimate), *subset.counts(metric), note)
        for attribute, subset, figures in parts
        for metric, estimate, note in figures
    ]
    return pd.DataFrame(rows, columns=COLUMNS)
