"""What a floor on every group's sensitivity costs, beside the pooled threshold and a threshold for each group."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from decimal import ROUND_FLOOR, Context
from itertools import chain

import numpy as np
import pandas as pd

from fas_monai.audit.cases import Cases
from fas_monai.audit.figures import COLUMNS
from fas_monai.audit.options import AuditOptions
from fas_monai.audit.subsets import Breakdown, Subset
from fas_monai.audit.wording import WHAT_NEXT, Conclusion, count, number
from fas_monai.core.errors import listing
from fas_monai.stats.floor import Bound, sensitivity_floor
from fas_monai.stats.intervals import Estimate, make_draws
from fas_monai.stats.power import share_variance
from fas_monai.stats.resampling import bootstrap_weights
from fas_monai.stats.roc import ratio

RULES = {
    "floor": "One threshold for every group",
    "pooled": "The pooled threshold",
    "own": "A threshold for each group",
}
_METRICS = ("sensitivity", "specificity", "referrals_per_1000")


def as_typed(threshold: float) -> str:
    """Rounded down, so that the printed threshold still refers the case whose score equals the exact one."""
    return f"{float(Context(4, ROUND_FLOOR).create_decimal(repr(threshold))):.4g}"


@dataclass(frozen=True)
class Point:
    """One set of rows under one of `RULES`. It has no `threshold` if its rows have several."""

    rule: str
    attribute: str
    subset: Subset
    threshold: float | None
    estimates: dict[str, Estimate]
    note: str

    @property
    def shown_threshold(self) -> str:
        return "" if self.threshold is None else as_typed(self.threshold)

    def __str__(self) -> str:
        specificity, referrals = (self.estimates[name].value for name in _METRICS[1:])
        return f"specificity {number(specificity)} and {referrals:.0f} referrals for each 1,000 patients"


@dataclass(frozen=True)
class OperatingPoints:
    """`points` are empty if everyone together has too few cases. `too_few` is by attribute and group."""

    sensitivity: float
    pooled: Bound
    too_few: dict[tuple[str, str], Bound]
    points: list[Point]

    def _of(self, rule: str) -> list[Point]:
        return [point for point in self.points if point.rule == rule]

    @property
    def tables(self) -> dict[str, list[Point]]:
        return {title: points for rule, title in RULES.items() if (points := self._of(rule))}

    @property
    def title(self) -> str:
        return f"Sensitivity {self.sensitivity:g}"

    @property
    def verdict(self) -> Conclusion:
        lead = f"{self.title}:"
        if not self.points:
            return Conclusion(
                "open", lead, f"no threshold can promise it, with {_shortfall(self.pooled)}.", heading=WHAT_NEXT
            )
        overall, *groups = self._of("floor")
        who = "every group with enough cases" if self.too_few else "every group"
        who = (
            who if sum(point.subset.name != "unknown" for point in groups) > len(self.too_few) else "everyone together"
        )
        text = f"{who} reaches it, with 95% confidence, at threshold {overall.shown_threshold}, with {overall}."
        if self.too_few:
            short = (f"{group} ({name}), with {_shortfall(bound)}" for (name, group), bound in self.too_few.items())
            text += f" Nothing is promised for {listing(short, most=3)}."
        return Conclusion("open" if self.too_few else "fact", lead, text, heading=WHAT_NEXT)

    def findings(self) -> Iterator[Conclusion]:
        if len(self._of("pooled")) < 2:
            return
        overall, *groups = self._of("pooled")
        text = f"It is {overall.shown_threshold}, with {overall}."
        if having := [point for point in groups if point.subset.positives]:
            lowest = min(having, key=lambda point: point.estimates["sensitivity"].value)
            value = number(lowest.estimates["sensitivity"].value)
            text += f" The lowest sensitivity is then {value}, where {lowest.attribute} is {lowest.subset.name}."
        yield Conclusion("fact", "The pooled threshold promises the floor only to everyone together.", text)
        for point in (point for point in self._of("own") if not point.subset.name):
            yield Conclusion("fact", f"A threshold for each group of {point.attribute}", f"would give {point}.")

    @property
    def metrics(self) -> pd.DataFrame:
        rows = []
        for point in self.points:
            threshold = {} if point.threshold is None else {"threshold": Estimate(point.threshold)}
            for name, estimate in (threshold | point.estimates).items():
                subset, lacking = point.subset, "positive" if name == "sensitivity" else "negative"
                note = f"undefined: no {lacking} cases" if np.isnan(estimate.value) else point.note
                key = point.attribute, subset.name, f"{point.rule}_{name}"
                rows.append((*key, *astuple(estimate), subset.n, subset.positives, note))
        return pd.DataFrame(rows, columns=COLUMNS)


def _shortfall(bound: Bound) -> str:
    return f"{count(bound.patients, 'positive patient')} of the {bound.needed:,} needed{bound.why_more}"


def _shares(cases: Cases, rows: np.ndarray, referred: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The rows in the numerator and the denominator of each of `_METRICS`. Any of a patient's rows can refer them."""
    positive, patient = cases.label[rows] == 1, cases.patient[rows]
    hit = referred[rows]
    people = rows[np.unique(patient, return_index=True)[1]]
    sent = people[np.isin(cases.patient[people], patient[hit])]
    return [(rows[positive & hit], rows[positive]), (rows[~positive & ~hit], rows[~positive]), (sent, people)]


