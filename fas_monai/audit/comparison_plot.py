"""The forest plot of a comparison."""

from collections.abc import Callable, Sequence
from typing import Any

from fas_monai.audit.differences import Differences
from fas_monai.audit.subsets import Subset
from fas_monai.audit.wording import NAMES
from fas_monai.core.forest import Panel, Point, Row, forest
from fas_monai.stats.intervals import FEWEST_PATIENTS

# From a row of the differences, and the same group as each side measured it.
Cell = Callable[[Any, Sequence[Subset]], Point | Sequence[Point]]


def forest_of_groups(differences: Differences, cell: Cell, panels: list[Panel], series: Sequence[str] = ()) -> str:
    """A row for everyone and for each group, and a panel for each of the overall metrics."""

    def row(attribute: str, pair: Sequence[Subset]) -> Row:
        group = pair[0]
        cells = [cell(differences.rows[attribute, group.name, metric], pair) for metric in differences.overall]
        return Row(group.name or "Everyone", cells, f"{group.positives:,} / {group.n:,}", bold=not attribute)

    a, b = differences.measured
    rows = [row("", (a.everyone, b.everyone))]
    for x, y in zip(a.breakdowns, b.breakdowns, strict=True):
        # A handful of patients of unknown group would stretch every axis. The tables have them.
        pairs = [*zip(x.groups, y.groups, strict=True)]
        pairs += [pair for pair in zip(x.unknown, y.unknown, strict=True) if pair[0].patients >= FEWEST_PATIENTS]
        rows += [Row(x.name), *(row(x.name, pair) for pair in pairs)]
    return forest(rows, panels, series, f"Positive /\nall {a.everyone.noun}s")


def forest_of_differences(differences: Differences, margin: float | None) -> str:
    """Proportions are in percentage points. A band shows the loss that a `margin` of non-inferiority allows."""

    def cell(row: Any, pair: Sequence[Subset]) -> Point:
        value, low, high = ((1 if row.metric == "auc" else 100) * x for x in (row.difference, row.ci_low, row.ci_high))
        return Point(value, low, high, hollow=not pair[0].figures[row.metric].enough, marked=differences.is_shown(row))

    def panel(metric: str) -> Panel:
        if metric == "auc":
            return Panel("AUC\ndifference", 0, "{:+z.3f}")
        zone = (-100 * margin, 0) if margin else None
        return Panel(f"{NAMES[metric]}\ndifference, points", 0, "{:+z.1f}", zone=zone)

    return forest_of_groups(differences, cell, list(map(panel, differences.overall)))
