"""An audit's forest plots of its groups."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from fas_monai.audit.gaps import Gap
from fas_monai.audit.subsets import Breakdown, Measured, Subset
from fas_monai.audit.verdict import HEADLINE
from fas_monai.audit.wording import brief, number, p_is
from fas_monai.core.forest import Panel, Point, Row, forest

_WITHOUT_A_THRESHOLD = ("auc", "sensitivity_at_spec90")
_TITLES = {
    "auc": "AUC",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "sensitivity_at_spec90": "Sensitivity at 90% specificity",
}


def plotted_metrics(*measured: Measured) -> Sequence[str]:
    return HEADLINE if any(one.model.decides for one in measured) else _WITHOUT_A_THRESHOLD


def row_of(label: str, subset: Subset, metrics: Sequence[str], gaps: Sequence[Gap] = (), bold: bool = False) -> Row:
    """A point is marked where one of `gaps` shows the group to be below another."""

    def point(metric: str) -> Point | None:
        if metric not in subset.figures:
            return None
        pairs = (pair for gap in gaps if gap.metric == metric and gap.kind == "shown" for pair in gap.pairs)
        marked = any(pair.lower is subset and pair.difference.low > 0 for pair in pairs)
        estimate = subset.figures[metric].estimate
        text = None if np.isnan(estimate.value) else brief(metric, estimate.value)
        return Point(estimate.value, estimate.low, estimate.high, text, not subset.judged(metric), marked)

    return Row(label, list(map(point, metrics)), f"{subset.positives:,} / {subset.n:,}", bold)


def group_rows(
    breakdowns: Sequence[Breakdown], metrics: Sequence[str], gaps: Sequence[Gap], heading: str = "By {}"
) -> Iterator[Row]:
    """Attributes with a gap come first, so that a long plot has them on the first screen."""
    with_gap = {gap.breakdown.name for gap in gaps if gap.kind == "shown"}
    for breakdown in sorted(breakdowns, key=lambda breakdown: breakdown.name not in with_gap):
        yield Row(heading.replace("{}", breakdown.name))
        yield from (row_of(group.name, group, metrics, gaps) for group in breakdown.groups + breakdown.unknown)


def metrics_forest(rows: Sequence[Row], metrics: Sequence[str], reference: Subset | None, noun: str) -> str:
    panels = [
        Panel(
            _TITLES[metric],
            reference.figures[metric].estimate.value if reference and metric in reference.figures else None,
            "{:.2f}" if metric == "auc" else "{:.0%}",
        )
        for metric in metrics
    ]
    return forest(rows, panels, notes=f"Positive /\nall {noun}s")


def groups_forest(measured: Measured, breakdowns: Sequence[Breakdown], gaps: Sequence[Gap]) -> str:
    everyone, metrics = measured.everyone, plotted_metrics(measured)
    rows = [row_of("Everyone", everyone, metrics, bold=True), *group_rows(breakdowns, metrics, gaps)]
    return metrics_forest(rows, metrics, everyone, everyone.noun)


def chance_forest(metrics: pd.DataFrame, auc: float) -> str:
    """Each attribute's ES-AUC on its chance range."""
    scaled, chance = (metrics[metrics["metric"] == name].itertuples() for name in ("es_auc", "es_auc_chance"))
    rows = []
    for row, noise in zip(scaled, chance, strict=True):
        text = f"{number(row.value)}, {'no chance range' if np.isnan(row.p) else p_is(row.p)}"
        rows.append(
            Row(row.attribute, [Point(row.value, row.ci_low, row.ci_high, text, band=(noise.ci_low, noise.ci_high))])
        )
    return forest(rows, [Panel("ES-AUC", auc)])
