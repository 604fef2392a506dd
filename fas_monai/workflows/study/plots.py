"""A study's plots. Each takes the test metrics of one attribute and view. Call them inside `plot_style`."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fas_monai.audit.wording import NAMES
from fas_monai.core.plots import COLOURS, line_style, new_figure
from fas_monai.stats.groups import Groups
from fas_monai.workflows.study.scoring import TITLES

_MARKERS = "os^DvP*X"
_HATCHES = ("", "///", "...", "xxx")
_MOST_PANELS = 12


def _panels(count: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = new_figure(9, height * rows + 0.6)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _legend(figure: Figure, handles: dict[str, Any]) -> None:
    # Given in this way, a name that starts with an underscore is not dropped.
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=min(len(handles), 4))


def title(metric: str, group: str) -> str:
    return f"{TITLES[metric]}, {group}" if group else TITLES[metric]


def bars(figures: pd.DataFrame, along: str, colour: str) -> Figure:
    """A panel for each figure, with a cluster of bars for each value of the column `along`."""
    figures = figures[figures["metric"].isin(["auc", "es_auc"])]
    panels = list(figures[figures["metric"] != "worst_group_auc"].groupby(["metric", "group"], sort=False))
    clusters, kinds = list(figures[along].unique()), list(figures[colour].unique())
    figure, axes_list = _panels(len(panels[:_MOST_PANELS]), 1 if len(clusters) * len(kinds) > 24 else 2, 2.6)
    low, handles = min(0.5, np.nanmin(figures[["mean", "ci_low"]]) - 0.05), {}
    high = min(1, np.nanmax(figures[["mean", "ci_high"]]) + 0.02)
    for axes, (key, rows) in zip(axes_list, panels, strict=False):
        for i, kind in enumerate(kinds):
            series = rows[rows[colour] == kind].set_index(along).reindex(clusters)
            positions = np.arange(len(clusters)) + (i + 0.5) * 0.8 / len(kinds) - 0.4
            look: dict[str, Any] = {"color": COLOURS[i % 6], "hatch": _HATCHES[i // 6 % 4], "edgecolor": "white"}
            handles[kind] = axes.bar(positions, series["mean"], 0.8 / len(kinds), **look)
            axes.vlines(positions, series["ci_low"], series["ci_high"], color="black", linewidth=1)
        tilt: dict[str, Any] = {"rotation": 25, "ha": "right"} if len(clusters) > 2 else {}
        axes.set_xticks(range(len(clusters)), clusters, **tilt)
        axes.set(title=title(*key), ylim=(low, high))
    figure.supylabel("Mean and 95% interval. The axis does not start at zero.", fontsize="small")
    _legend(figure, handles)
    return figure


def trade_off(figures: pd.DataFrame) -> Figure:
    figure, axes_list = _panels(figures["backbone"].nunique(), 2, 3.4)
    methods, handles = list(figures["method"].unique()), {}
    overall = figures[figures["group"] == ""]
    for axes, (backbone, rows) in zip(axes_list, overall.groupby("backbone", sort=False), strict=True):
        for method, series in rows.groupby("method", sort=False):
            x, y = (series.set_index("metric").loc[metric] for metric in ("auc", "worst_group_auc"))
            i = methods.index(method)
            look: dict[str, Any] = {"color": COLOURS[i % 7], "marker": _MARKERS[i % 8], "elinewidth": 0.6}
            handles[method] = axes.errorbar(x["mean"], y["mean"], *np.nan_to_num([y["sd"], x["sd"]]), **look)
        axes.set(title=backbone, xlabel="Overall AUC", ylabel=NAMES["worst_group_auc"])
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
            handles[method] = axes.errorbar(100 * series["fraction"], series["mean"], series["sd"].fillna(0), **look)
        axes.set(title=f"{backbone}: AUC, {group}", xlabel=f"Training patients of {whose}, %")
    _legend(figure, handles)
    return figure


def outside(figures: pd.DataFrame) -> Figure:
    """A panel for each metric, with a line for each model and site."""
    figures = figures.assign(line=figures["backbone"] + ", " + figures["method"] + ", without " + figures["left_out"])
    lines, handles = list(figures["line"].unique()), {}
    figure, axes_list = _panels(3, 3, 0.8 + 0.35 * len(lines))
    for axes, (metric, rows) in zip(axes_list, figures.groupby("metric", sort=False), strict=True):
        for i, side in enumerate(("inside", "outside")):
            series = rows[rows["side"] == side]
            positions = np.array([lines.index(line) for line in series["line"]]) + 0.3 * i - 0.15
            axes.hlines(positions, series["ci_low"], series["ci_high"], color=COLOURS[i], linewidth=1)
            (handles[side],) = axes.plot(series["mean"], positions, _MARKERS[i], color=COLOURS[i], ms=4)
        axes.set_yticks(range(len(lines)), lines if axes is axes_list[0] else [""] * len(lines))
        axes.set(title=NAMES[metric], ylim=(len(lines) - 0.5, -0.5))
    _legend(figure, handles)
    return figure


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
