"""A comparison of two models in plain sentences."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fas_monai.audit.differences import Differences, change_with_interval, shown_as, where
from fas_monai.audit.subsets import Breakdown
from fas_monai.audit.wording import (
    LEVEL,
    MARGIN,
    NAMES,
    WHAT_NEXT,
    Conclusion,
    count,
    in_a_sentence,
    number,
    p_is,
    rounded_up,
)
from fas_monai.core.errors import listing

HOW_GOOD_IS_EACH, FOR_WHOM_IS_ONE_WORSE = "How good is each?", "For whom is one worse?"
_MOST_NAMED = 2


def _bound(row: Any) -> float:
    return float(max(-row.ci_low, row.ci_high))


def _is_bounded(differences: Differences, row: Any, judged: bool = True) -> bool:
    return judged and _bound(row) <= (differences.margin or MARGIN)


def _lead(differences: Differences) -> Conclusion:
    (a, b), auc, finding = differences.names, differences.overall["auc"], differences.finding
    figures = f"{number(auc.b)} against {number(auc.a)}, a difference of {change_with_interval(auc)}"
    # An AUC says nothing of the thresholds, at which the two may still make very different errors.
    errors = [row for row in differences.overall.values() if row is not auc and differences.is_shown(row)]
    has = " and ".join(f"the {'higher' if row.difference > 0 else 'lower'} {row.metric}" for row in errors)
    figures += f", and at its threshold '{b}' has {has}." if errors else "."
    if differences.is_shown(auc):
        side = "better" if auc.difference > 0 else "worse"
        small = f", by less than the margin of {differences.margin or MARGIN:g}" * _is_bounded(differences, auc)
        return Conclusion("shown", f"'{b}' detects {finding} {side} than '{a}'{small}:", f"its AUC is {figures}")
    if _is_bounded(differences, auc, differences.everyone.figures["auc"].enough):
        return Conclusion("bounded", f"'{b}' and '{a}' detect {finding} about equally well:", f"the AUC is {figures}")
    lead = f"There are too few patients to tell whether '{b}' or '{a}' detects {finding} better:"
    return Conclusion("open", lead, f"the AUC is {figures}")


def errors_of_each(differences: Differences) -> Conclusion:
    (a, b), everyone = differences.names, differences.everyone
    if "sensitivity" not in differences.overall:
        text = "Sensitivity and specificity are not compared, since no --threshold was given."
        return Conclusion("open", "", text, heading=HOW_GOOD_IS_EACH)
    missed, flagged = zip(*map(differences.errors, (0, 1)), strict=True)
    text = (
        f"Of {count(everyone.positives, everyone.noun)} with {differences.finding}, '{b}' misses {missed[1]:,} and "
        f"'{a}' misses {missed[0]:,}. Of {everyone.n - everyone.positives:,} without it, they wrongly flag "
        f"{flagged[1]:,} and {flagged[0]:,}."
    )
    return Conclusion("fact", "", text + _about_retakes(differences), heading=HOW_GOOD_IS_EACH)


def _about_retakes(differences: Differences) -> str:
    retakes = [differences.retakes(side) for side in (0, 1)]
    of_each = f"{retakes[1]:,} for '{differences.names[1]}' and {retakes[0]:,} for '{differences.names[0]}'"
    return f" A retake, for want of gradable images, counts as flagged: {of_each}." * any(retakes)


def _known_groups(differences: Differences) -> set[tuple[str, str]]:
    return {(by.name, group.name) for by in differences.measured[0].breakdowns for group in by.groups}


def losses_in_words(differences: Differences, side: int) -> str:
    """Such as "where sex is F (sensitivity 61.0% against 80.2%)". A group is named once, with its clearest metric."""
    rows, known = differences.losses(side), _known_groups(differences)
    metrics = dict.fromkeys(row.metric for row in rows)
    everywhere = [name for name in metrics if {row[1:3] for row in rows if row.metric == name} >= known]
    phrases = [f"in {' and '.join(map(in_a_sentence, everywhere))} for every group"] if everywhere else []
    clearest: dict[tuple[str, str], Any] = {}
    for row in (row for row in rows if row.metric not in everywhere):
        clearest.setdefault((row.attribute, row.group), row)
    for row in list(clearest.values())[:_MOST_NAMED]:
        own, other = (shown_as(row.metric, value) for value in ((row.b, row.a) if side else (row.a, row.b)))
        phrases.append(f"{where(row)} ({in_a_sentence(row.metric)} {own} against {other})")
    phrases += [f"in {count(len(clearest) - _MOST_NAMED, 'more group')}"] * (len(clearest) > _MOST_NAMED)
    last = ", and also " if everywhere else " and "
    return f"{last.join(filter(None, [', '.join(phrases[:-1]), phrases[-1]]))}."


def no_loss(differences: Differences, lead: str, heading: str) -> Conclusion:
    """For when no group is shown to lose. It is an all-clear only if every group's intervals lie within the margin."""
    if not (known := _known_groups(differences)):
        return Conclusion("open", "", "No groups were compared. Name them with --groups, such as sex.", heading=heading)
    rows = [row for row in differences.rows.values() if (row.attribute, row.group) in known]
    unsure = {(row.attribute, row.group) for row in rows if not _is_bounded(differences, row)}
    size = f"{100 * (differences.margin or MARGIN):g} points"
    if not unsure:
        return Conclusion("bounded", lead, f"No group differs by more than {size}.", heading=heading)
    which = "every group" if unsure == known else f"{len(unsure)} of the {len(known)} groups"
    return Conclusion("open", lead, f"In {which}, a difference of {size} is still possible.", heading=heading)


