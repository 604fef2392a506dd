"""The forest plot of a comparison."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fas_monai.audit.differences import Differences, shown_as
from fas_monai.audit.subsets import Subset
from fas_monai.audit.wording import NAMES
from fas_monai.core.forest import Panel, Point, Row, forest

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
        pairs = zip(x.groups + x.unknown, y.groups + y.unknown, strict=True)
        rows += [Row(x.name), *(row(x.name, pair) for pair in pairs)]
    return forest(rows, panels, series, f"Positive /\nall {a.everyone.noun}s")


def forest_of_differences(differences: Differences, zone: tuple[float, float] | None) -> str:
    def cell(row: Any, pair: Sequence[Subset]) -> Point:
        text = None if np.isnan(row.difference) else shown_as(row.metric, row.difference, "+")
        few = not pair[0].figures[row.metric].enough
        return Point(row.difference, row.ci_low, row.ci_high, text, hollow=few, marked=differences.is_shown(row))

    def panel(metric: str) -> Panel:
        return Panel(f"{NAMES[metric]}\ndifference", 0, "{:+z.3f}" if metric == "auc" else "{:+z.1%}", zone=zone)

    return forest_of_groups(differences, cell, list(map(panel, differences.overall)))
