"""The lines, at most five, with which an audit opens."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fas_monai.audit.gaps import Gap
from fas_monai.audit.subsets import Measured, Subset
from fas_monai.audit.wording import Conclusion, count, in_a_sentence, number
from fas_monai.core.errors import listing

_MOST_NAMED = 2


def _overall(measured: Measured, synthetic: bool) -> Conclusion:
    everyone = measured.everyone
    metrics = [name for name in ("auc", "sensitivity", "specificity") if name in everyone.figures]
    values = ", ".join(f"{in_a_sentence(name)} {number(everyone.figures[name].estimate.value)}" for name in metrics)
    patients = count(everyone.patients, "SYNTHETIC patient" if synthetic else "patient")
    patients = f"{everyone.n:,} {everyone.noun}s of {patients}" if everyone.patients < everyone.n else patients
    ungradable = 1 - len(everyone.ranked) / everyone.n
    text = f"{values} in {patients}{f', {ungradable:.1%} ungradable' * bool(ungradable)}."
    return Conclusion("fact", "Overall:", f"{text} {about_retakes(measured)}".strip())


def about_retakes(measured: Measured) -> str:
    """The two parts of the sensitivity, since a model that will not look at an image has not found its disease."""
    everyone = measured.everyone
    if not measured.model.decides or not (retakes := int(np.isnan(measured.model.decided).sum())):
        return ""
    hits, by_retake = (
        round(everyone.figures[name].estimate.value * everyone.positives)
        for name in ("sensitivity", "sensitivity_from_retakes")
    )
    return (
        f"A retake counts as referred, and is needed for {retakes:,} of {count(everyone.n, everyone.noun)}. "
        f"The sensitivity's {hits:,} of {everyone.positives:,} are {hits - by_retake:,} detected and "
        f"{count(by_retake, 'retake')}."
    )


def by_metric(gaps: list[Gap], attributes: int) -> str:
    """Such as "AUC and sensitivity by race, sex; specificity by sex"."""
    names, metrics = defaultdict(list), defaultdict(list)
    for gap in gaps:
        names[gap.metric].append(gap.breakdown.name)
    for metric, attribute_names in names.items():
        where = "every attribute" if len(attribute_names) == attributes > 1 else listing(attribute_names, most=3)
        metrics[where].append(in_a_sentence(metric))
    return "; ".join(f"{' and '.join(metric_names)} by {where}" for where, metric_names in metrics.items())


def _found(gaps: list[Gap], attributes: int) -> Conclusion:
    clearest = max(gaps, key=lambda gap: gap.pair.difference.low)
    values = f"{clearest.value_of(clearest.pair.lower)} against {clearest.value_of(clearest.pair.higher)}"
    which = f"The clearest is {in_a_sentence(clearest.metric)}," if len(gaps) > 1 else "It is"
    return Conclusion("shown", "Gaps found:", f"{by_metric(gaps, attributes)}. {which} {values}.")


def _missed_in(group: Subset, unit: str = "") -> str:
    share = 1 - group.figures["sensitivity"].estimate.value
    return f"{round(share * group.positives):,} of {group.positives:,}{unit} ({share:.0%})"


def _missed(measured: Measured, gaps: list[Gap]) -> Conclusion:
    """Names the groups with a gap in sensitivity. If there is none, it names the worst that is not too small."""
    everyone = measured.everyone
    text = _missed_in(
        everyone, f" positive {everyone.noun}s" if everyone.patients < everyone.n else " positive patients"
    )
    shown = [gap for gap in gaps if gap.metric == "sensitivity" and gap.kind == "shown"]
    groups = [gap.pair.lower for gap in sorted(shown, key=lambda gap: -gap.pair.difference.low)[:_MOST_NAMED]]
    having = [group for breakdown in measured.breakdowns for group in breakdown.having("sensitivity")]
    if having and not groups:
        groups = [min(having, key=lambda g: (not g.judged("sensitivity"), g.figures["sensitivity"].estimate.value))]
    attribute = {id(group): breakdown.name for breakdown in measured.breakdowns for group in breakdown.groups}
    text += "".join(f"; {_missed_in(group)} where {attribute[id(group)]} is {group.name}" for group in groups)
    return Conclusion("fact", "Missed cases:", f"{text}{'' if shown or not groups else ', which may be chance'}.")


def verdict(measured: Measured, table: list[list[Gap]], margin: float, synthetic: bool) -> Iterator[Conclusion]:
    gaps = [gap for row in table for gap in row]
    shown, bounded, open_ = ([gap for gap in gaps if gap.kind == kind] for kind in ("shown", "bounded", "open"))
    yield _overall(measured, synthetic)
    if shown:
        yield _found(shown, len(table))
    elif open_:
        yield Conclusion("open", "No gap was found,", "which is no proof that there is none.")
    has_threshold = measured.model.decides
    if has_threshold:
        yield _missed(measured, gaps)
    if bounded:
        yield Conclusion("bounded", f"No gap over {margin:g}:", f"{by_metric(bounded, len(table))}.")
    unjudged = [f"too few cases for {by_metric(open_, len(table))}"] if open_ else []
    unjudged += [] if table else ["no --groups to compare"]
    unjudged += [] if has_threshold else ["no --threshold to count missed cases at"]
    if unjudged:
        yield Conclusion("open", "Could not be judged:", f"{'; and '.join(unjudged)}.")
