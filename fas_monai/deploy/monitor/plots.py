"""The monitor's plots over time."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.ticker import PercentFormatter

from fas_monai.audit.group_plots import group_rows, metrics_forest, row_of
from fas_monai.audit.verdict import HEADLINE
from fas_monai.audit.wording import NAMES
from fas_monai.core.plots import line_style, new_figure, shortened, to_svg
from fas_monai.deploy.monitor.diagnoses import ALL_TIME, METRICS, Followup
from fas_monai.deploy.monitor.months import ALL_DEVICES
from fas_monai.deploy.monitor.wording import month_name

MOST_LINES = 7


def _grid(rows: int, columns: int, width: float, foot: float = 0, right: float = 0.2) -> tuple[Figure, GridSpec]:
    """`foot` and `right` leave room for a legend, in inches. Fitting the margins would double the time to draw."""
    figure = new_figure(width, height := 1.8 * rows + foot, fitted=False)
    margins = {"left": 0.5 / width, "right": 1 - right / width, "bottom": (0.45 + foot) / height}
    return figure, figure.add_gridspec(rows, columns, wspace=0.22, hspace=0.62, top=1 - 0.24 / height, **margins)


def _time_axis(axes: Any, periods: Sequence[str], most: int) -> None:
    step = -(-len(periods) // most)
    axes.set_xticks(range(0, len(periods), step), [re.sub("[ -]", "\n", name) for name in periods[::step]], size=8)
    axes.set_xlim(-0.5, len(periods) - 0.5)


def by_month(table: pd.DataFrame, panels: Mapping[str, tuple[str, str]], changes: Sequence[str]) -> str | None:
    """Plot each column that has values. `panels` maps a column to its title and its alert's name. Alerts are ringed.

    A dashed line marks each month of `changes`.
    """
    panels = {column: labels for column, labels in panels.items() if table[column].notna().any()}
    if not panels:
        return None
    months = table.loc[table["device"] == ALL_DEVICES, "month"].tolist()
    devices = table.groupby("device", sort=False)["visits"].sum().nlargest(MOST_LINES).index
    devices = devices[:1] if len(devices) == 2 else devices
    figure, grid = _grid((len(panels) + 1) // 2, 2, 7.6, foot=0.2 * ((len(devices) + 2) // 3))
    for position, (column, (title, alert)) in enumerate(panels.items()):
        axes, lines = figure.add_subplot(grid[position]), []
        axes.set_title(title, loc="left", size=9, weight="bold", y=1)
        for number, device in enumerate(devices):
            series = table[table["device"] == device].dropna(subset=column)
            x = series["month"].map(months.index)
            marked = series["alerts"].map(lambda names, a=alert: a in names.split())
            lines += axes.plot(x, series[column], marker=".", **line_style(number))
            axes.plot(x[marked], series[column][marked], "o", color="black", fillstyle="none", markersize=8)
        for month in changes:
            axes.axvline(months.index(month) - 0.5, color="grey", linestyle="--", linewidth=1)
        is_share = column.endswith(("share", "rate"))
        axes.update_datalim([(0, 0), (0, 0.05 if is_share else 0.5)])  # So that noise does not fill the panel.
        axes.margins(y=0.1)
        axes.locator_params("y", nbins=4, steps=[1, 2, 5, 10])
        if is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        _time_axis(axes, [month_name(month, short=True) for month in months], 6)
    figure.legend(lines, [shortened(device, 32) for device in devices], loc="lower center", ncols=3, borderaxespad=0)
    return to_svg(figure)


def diagnosed_forest(followup: Followup) -> str:
    """The diagnosed visits: all, each group's and each period's."""
    everyone, gaps = followup.overall.measured.everyone, [gap for row in followup.gaps for gap in row]
    rows = [row_of("Everyone", everyone, HEADLINE, bold=True)]
    rows += group_rows([row[0].breakdown for row in followup.gaps], HEADLINE, gaps)
    return metrics_forest(rows, HEADLINE, everyone, "visit")


def audit_over_time(table: pd.DataFrame) -> str | None:
    """A row of panels for everyone and for each attribute with several groups, with the 95% intervals."""
    table = table[(table["period"] != ALL_TIME) & (table["group"] != "unknown")]
    if len(periods := sorted(set(table["period"]))) < 2:
        return None
    parts = [(name, part) for name, part in table.groupby("attribute", sort=False) if part["group"].nunique() > 1]
    parts = [("everyone", table[table["group"] == ""]), *parts]
    figure, grid = _grid(len(parts), len(METRICS), 9.5, right=2.2)
    for (name, part), row in zip(parts, grid.subplots(squeeze=False), strict=True):
        groups = part.groupby("group", sort=False)["n"].sum().nlargest(MOST_LINES).index
        for metric, axes in zip(METRICS, row, strict=True):
            lines = []
            for number, group in enumerate(groups):
                series = part[(part["group"] == group) & (part["metric"] == metric)]
                x, style = series["period"].map(periods.index) + 0.06 * (number - len(groups) / 2), line_style(number)
                lines += axes.plot(x, series["value"], marker=".", **style)
                axes.vlines(x, series["ci_low"], series["ci_high"], color=style["color"], alpha=0.4)
            axes.set_title(f"{NAMES[metric]}, {shortened(name, 20)}", loc="left", size=9, weight="bold", y=1)
            axes.set(ylim=(0, 1.03))
            _time_axis(axes, periods, 6)
        if len(groups) > 1:
            row[-1].legend(
                lines, [shortened(group, 32) for group in groups], loc="center left", bbox_to_anchor=(1, 0.5)
            )
    return to_svg(figure)
