"""The differences between two models, or a model and a reader: the rows of `comparison.csv`, and each in words."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.cases import Cases
from fas_monai.audit.subsets import Measured, Subset
from fas_monai.audit.wording import LEVEL, NAMES, count, number, under_headings
from fas_monai.stats.bootstrap import ModelScores
from fas_monai.stats.difference import difference_with_p
from fas_monai.stats.equity import equity_scaled, spread, worst_group
from fas_monai.stats.intervals import Draws, Estimate
from fas_monai.stats.metrics import GRADABLE
from fas_monai.stats.paired import holm, paired_difference, paired_proportions
from fas_monai.stats.roc import SPECIFICITIES

COLUMNS = ["attribute", "group", "metric", "difference", "ci_low", "ci_high", "p", "p_holm"]
HEADLINE = ("auc", "sensitivity", "specificity")
_PROPORTIONS = ("sensitivity", "specificity", GRADABLE)
_OF_GROUPS = ("auc", *_PROPORTIONS)
_OF_EVERYONE = (*_OF_GROUPS, *SPECIFICITIES, "brier")
_PERCENTAGES = (*_PROPORTIONS, *SPECIFICITIES)
_LOWER_IS_BETTER = ("brier", "auc_range")

_Row = tuple[str, str, str, float, float, Estimate]


def _proportions(metric: str, models: list[ModelScores], cases: Cases, rows: np.ndarray) -> Estimate:
    if metric == GRADABLE:
        a, b = (~np.isnan(model.score[rows]) for model in models)
    else:
        of_positives = metric == "sensitivity"
        rows = rows[cases.label[rows] == of_positives]
        a, b = (model.refers(rows) == of_positives for model in models)
    return paired_proportions(a, b, cases.patient[rows])


def _of_attribute(name: str, overall: tuple[Draws, Draws], a: list[Draws], b: list[Draws]) -> Iterator[_Row]:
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


def difference_table(a: Measured, b: Measured, cases: Cases, *, decisions_only: bool = False) -> pd.DataFrame:
    """`COLUMNS`, in which a difference is `b` minus `a`, and each one's own figure in the columns `a` and `b`."""

    def of_subset(attribute: str, first: Subset, second: Subset) -> Iterator[_Row]:
        for metric in _PROPORTIONS if decisions_only else _OF_GROUPS if attribute else _OF_EVERYONE:
            if metric not in first.figures or metric not in second.figures:
                continue
            x, y = first.figures[metric], second.figures[metric]
            if metric in _PROPORTIONS:
                estimate = _proportions(metric, [a.model, b.model], cases, first.rows)
            else:
                # Newcombe's (1998) correction, without which a few discordant cases would seem certain.
                estimate = difference_with_p(x, y, 1 / x.cases**2 if metric in SPECIFICITIES and x.defined else 0)
            yield attribute, first.name, metric, x.plain[0], y.plain[0], estimate

    rows = list(of_subset("", a.everyone, b.everyone))
    overall = a.everyone.figures["auc"], b.everyone.figures["auc"]
    for x, y in zip(a.breakdowns, b.breakdowns, strict=True):
        rows += [] if decisions_only else _of_attribute(x.name, overall, x.draws("auc"), y.draws("auc"))
        for pair in zip(x.groups + x.unknown, y.groups + y.unknown, strict=True):
            rows += of_subset(x.name, *pair)
    table = pd.DataFrame(
        [(*row[:5], row[5].value, row[5].low, row[5].high, row[5].p) for row in rows],
        columns=[*COLUMNS[:3], "a", "b", *COLUMNS[3:7]],
    )
    return table.assign(p_holm=holm(table["p"].to_numpy()))


def shown_as(metric: str, value: float, sign: str = "") -> str:
    """A proportion as a percentage, and a signed one in percentage points, without a unit."""
    if metric not in _PERCENTAGES or np.isnan(value):
        return number(value, sign)
    return f"{100 * value:+z.1f}" if sign else f"{value:.1%}"


def own_interval(metric: str, estimate: Estimate) -> str:
    return " to ".join(shown_as(metric, end).removesuffix("%") for end in (estimate.low, estimate.high))


def change(row: Any, unit: str = "points") -> str:
    has_unit = row.metric in _PERCENTAGES and not np.isnan(row.difference)
    return f"{shown_as(row.metric, row.difference, '+')}{f' {unit}' * has_unit}"