def _estimates(
    cases: Cases, shares: Sequence[tuple[np.ndarray, np.ndarray]], options: AuditOptions
) -> Iterator[Estimate]:
    patient, rng, parts = cases.patient, np.random.default_rng([options.seed, 4]), []
    for weights in chain([np.ones((1, len(patient)), np.int32)], bootstrap_weights(patient, options.replicates, rng)):
        parts.append([ratio(*(weights.take(rows, axis=1).sum(axis=1) for rows in share)) for share in shares])
    for values, (_, base) in zip(np.concatenate(parts, axis=1), shares, strict=True):
        people = len(np.unique(patient[base]))
        yield make_draws(values, people, share_variance(people), rng).estimate


def operating_points(
    cases: Cases, everyone: Subset, breakdowns: Sequence[Breakdown], sensitivity: float, options: AuditOptions
) -> OperatingPoints:
    """`breakdowns` are those of the first attributes of `cases`, whose groups the floor is to cover."""
    score = cases.scores[0] if cases.rule_score is None else cases.rule_score
    attributes = cases.attributes[: len(breakdowns)]
    overall, *floors = (
        sensitivity_floor(score, cases.label, cases.patient, a, sensitivity) for a in (None, *attributes)
    )
    pairs = list(zip(breakdowns, floors, strict=True))
    too_few = {(breakdown.name, name): bound for breakdown, floor in pairs for name, bound in floor.too_few.items()}
    if overall.threshold is None:
        return OperatingPoints(sensitivity, overall.pooled, too_few, [])
    common = min(floor.threshold for floor in (overall, *floors) if floor.threshold is not None)
    subsets = [("", everyone), *((b.name, group) for b in breakdowns for group in b.groups + b.unknown)]
    plans = [
        (rule, name, subset, np.broadcast_to(threshold, len(score)))
        for rule, threshold in (("floor", common), ("pooled", overall.threshold))
        for name, subset in subsets
    ]
    for breakdown, floor in pairs:
        thresholds = np.full(len(score), common)
        for group in breakdown.groups:
            if (group_threshold := floor.groups[group.name].threshold) is not None:
                thresholds[group.rows] = group_threshold
        plans += [("own", breakdown.name, s, thresholds) for s in (everyone, *breakdown.groups, *breakdown.unknown)]
    retakes = False if cases.incomplete is None else cases.incomplete
    shares = [
        share for _, _, subset, limits in plans for share in _shares(cases, subset.rows, ~(score < limits) | retakes)
    ]
    estimates, points = _estimates(cases, shares, options), []
    for rule, name, subset, limits in plans:
        found = {metric: next(estimates) for metric in _METRICS}
        found[_METRICS[-1]] = Estimate(*(1000 * value for value in astuple(found[_METRICS[-1]])))
        threshold = None if name and subset is everyone else float(limits[subset.rows[0]])
        note = f"no promise: {_shortfall(bound)}" if (bound := too_few.get((name, subset.name))) else ""
        points.append(Point(rule, name, subset, threshold, found, note))
    return OperatingPoints(sensitivity, overall.pooled, too_few, points)
