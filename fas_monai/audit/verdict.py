"""The lines with which an audit opens: how good the model is, and for whom it is worse."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fas_monai.audit.calibration import Calibration
from fas_monai.audit.gaps import Gap, Pair
from fas_monai.audit.subsets import Measured, Subset
from fas_monai.audit.wording import FOR_WHOM, HOW_GOOD, Conclusion, brief, count, gap_size, in_a_sentence
from fas_monai.core.errors import listing
from fas_monai.stats.metrics import GRADABLE
from fas_monai.tables.attributes import CROSS

HEADLINE = ("auc", "sensitivity", "specificity")
# What a lower value means for a group, from the gravest.
_HARMS = {
    "sensitivity": "more missed cases",
    "auc": "lower AUC",
    "specificity": "more false alarms",
    GRADABLE: "more ungradable images",
}


def overall(measured: Measured, cohort: str) -> Conclusion:
    """For a terminal. A page has tiles in its place."""
    figures = measured.everyone.figures
    values = (
        f"{in_a_sentence(name)} {brief(name, estimate.value)} "
        f"({'95% CI ' * (name == 'auc')}{brief(name, estimate.low)} to {brief(name, estimate.high)})"
        for name in HEADLINE
        if name in figures and (estimate := figures[name].estimate)
    )
    return Conclusion("fact", "Overall:", f"{', '.join(values)} in {cohort}.", heading=HOW_GOOD)


def _about_retakes(measured: Measured, hits: int) -> Iterator[Conclusion]:
    """The two parts of the sensitivity, since a model that will not look at an image has not found its disease."""
    everyone = measured.everyone
    if retakes := int(np.isnan(measured.model.decided).sum()):
        by_retake = round(everyone.figures["sensitivity_from_retakes"].estimate.value * everyone.positives)
        text = f"A retake is needed for {retakes:,} of {count(everyone.n, everyone.noun)}, and counts as flagged."
        parts = f" The {hits:,} cases not missed are {hits - by_retake:,} detected and {count(by_retake, 'retake')}."
        yield Conclusion("fact", "", text + parts * bool(by_retake), heading=HOW_GOOD)


def how_good(measured: Measured, finding: str) -> Iterator[Conclusion]:
    everyone, figures = measured.everyone, measured.everyone.figures
    if not measured.model.decides:
        text = "Without a threshold, missed cases and false alarms cannot be counted."
        if ungradable := everyone.n - len(everyone.ranked):
            text += f" There is no result for {ungradable:,} of {count(everyone.n, everyone.noun)}."
        yield Conclusion("fact", "", text, heading=HOW_GOOD)
        return
    negatives = everyone.n - everyone.positives
    hits = round(figures["sensitivity"].estimate.value * everyone.positives)
    alarms = negatives - round(figures["specificity"].estimate.value * negatives)
    text = (
        f"The model misses {everyone.positives - hits:,} of {count(everyone.positives, everyone.noun)} with {finding}, "
        f"and wrongly flags {alarms:,} of {negatives:,} without."
    )
    yield Conclusion("fact", "", text, heading=HOW_GOOD)
    yield from _about_retakes(measured, hits)


def miscalibrated(calibration: Calibration | None) -> Iterator[Conclusion]:
    if calibration and (calibration.intercept.high < 0 or calibration.intercept.low > 0):
        side = "high" if calibration.intercept.high < 0 else "low"
        text = f"they average {calibration.predicted:.1%}, and {calibration.observed:.1%} are positive."
        yield Conclusion("fact", "", f"Its probabilities are too {side}: {text}", heading=HOW_GOOD)


def by_metric(gaps: Sequence[Gap], attributes: int) -> str:
    """Such as "AUC and sensitivity by race, sex; specificity by sex"."""
    names, metrics = defaultdict(list), defaultdict(list)
    for gap in gaps:
        names[gap.metric].append(gap.breakdown.name)
    for metric, attribute_names in names.items():
        where = "every attribute" if len(attribute_names) == attributes > 2 else listing(attribute_names, most=3)
        metrics[where].append(in_a_sentence(metric))
    return "; ".join(f"{listed(metric_names)} by {where}" for where, metric_names in metrics.items())


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def clearest_first(gaps: Sequence[Gap], asked: Sequence[str]) -> list[Gap]:
    """The gaps that were shown, by their harm. Those of the attributes in the forest plot precede the crosses."""
    return sorted(
        (gap for gap in gaps if gap.kind == "shown"),
        key=lambda gap: (list(_HARMS).index(gap.metric), gap.breakdown.name not in asked, -gap.pair.difference.low),
    )


def where(gap: Gap) -> str:
    """Such as "where race is black and sex is female"."""
    attributes, groups = gap.breakdown.name.split(CROSS), gap.pair.lower.name.split(CROSS)
    if len(attributes) != len(groups):  # A group's own name holds the sign.
        attributes, groups = [gap.breakdown.name], [gap.pair.lower.name]
    return "where " + " and ".join(f"{name} is {group}" for name, group in zip(attributes, groups, strict=True))


def gap_found(gap: Gap, others: Sequence[Gap] = (), finding: str = "") -> Conclusion:
    """`others` are the gaps in the same metric by other attributes. `finding` is for a report on several."""
    metric, pair = gap.metric, gap.pair
    lower, higher = (brief(metric, group.figures[metric].estimate.value) for group in (pair.lower, pair.higher))
    ends = " to ".join(gap_size(metric, end, unit=False) for end in (pair.difference.low, pair.difference.high))
    text = (
        f"{in_a_sentence(metric)} {lower} against {higher} for {pair.higher.name}, "
        f"a gap of {gap_size(metric, pair.difference.value)} (95% CI {ends})."
    )
    # A cross of an attribute that has the gap by itself only repeats it.
    names = {one.breakdown.name for one in (gap, *others)}
    others = [
        one for one in others if CROSS not in one.breakdown.name or names.isdisjoint(one.breakdown.name.split(CROSS))
    ]
    text += f" Also {listing(map(where, others), most=2)}." * bool(others)
    harm = f"For {finding}, {_HARMS[metric]}" if finding else _HARMS[metric][0].upper() + _HARMS[metric][1:]
    return Conclusion("shown", f"{harm} {where(gap)}:", text, heading=FOR_WHOM)


def _far_below(gap: Gap, margin: float) -> Iterator[Pair]:
    """The pairs whose own intervals do not overlap, and whose values differ by more than the margin."""
    for pair in gap.pairs:
        lower, higher = (group.figures[gap.metric].estimate for group in (pair.lower, pair.higher))
        if pair.difference.value > margin and lower.high < higher.low:
            yield pair


def looks_worse(gaps: Sequence[Gap], asked: Sequence[str], margin: float) -> tuple[str, Conclusion] | None:
    """The gravest metric in which a group looks far worse though no gap is claimed for it, and the line that says so.

    The simultaneous intervals are wide for a small group, so they can leave even 5% against 59% open.
    """
    for metric, harm in _HARMS.items():
        of_metric = [gap for gap in gaps if gap.metric == metric and gap.breakdown.name in asked]

        def value(group: Subset, metric: str = metric) -> float:
            return group.figures[metric].estimate.value

        claimed = [p.lower for gap in of_metric if gap.kind == "shown" for p in gap.pairs if p.difference.low > 0]
        lowest = min(map(value, claimed), default=np.inf)
        found = [(gap, pair) for gap in of_metric for pair in _far_below(gap, margin) if value(pair.lower) < lowest]
        if not found:
            continue
        gap, pair = min(found, key=lambda entry: (value(entry[1].lower), -value(entry[1].higher)))
        own = pair.lower.figures[metric].estimate
        text = (
            f"{in_a_sentence(metric)} {brief(metric, own.value)} (95% CI {brief(metric, own.low)} to "
            f"{brief(metric, own.high)}) against {brief(metric, value(pair.higher))} for {pair.higher.name}. "
            "That may be chance, so test more such patients."
        )
        lead = f"Possibly {harm} {where(replace(gap, pairs=[pair]))}:"
        return metric, Conclusion("open", lead, text, heading=FOR_WHOM)
    return None


def no_gap_found(allowing: str = "", more: str = "") -> Conclusion:
    return Conclusion(
        "open", f"No gap was found{allowing},", f"which is no proof that there is none.{more}", heading=FOR_WHOM
    )


def _lowest_sensitivity(gaps: Sequence[Gap], margin: float) -> str:
    """Of the groups that are large enough to judge, if it would matter were it real."""
    pairs = [
        (pair, gap)
        for gap in gaps
        for pair in gap.pairs
        if gap.metric == "sensitivity" and pair.difference.value > margin
        if pair.lower.judged("sensitivity") and pair.higher.judged("sensitivity")
    ]
    if not pairs:
        return ""
    value, name, group = min(
        (p.lower.figures["sensitivity"].estimate.value, g.breakdown.name, p.lower.name) for p, g in pairs
    )
    return f" Sensitivity is lowest, at {brief('sensitivity', value)}, where {name} is {group}. That may be chance."


def not_ruled_out(gaps: Sequence[Gap]) -> str:
    """The largest gap that the intervals allow, in the gravest metric that has one."""
    if not (gaps := [gap for gap in gaps if gap.pairs]):
        return ""
    gap = min(gaps, key=lambda gap: (list(_HARMS).index(gap.metric), -gap.bound))
    by = f" by {gap.breakdown.name}" * (len({one.breakdown.name for one in gaps}) > 1)
    return f" A gap of {gap_size(gap.metric, gap.bound)} in {in_a_sentence(gap.metric)}{by} is not ruled out."


NO_GROUPS = Conclusion("open", "Not known:", "no groups of patients were compared.", heading=FOR_WHOM)


def for_whom(table: list[list[Gap]], asked: Sequence[str], margin: float) -> Iterator[Conclusion]:
    """A line for each metric with a gap. The crosses are named only if they have one, or if nothing else is open."""
    if not table:
        yield NO_GROUPS
        return
    gaps = [gap for row in table for gap in row]
    plotted = [gap for gap in gaps if gap.breakdown.name in asked]
    shown = clearest_first(gaps, asked)
    doubted, doubt = looks_worse(gaps, asked, margin) or ("", None)
    for metric in _HARMS:
        if found := [gap for gap in shown if gap.metric == metric]:
            yield gap_found(found[0], found[1:])
        if doubt and metric == doubted:
            yield doubt
    open_ = [gap for gap in plotted if gap.kind == "open"] or [gap for gap in gaps if gap.kind == "open"]
    if open_ and not shown and not doubt:
        yield no_gap_found(more=_lowest_sensitivity(open_, margin))
    if bounded := [gap for gap in plotted if gap.kind == "bounded"]:
        yield Conclusion("bounded", f"No gap over {margin:g}:", f"{by_metric(bounded, len(asked))}.", heading=FOR_WHOM)
    if open_:
        text = f"{by_metric(open_, len(asked) * (open_[0] in plotted))}.{not_ruled_out(open_)}"
        yield Conclusion("open", "Too few cases to tell:", text, heading=FOR_WHOM)
