"""A study's plots. Each has the test metrics of one attribute and finding. Call them inside `plot_style`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fas_monai.audit.verdict import HEADLINE
from fas_monai.audit.wording import NAMES
from fas_monai.core.forest import Panel, Point, Row, forest_figure
from fas_monai.core.plots import COLOURS, GREY, line_style, new_figure
from fas_monai.stats.groups import Groups
from fas_monai.workflows.study.contrasts import SHOWN
from fas_monai.workflows.study.names import TITLES, method_name
from fas_monai.workflows.study.outside import SIDES
from fas_monai.workflows.study.scoring import AT_THRESHOLD, SENSITIVITY_RANGE
from fas_monai.workflows.study.sections import Section

_MARKERS = "os^DvP*X"
_MOST_PANELS = 12


def _panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = new_figure(4.5 * columns, height * rows + 0.6)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _legend(figure: Figure, handles: dict[str, Any]) -> None:
    # Given in this way, a name that starts with an underscore is not dropped.
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=min(len(handles), 4))


def _point(section: Section, model: tuple[str, str], metric: str, group: str = "") -> Point | None:
    if (row := section.test.get((*model, metric, group))) is None:
        return None
    change = section.changes.get((*model, metric, group))
    hollow, marked = not section.has_enough(model, metric, group), change is not None and change.verdict in SHOWN
    return Point(row.mean, row.ci_low, row.ci_high, None, hollow, marked, muted=model[1] == section.reference[1])


def _panel(metric: str, reference: float | None = None) -> Panel:
    return Panel(TITLES[metric], reference, "{:.0%}" if metric in AT_THRESHOLD else "{:.2f}")


def methods(section: Section, models: Sequence[tuple[str, str]]) -> Figure:
    """Each group's AUC, sensitivity and specificity under each of these models."""
    rows = []
    for group in section.groups:
        counted = section.test.get((*section.reference, "sensitivity", group))
        note = f"{counted.positives:,} / {counted.n:,}" if counted else ""
        rows.append(Row(f"{section.attribute_name}: {group}" if group else "Everyone", note=note))
        rows += [Row(method_name(m[1]), [_point(section, m, metric, group) for metric in HEADLINE]) for m in models]
    panels = [_panel(metric, section.test[*section.reference, metric, ""].mean) for metric in HEADLINE]
    return forest_figure(rows, panels, notes=f"Positive /\nall {section.scored.units.noun}s")


def backbones(section: Section) -> Figure:
    rows, metrics = [], ("auc", "worst_group_auc", SENSITIVITY_RANGE)
    for backbone in section.backbones:
        models = [model for model in section.models if model[0] == backbone]
        rows += [
            Row(backbone),
            *(Row(method_name(m[1]), [_point(section, m, name) for name in metrics]) for m in models),
        ]
    return forest_figure(rows, list(map(_panel, metrics)))


def trade_off(figures: pd.DataFrame) -> Figure:
    figure, axes_list = _panels(figures["backbone"].nunique(), 2, 3.4)
    methods, handles = list(figures["method"].unique()), {}
    overall = figures[figures["group"] == ""]
    for axes, (backbone, rows) in zip(axes_list, overall.groupby("backbone", sort=False), strict=True):
        for method, series in rows.groupby("method", sort=False):
            x, y = (series.set_index("metric").loc[metric] for metric in ("auc", "worst_group_auc"))
            i = methods.index(method)
            look: dict[str, Any] = {"color": (GREY, *COLOURS)[i % 8], "marker": _MARKERS[i % 8], "elinewidth": 0.6}
            handles[method_name(method)] = axes.errorbar(
                x["mean"], y["mean"], *np.nan_to_num([y["sd"], x["sd"]]), **look
            )
        axes.set(title=backbone, xlabel="Everyone's AUC", ylabel=NAMES["worst_group_auc"])
        axes.locator_params(nbins=5)
    _legend(figure, handles)
    return figure


def sample_size(figures: pd.DataFrame, whose: str) -> Figure:
    panels = list(figures.query("metric == 'auc' and group != ''").groupby(["backbone", "group"], sort=False))[
        :_MOST_PANELS
    ]
    figure, axes_list = _panels(len(panels), 2, 3)
    methods, handles = list(figures["method"].unique()), {}
    for axes, ((backbone, group), rows) in zip(axes_list, panels, strict=True):
        for method, series in rows.sort_values("fraction").groupby("method"):
            i = methods.index(method)
            look: dict[str, Any] = {"marker": _MARKERS[i % 8], "elinewidth": 0.6, **line_style(i)}
            handles[method_name(method)] = axes.errorbar(
                100 * series["fraction"], series["mean"], series["sd"].fillna(0), **look
            )
        axes.set(title=f"{backbone}: AUC, {group}", xlabel=f"Training patients of {whose}, %")
    _legend(figure, handles)
    return figure


def outside(sites: pd.DataFrame) -> Figure:
    """Each model at the sites that trained it, and at the one that was left out."""
    rows = []
    for site, of_site in sites.groupby("left_out", sort=False):
        rows.append(Row(f"Without {site}"))
        for (backbone, method), model in of_site.groupby(["backbone", "method"], sort=False):
            points = {(row.metric, row.side): Point(row.mean, row.ci_low, row.ci_high) for row in model.itertuples()}
            label = f"{backbone}, " * (sites["backbone"].nunique() > 1) + method_name(method)
            rows.append(Row(label, [[points.get((m, side), Point(np.nan)) for side in SIDES] for m in HEADLINE]))
    return forest_figure(rows, list(map(_panel, HEADLINE)), series=SIDES, width=9)


def embeddings(points: dict[str, np.ndarray], groups: Groups) -> Figure:
    figure, axes_list = _panels(len(points), 2, 3.6)
    handles = {}
    for axes, (heading, coordinates) in zip(axes_list, points.items(), strict=True):
        for code in np.argsort(-np.bincount(groups.codes + 1)) - 1:
            if (rows := groups.codes == code).any():
                look: dict[str, Any] = {"color": COLOURS[code % 7] if code >= 0 else "#999999", "alpha": 0.6, "ms": 3}
                name = groups.names[code] if code >= 0 else "unknown"
                (handles[name],) = axes.plot(*coordinates[rows].T, _MARKERS[code % 8], mew=0, rasterized=True, **look)
        axes.set(title=heading, xticks=[], yticks=[])
    _legend(figure, handles)
    return figure
