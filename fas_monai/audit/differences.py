"""The rows of `comparison.csv`, and what they say in plain sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.audit.findings import cohort_sentence
from fas_monai.audit.subsets import Breakdown, Measured, Subset
from fas_monai.audit.wording import LEVEL, NAMES, Conclusion, ends, number, p_is, rounded_up
from fas_monai.core.errors import listing
from fas_monai.stats.difference import difference_with_p
from fas_monai.stats.equity import equity_scaled, spread, worst_group
from fas_monai.stats.intervals import Draws, Estimate
from fas_monai.stats.metrics import GRADABLE
from fas_monai.stats.paired import holm, paired_difference
from fas_monai.stats.roc import SPECIFICITIES

COLUMNS = ["attribute", "group", "metric", "difference", "ci_low", "ci_high", "p", "p_holm"]
_OF_GROUPS = ("auc", "sensitivity", "specificity", GRADABLE)
_OF_EVERYONE = (*_OF_GROUPS, *SPECIFICITIES, "brier")
_SHARES = ("sensitivity", "specificity", GRADABLE, *SPECIFICITIES)
_MOST_NAMED = 3

Row = tuple[str, str, str, float, float, Estimate]


def _of_subset(attribute: str, a: Subset, b: Subset) -> Iterator[Row]:
    for metric in _OF_GROUPS if attribute else _OF_EVERYONE:
        if metric in a.figures and metric in b.figures:
            x, y = a.figures[metric], b.figures[metric]
            # Newcombe's (1998) correction for paired shares, without which a few discordant cases would seem certain.
            step = 1 / x.cases**2 if metric in _SHARES and x.defined else 0
            yield attribute, a.name, metric, x.plain[0], y.plain[0], difference_with_p(x, y, step)


def _of_attribute(name: str, overall: tuple[Draws, Draws], a: list[Draws], b: list[Draws]) -> Iterator[Row]:
    if not a:
        yield from ((name, "", metric, np.nan, np.nan, Estimate()) for metric in ("es_auc", "worst_group_auc"))
        return
    groups = np.moveaxis(np.array([(x.widened, y.widened) for x, y in zip(a, b, strict=True)]), 0, -1)
    figures = {"es_auc": equity_scaled(np.array([auc.widened for auc in overall]), groups)}
    figures["worst_group_auc"] = worst_group(groups)
    if len(a) > 1:
        figures["auc_range"] = spread(groups)
    for metric, (x, y) in figures.items():
        yield name, "", metric, x[0], y[0], paired_difference(x, y)


def difference_table(a: Measured, b: Measured) -> pd.DataFrame:
    """`COLUMNS`, and each model's own figure in `a` and `b`."""
    rows = list(_of_subset("", a.everyone, b.everyone))
    overall = a.everyone.figures["auc"], b.everyone.figures["auc"]
    for x, y in zip(a.breakdowns, b.breakdowns, strict=True):
        rows += _of_attribute(x.name, overall, x.draws("auc"), y.draws("auc"))
        for pair in zip(x.groups + x.unknown, y.groups + y.unknown, strict=True):
            rows += _of_subset(x.name, *pair)
    table = pd.DataFrame(
        [(*row[:5], row[5].value, row[5].low, row[5].high, row[5].p) for row in rows],
        columns=[*COLUMNS[:3], "a", "b", *COLUMNS[3:7]],
    )
    return table.assign(p_holm=holm(table["p"].to_numpy()))


def _verdict(what: str, row: Any, judged: bool, margin: float) -> Conclusion:
    if np.isnan(row.difference):
        return Conclusion("open", f"{what}: too few cases to tell.", "It needs both classes.", what)
    text = (
        f"It is {number(row.a)} for A and {number(row.b)} for B, a difference of {number(row.difference, '+')} "
        f"(95% CI {ends(row.ci_low, row.ci_high, '+')}; {p_is(row.p)}, Holm-adjusted {p_is(row.p_holm)})."
    )
    side = "higher" if row.difference > 0 else "lower"
    if row.p_holm < LEVEL:
        return Conclusion("shown", f"{what}: B is {side}.", text, f"{what}: B is {side}")
    if row.p < LEVEL:
        lead = f"{what}: B may be {side}, but among this many tests that could be chance."
        return Conclusion("open", lead, text, what)
    if not judged or (bound := max(-row.ci_low, row.ci_high)) > margin:
        return Conclusion("open", f"{what}: too few cases to tell.", text, what)
    return Conclusion("bounded", f"{what}: no difference larger than {rounded_up(bound)}.", text, what)