def for_whom(differences: Differences) -> Iterator[Conclusion]:
    losses = [differences.losses(side) for side in (0, 1)]
    for side in (1, 0):
        if losses[side]:
            lead, text = f"'{differences.names[side]}' is worse", losses_in_words(differences, side)
            yield Conclusion("shown", lead, text, heading=FOR_WHOM_IS_ONE_WORSE)
    if not any(losses):
        yield no_loss(differences, "Neither is shown to be worse for a group.", FOR_WHOM_IS_ONE_WORSE)


def _levelling(differences: Differences, breakdown: Breakdown) -> Iterator[Conclusion]:
    """Says when ES-AUC moved against the best group, and the worst group did not account for it."""
    groups = [differences.rows[breakdown.name, group.name, "auc"] for group in breakdown.having("auc")]
    scaled, worst = (differences.rows[breakdown.name, "", metric] for metric in ("es_auc", "worst_group_auc"))
    if len(groups) < 2:
        return
    sign = np.sign(scaled.difference)
    best = max(groups, key=lambda row: row.a if sign > 0 else row.b)
    against, along = -sign * best.difference, sign * worst.difference
    if against > 0 and (along <= 0 or (along < against / 4 and worst.p >= LEVEL)):
        order = slice(None, None, -1 if sign > 0 else 1)
        of_best, of_worst = (" against ".join(map(number, (row.a, row.b)[order])) for row in (best, worst))
        yield Conclusion(
            "caution",
            f"'{differences.names[order][0]}' has the higher ES-AUC by {breakdown.name} only because its best group "
            "does worse.",
            f"The AUC {where(best)} is {of_best}, and the worst group's is {of_worst}. That is no gain for patients.",
        )