def change_interval(row: Any) -> str:
    if np.isnan(row.difference):
        return ""
    ends = [shown_as(row.metric, end, "+") for end in (row.ci_low, row.ci_high)]
    if row.ci_high < 0:  # An end that rounds to zero keeps its sign, or the interval would seem to include zero.
        ends = [end.replace("+", "-") for end in ends]
    return " to ".join(ends)


def change_with_interval(row: Any, unit: str = "points") -> str:
    return f"{change(row, unit)} (95% CI {change_interval(row)})"


def where(row: Any) -> str:
    return (
        f"where {row.attribute} is {row.group}" if row.group else f"by {row.attribute}" if row.attribute else "overall"
    )


@dataclass(frozen=True)
class Differences:
    """A `difference_table` with what it takes to speak of it. Of each pair, the reference comes first.

    The `primary` metrics are judged, for everyone, by their own intervals. Any other needs Holm's adjustment.
    """

    table: pd.DataFrame
    measured: list[Measured]
    names: list[str]
    finding: str
    margin: float | None
    primary: tuple[str, ...]

    @cached_property
    def rows(self) -> dict[tuple[str, str, str], Any]:
        """By attribute, group and metric."""
        return {row[1:4]: row for row in self.table.itertuples()}

    @cached_property
    def overall(self) -> dict[str, Any]:
        """Everyone's rows of the `HEADLINE` metrics."""
        return {metric: self.rows["", "", metric] for metric in HEADLINE if ("", "", metric) in self.rows}

    @property
    def everyone(self) -> Subset:
        return self.measured[0].everyone

    def subset(self, row: Any) -> Subset:
        """The row's group, as the reference measured it."""
        by = next(breakdown for breakdown in self.measured[0].breakdowns if breakdown.name == row.attribute)
        return next(group for group in by.groups + by.unknown if group.name == row.group)

    def retakes(self, side: int) -> int:
        return int(np.isnan(self.measured[side].model.decided).sum())

    def is_shown(self, row: Any) -> bool:
        return bool((row.p if not row.attribute and row.metric in self.primary else row.p_holm) < LEVEL)

    def worse(self, row: Any) -> int:
        """The index of the one with the worse figure."""
        return int((row.difference < 0) != (row.metric in _LOWER_IS_BETTER))

    def losses(self, side: int) -> list[Any]:
        """The rows of groups for which this one is shown to be worse, the clearest first."""
        rows = [row for row in self.rows.values() if row.group and self.is_shown(row) and self.worse(row) == side]
        return sorted(rows, key=lambda row: row.p)

    def errors(self, side: int) -> tuple[int, int]:
        """The numbers of false negatives and of false positives."""
        everyone = self.measured[side].everyone
        missed, flagged = (1 - everyone.figures[name].estimate.value for name in ("sensitivity", "specificity"))
        return round(missed * everyone.positives), round(flagged * (everyone.n - everyone.positives))

    @property
    def cohort(self) -> str:
        everyone = self.everyone
        patients = f" of {count(everyone.patients, 'patient')}" * (everyone.patients < everyone.n)
        positives = f"{count(everyone.positives, everyone.noun)} with {self.finding}"
        return f"{count(everyone.n, everyone.noun)}{patients} ({positives})"


def as_text(differences: Differences, account: Account, basis: str, sides: tuple[int, int] = (1, 0)) -> str:
    """For a terminal: the verdict's first line, the overall figures, and the rest of the verdict."""
    lead, *verdict = account.verdict
    rows = differences.overall.values()
    figures = [[shown_as(row.metric, value) for value in (row.a, row.b)] for row in rows]
    table = pd.DataFrame(figures, [NAMES[row.metric] for row in rows], differences.names)
    table = table.iloc[:, list(sides)]
    table.insert(2, "difference", list(map(change, rows)), allow_duplicates=True)
    table.insert(3, "95% CI", list(map(change_interval, rows)), allow_duplicates=True)
    parts: list[list[Any]] = [[lead], [basis, table.to_string()], [f"Caution: {text}" for text in account.cautions]]
    parts += [[heading, *(f"  {line}" for line in lines)] for heading, lines in under_headings(verdict)]
    return "\n\n".join("\n".join(map(str, part)) for part in [*parts, account.notes] if part)
