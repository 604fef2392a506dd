"""An audit's findings in plain sentences: a gap, no gap larger than a stated size, or too few cases to tell."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fas_monai.audit.figures import Chance, cases_needed
from fas_monai.audit.subsets import WIDEST_INTERVAL, Breakdown, Measured, Subset
from fas_monai.audit.wording import LEVEL, NAMES, Finding, count, ends, number, p_is, with_interval
from fas_monai.errors import listing
from fas_monai.stats.bootstrap import GRADABLE
from fas_monai.stats.equity import spread
from fas_monai.stats.intervals import Estimate, between, equity
from fas_monai.stats.paired import holm
from fas_monai.tables.status import SYNTHETIC

_STEADY_REPLICATES = 500


@dataclass(frozen=True)
class Contrast:
    """Two groups or more, from the lowest in one figure to the highest, and the range between those two."""

    metric: str
    groups: list[Subset]
    range: Estimate

    @classmethod
    def of(cls, groups: list[Subset], metric: str) -> "Contrast | None":
        groups = sorted(groups, key=lambda group: group.figures[metric].estimate.value)
        return cls(metric, groups, between(spread, [g.figures[metric] for g in groups])) if len(groups) > 1 else None

    @property
    def extremes(self) -> str:
        ends = self.groups[0], self.groups[-1]
        return " and ".join(f"{number(g.figures[self.metric].estimate.value)} for {g.name}" for g in ends)

    def __str__(self) -> str:
        return f"It is {self.extremes}, a difference of {with_interval(self.range)}."


def _verdict(breakdown: Breakdown, metric: str, what: str, below_chance: bool, more: str) -> Finding:
    groups = breakdown.having(metric)
    judged = Contrast.of([group for group in groups if group.judged(metric)], metric)
    every = Contrast.of(groups, metric)
    lead = f"{what} by {breakdown.name}:"
    if shown := next((contrast for contrast in (judged, every) if contrast and contrast.range.low > 0), None):
        return Finding("shown", f"{lead} a gap.", f"{shown} {more}")
    if every and below_chance:
        size = f"The AUC is {every.extremes}; the difference is uncertain, and may be up to {number(every.range.high)}."
        return Finding("shown", f"{lead} a gap.", f"{more} {size}")
    if judged and judged.range.high <= WIDEST_INTERVAL:
        names = listing(group.name for group in judged.groups)
        among = f" among {names}" if len(judged.groups) < len(breakdown.groups) else ""
        return Finding("bounded", f"{lead} no gap larger than {number(judged.range.high)}{among}.", f"{judged} {more}")
    why = every or ("Fewer than two groups have this figure." if len(breakdown.groups) > 1 else "It needs two groups.")
    return Finding("open", f"{lead} too few cases to tell.", f"{why} {more}")


def _against_chance(breakdown: Breakdown, everyone: Subset, chance: Chance, adjusted: float) -> str:
    aucs, overall = breakdown.draws("auc"), everyone.figures["auc"]
    if len(aucs) < 2:
        return ""
    text = f"ES-AUC is {number(equity(overall, aucs).value)}"
    if chance.why_not:
        return f"{text}. It has no chance range: {chance.why_not}."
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
    return text


def _too_small(breakdown: Breakdown, everyone: Subset) -> Iterator[Finding]:
    if not (small := [group for group in breakdown.groups if not group.judged()]):
        return
    has = listing(
        f"{g.name} ({g.positives:,} positive, {g.n - g.positives:,} negative{', so no AUC' if g.lacks else ''})"
        for g in small
    )
    needed = int(np.median([cases_needed(group, everyone) for group in small]))
    text = f"{has}. It would take about {needed:,} positive cases in a group to see an AUC gap of 0.05."
    yield Finding("open", f"Too small to judge, by {breakdown.name}:", text)


def cautions(measured: Measured, replicates: int, whose: str = "The") -> Iterator[str]:
    """Signs that the table or the flags are not what the user meant."""
    score, threshold = measured.model.score[measured.everyone.ranked], measured.model.threshold
    low, high = score.min(), score.max()
    if measured.everyone.figures["auc"].estimate.high < 0.5:
        yield f"{whose} AUC is below 0.5. A higher score must mean the positive class: check the score and the label."
    if ((score == low) | (score == high)).all():
        yield f"{whose} scores take at most two values. An AUC needs the model's scores, not its decisions."
    if threshold is not None and not low < threshold <= high:
        yield f"{whose} scores run from {low:.4g} to {high:.4g}, so threshold {threshold:.4g} gives all one decision."
    if replicates < _STEADY_REPLICATES:
        yield f"With {replicates} replicates the intervals and p-values are rough. Use 2,000 for a publication."


def about_the_rows(measured: Measured, left_out: list[str], synthetic: bool) -> Iterator[Finding]:
    everyone = measured.everyone
    if synthetic:
        yield Finding("caution", "Caution:", f"{SYNTHETIC}.")
    if left_out:
        yield Finding("fact", "Left out of every metric:", f"{'; '.join(left_out)}.")
    if ungradable := everyone.n - len(everyone.ranked):
        text = (
            f"{ungradable:,} of {count(everyone.n, 'row')}. The AUC and the other metrics of ranking and calibration "
        )
        text += f"use the other {len(everyone.ranked):,}."
        if measured.model.threshold is not None:
            text += " Sensitivity, specificity and the other metrics of a decision count ungradable as referred."
        yield Finding("fact", "Ungradable:", text)


def cohort_sentence(everyone: Subset) -> str:
    patients = f" of {count(everyone.patients, 'patient')}" if everyone.patients < everyone.n else ""
    return f"{count(everyone.n, 'row')}{patients}, {everyone.positives:,} of them positive"


def audit_findings(measured: Measured, chances: list[Chance]) -> Iterator[Finding]:
    everyone, threshold = measured.everyone, measured.model.threshold
    figures = {name: with_interval(draws.estimate) for name, draws in everyone.figures.items() if draws.defined}
    among = "on" if len(everyone.ranked) == everyone.n else f"on the {len(everyone.ranked):,} gradable of"
    text = f"The AUC is {figures['auc']} {among} {cohort_sentence(everyone)}."
    if threshold is not None:
        text += f" At threshold {threshold:.4g}, sensitivity is {figures['sensitivity']}"
        text += f" and specificity is {figures['specificity']}."
    yield Finding("fact", "Overall:", text)
    adjusted = holm(np.array([chance.estimate.p for chance in chances]))
    for breakdown, chance, p_holm in zip(measured.breakdowns, chances, adjusted, strict=True):
        more = _against_chance(breakdown, everyone, chance, p_holm)
        yield _verdict(breakdown, "auc", "AUC", chance.estimate.p < LEVEL, more)
        yield from _too_small(breakdown, everyone)
        for name in ("sensitivity", "specificity", GRADABLE):
            if name in everyone.figures:
                yield _verdict(breakdown, name, NAMES[name], False, "")
        for rows in breakdown.unknown:
            text = f"{count(rows.n, 'row')}, counted in the overall figures and in no comparison of groups."
            yield Finding("fact", f"Unknown {breakdown.name}:", text)