def _what_next(differences: Differences, lead: Conclusion, audits: list[str]) -> Conclusion:
    """A threshold trades sensitivity for specificity, so a gain in one of them alone makes no model the better."""
    names, overall = differences.names, differences.overall
    losses = [
        [row for row in overall.values() if differences.is_shown(row) and differences.worse(row) == side]
        + differences.losses(side)
        for side in (0, 1)
    ]
    ranks_worse = [any(row.metric == "auc" for row in rows) for rows in losses]
    if all(ranks_worse):
        text = "Each has the higher AUC for some patients. Choose by the patients whom your clinic sees."
    elif any(ranks_worse):
        better = ranks_worse.index(False)
        text = f"The AUC{'' if lead.kind == 'shown' else ' in some groups'} favours '{names[better]}'. "
        if lower := " and ".join(dict.fromkeys(in_a_sentence(row.metric) for row in losses[better])):
            text += f"Check that you can accept its lower {lower}, and audit it for gaps between groups."
        else:
            text += "Before you use it, audit it for gaps between groups."
        return Conclusion("fact", "", text, command=audits[better])
    elif any(losses):
        text = (
            "Neither is shown to have the higher AUC, so their differences may come from their thresholds. "
            "Choose by what costs your patients more: a missed case or a false alarm."
        )
    elif lead.kind == "bounded":
        size = f"{differences.margin or MARGIN:g}"
        text = f"The AUCs differ by less than {size}. Keep the model that is in use, or the simpler one."
    else:
        text = "Do not choose between them on these results. Four times as many patients would halve each interval."
    return Conclusion("fact", "", text)


def comparison_verdict(differences: Differences, audits: list[str]) -> Iterator[Conclusion]:
    """The first line is the whole answer in one sentence. `audits` has the command that audits each run."""
    yield (lead := _lead(differences))
    yield errors_of_each(differences)
    yield from for_whom(differences)
    yield replace(_what_next(differences, lead, audits), heading=WHAT_NEXT)


def _finding(differences: Differences, row: Any, judged: bool) -> Conclusion:
    what, (a, b) = f"{NAMES[row.metric]} {where(row)}:", differences.names
    if np.isnan(row.difference):
        return Conclusion("open", f"{what} too few cases to tell.", "It needs both classes.")
    text = (
        f"It is {shown_as(row.metric, row.b)} for '{b}' and {shown_as(row.metric, row.a)} for '{a}', a difference of "
        f"{change_with_interval(row)}; {p_is(row.p)}, Holm-adjusted {p_is(row.p_holm)}."
    )
    better = differences.names[1 - differences.worse(row)]
    if differences.is_shown(row):
        return Conclusion("shown", f"{what} '{better}' is better.", text)
    if row.p < LEVEL:
        return Conclusion(
            "open", f"{what} '{better}' may be better, but among this many tests that could be chance.", text
        )
    if not _is_bounded(differences, row, judged):
        return Conclusion("open", f"{what} too few cases to tell.", text)
    return Conclusion("bounded", f"{what} no difference larger than {rounded_up(_bound(row))}.", text)


def findings_of_groups(differences: Differences, attribute: str) -> Iterator[Conclusion]:
    for row in differences.rows.values():
        if row.attribute == attribute and row.group and row.p < LEVEL:
            yield _finding(differences, row, judged=True)


def comparison_findings(differences: Differences) -> Iterator[Conclusion]:
    for row in differences.rows.values():
        if not row.attribute and (row.metric in differences.overall or differences.is_shown(row)):
            yield _finding(differences, row, differences.everyone.figures[row.metric].enough)
    for breakdown in differences.measured[0].breakdowns:
        aucs = breakdown.draws("auc")
        judged = len(aucs) == len(breakdown.groups) > 1 and all(auc.enough for auc in aucs)
        yield _finding(differences, differences.rows[breakdown.name, "", "es_auc"], judged)
        yield from _levelling(differences, breakdown)
        yield _finding(differences, differences.rows[breakdown.name, "", "worst_group_auc"], judged)
        yield from findings_of_groups(differences, breakdown.name)
        if small := [g.name + " (no AUC)" * bool(g.lacks) for g in breakdown.groups if not g.figures["auc"].enough]:
            yield Conclusion("open", f"Too small to judge, by {breakdown.name}:", f"{listing(small)}.")