def _levelling(breakdown: Breakdown, rows: dict[tuple[str, str], Any]) -> Iterator[Conclusion]:
    """Says when ES-AUC moved against the best group, and the worst group did not account for it."""
    groups = [rows[group.name, "auc"] for group in breakdown.having("auc")]
    scaled, worst = rows["", "es_auc"], rows["", "worst_group_auc"]
    if len(groups) < 2:
        return
    sign = np.sign(scaled.difference)
    best = max(groups, key=lambda row: row.a if sign > 0 else row.b)
    against, along = -sign * best.difference, sign * worst.difference
    if against > 0 and (along <= 0 or (along < against / 4 and worst.p >= LEVEL)):
        moves = ("rose", "fell") if sign > 0 else ("fell", "rose")
        subject = f"ES-AUC by {breakdown.name} {moves[0]} only because the best group {moves[1]}"
        yield Conclusion(
            "caution",
            f"{subject}.",
            f"The AUC of {best.group} went from {number(best.a)} to {number(best.b)}, and the worst group's from "
            f"{number(worst.a)} to {number(worst.b)}. That is no {'gain' if sign > 0 else 'loss'} for patients.",
            subject,
        )


def comparison_findings(table: pd.DataFrame, a: Measured, margin: float) -> Iterator[Conclusion]:
    def rows_of(attribute: str) -> dict[tuple[str, str], Any]:
        return {(row.group, row.metric): row for row in table[table["attribute"] == attribute].itertuples()}

    yield Conclusion("fact", "Both models", f"were scored on the same {cohort_sentence(a.everyone)}.")
    for (_, metric), row in rows_of("").items():
        if metric in _OF_GROUPS or row.p_holm < LEVEL:
            yield _verdict(f"{NAMES[metric]} overall", row, a.everyone.figures[metric].enough, margin)
    for breakdown in a.breakdowns:
        rows, aucs = rows_of(breakdown.name), breakdown.draws("auc")
        judged = len(aucs) == len(breakdown.groups) > 1 and all(auc.enough for auc in aucs)
        yield _verdict(f"ES-AUC by {breakdown.name}", rows["", "es_auc"], judged, margin)
        yield from _levelling(breakdown, rows)
        yield _verdict(f"Worst group's AUC by {breakdown.name}", rows["", "worst_group_auc"], judged, margin)
        for (group, metric), row in rows.items():
            if group and row.p < LEVEL and (metric == "auc" or row.p_holm < LEVEL):
                yield _verdict(f"{NAMES[metric]} for {group} ({breakdown.name})", row, True, margin)
        if small := [
            g.name + (" (no AUC)" if g.lacks else "") for g in breakdown.groups if not g.figures["auc"].enough
        ]:
            yield Conclusion("open", f"Too small to judge, by {breakdown.name}:", f"{listing(small)}.")


def comparison_verdict(findings: list[Conclusion]) -> Iterator[Conclusion]:
    """The overall AUC, and then a line for each kind of answer. `findings` start with the cohort and that AUC."""
    yield findings[1]
    leads = {"shown": "Differences:", "caution": "Mind:", "bounded": "No difference that matters:"}
    for kind, lead in (leads | {"open": "Could not be judged:"}).items():
        listed = [finding for finding in findings[2:] if finding.kind == kind and finding.subject]
        if names := [finding.subject for finding in listed]:
            more = f"; and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            yield Conclusion(listed[0].kind, lead, f"{'; '.join(names[:_MOST_NAMED])}{more}.")
