"""An audit's findings in plain sentences."""

from collections.abc import Iterator

import numpy as np

from fas_monai.audit.figures import Chance, cases_needed
from fas_monai.audit.gaps import Gap
from fas_monai.audit.subsets import Breakdown, Measured, Subset
from fas_monai.audit.wording import LEVEL, Conclusion, at_threshold, count, ends, number, p_is, with_interval
from fas_monai.core.errors import listing
from fas_monai.stats.difference import difference
from fas_monai.stats.intervals import equity
from fas_monai.stats.paired import holm
from fas_monai.tables.attributes import CROSS

_STEADY_REPLICATES = 500


def _against_chance(breakdown: Breakdown, everyone: Subset, chance: Chance, adjusted: float) -> Iterator[Conclusion]:
    aucs, overall = breakdown.draws("auc"), everyone.figures["auc"]
    if len(aucs) < 2:
        return
    lead, text = f"ES-AUC by {breakdown.name}:", number(equity(overall, aucs).value)
    if chance.why_not:
        yield Conclusion("fact", lead, f"{text}. It has no chance range: {chance.why_not}.")
        return
    noise = chance.estimate
    text += f", where a model with no gap would get {ends(noise.low, noise.high)} ({p_is(noise.p)})."
    if noise.p < LEVEL <= adjusted:
        text += f" Among this many attributes that could be chance (Holm-adjusted {p_is(adjusted)})."
    sides = {np.sign(auc.estimate.value - overall.estimate.value) for auc in aucs}
    if noise.p < LEVEL and len(sides) == 1:
        text += (
            f" Every group's AUC is {'above' if 1 in sides else 'below'} the overall one, which happens when the "
            "scores run higher in some groups than in others: look at the sensitivities and specificities."
        )
    yield Conclusion("fact", lead, text)


def _too_small(breakdown: Breakdown, everyone: Subset, margin: float) -> Iterator[Conclusion]:
    if not (small := [group for group in breakdown.groups if not group.judged()]):
        return
    has = listing(
        f"{g.name} ({g.positives:,} positive, {g.n - g.positives:,} negative{', so no AUC' if g.lacks else ''})"
        for g in small
    )
    needed = int(np.median([cases_needed(group, everyone, margin) for group in small]))
    text = f"{has}. It would take about {needed:,} positive cases in a group to see an AUC gap of {margin:g}."
    yield Conclusion("open", f"Too small to judge, by {breakdown.name}:", text)


def is_reversed(subset: Subset) -> bool:
    return subset.figures["auc"].estimate.high < 0.5


def may_be_chance(subset: Subset) -> bool:
    return subset.figures["auc"].estimate.low <= 0.5


def are_decisions(score: np.ndarray) -> bool:
    """Whether the scores, NaN apart, take at most two values."""
    return not ((score > np.nanmin(score)) & (score < np.nanmax(score))).any()


def has_one_decision(measured: Measured) -> bool:
    return bool(np.ptp(measured.model.refers(measured.everyone.ranked) * 1) == 0)


def cautions(measured: Measured, replicates: int, whose: str = "The") -> Iterator[str]:
    """Signs that the table or the flags are not what the user meant."""
    score, threshold = measured.model.score[measured.everyone.ranked], measured.model.threshold
    low, high = score.min(), score.max()
    if is_reversed(measured.everyone):
        yield f"{whose} AUC is below 0.5. A higher score must mean the positive class: check the score and the label."
    elif may_be_chance(measured.everyone):
        yield f"{whose} AUC is not shown to be better than chance: its 95% interval includes 0.5."
    if are_decisions(score):
        yield f"{whose} scores take at most two values. An AUC needs the model's scores, not its decisions."
    if threshold is not None and has_one_decision(measured):
        is_beyond = np.all(threshold <= low) or np.all(threshold > high)
        cause = f"so {at_threshold(threshold)} gives" if is_beyond else "and the model gives"
        yield f"{whose} scores run from {low:.4g} to {high:.4g}, {cause} all one decision."
    if replicates < _STEADY_REPLICATES:
        yield f"With {replicates} replicates the intervals and p-values are rough. Use 2,000 for a publication."


def worse_unknowns(measured: Measured, margin: float) -> Iterator[str]:
    """Rows of unknown group are in no test for gaps, so a model that fails on them would go unremarked."""
    for breakdown in measured.breakdowns:
        for rows in breakdown.unknown if CROSS not in breakdown.name else []:
            auc, overall = rows.figures["auc"], measured.everyone.figures["auc"]
            if auc.enough and (lead := difference(overall, auc)).high < 0 and lead.value < -margin:
                value = number(auc.estimate.value)
                where = f"{count(rows.n, rows.noun)} of unknown {breakdown.name}"
                yield f"The AUC is only {value} in {where}, which no gap covers."


def about_the_rows(measured: Measured) -> Iterator[str]:
    everyone = measured.everyone
    if ungradable := everyone.n - len(everyone.ranked):
        text = f"Ungradable or refused: {ungradable:,} of {count(everyone.n, everyone.noun)}. The AUC and the other "
        text += f"metrics of ranking and calibration use the other {len(everyone.ranked):,}."
        if measured.model.decides:
            text += " Sensitivity, specificity and the other metrics of a decision count a retake as referred."
        yield text


def cohort_sentence(everyone: Subset) -> str:
    patients = f" of {count(everyone.patients, 'patient')}" if everyone.patients < everyone.n else ""
    return f"{count(everyone.n, everyone.noun)}{patients}, {everyone.positives:,} of them positive"


def audit_findings(
    measured: Measured, gaps: list[list[Gap]], chances: list[Chance], margin: float
) -> Iterator[Conclusion]:
    everyone, threshold = measured.everyone, measured.model.threshold
    figures = {name: with_interval(draws.estimate) for name, draws in everyone.figures.items() if draws.defined}
    among = "on" if len(everyone.ranked) == everyone.n else f"on the {len(everyone.ranked):,} gradable of"
    text = f"The AUC is {figures['auc']} {among} {cohort_sentence(everyone)}."
    if measured.model.decides:
        text += f" At {at_threshold(threshold)}, sensitivity is {figures['sensitivity']}"
        text += f" and specificity is {figures['specificity']}."
    yield Conclusion("fact", "Overall:", text)
    adjusted = holm(np.array([chance.estimate.p for chance in chances]))
    for breakdown, attribute_gaps, chance, p_holm in zip(measured.breakdowns, gaps, chances, adjusted, strict=True):
        yield from map(Gap.finding, attribute_gaps)
        yield from _against_chance(breakdown, everyone, chance, p_holm)
        yield from _too_small(breakdown, everyone, margin)
        for rows in breakdown.unknown:
            text = f"{count(rows.n, rows.noun)}, counted in the overall metrics and in no comparison of groups."
            yield Conclusion("fact", f"Unknown {breakdown.name}:", text)
