"""The reports' plots, as SVG text. Call them inside `plot_style`."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fas_monai.audit.subsets import Breakdown, Subset
from fas_monai.core.plots import COLOURS, line_style, new_figure, to_svg
from fas_monai.stats.calibration import calibration_curve
from fas_monai.stats.intervals import Estimate
from fas_monai.stats.roc import roc_points

MOST_CURVES = 10
_GREY = "#666666"


@dataclass(frozen=True)
class Line:
    """A line of a forest plot. Without an estimate it is a heading."""

    label: str
    estimate: Estimate | None = None
    text: str = ""
    hollow: bool = False
    band: Estimate | None = None


def _short(text: str, most: int = 44) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else f"{text[: most // 2]}\N{HORIZONTAL ELLIPSIS}{text[1 - most // 2 :]}"


def forest(lines: Sequence[Line], axis_label: str, reference: float) -> str:
    height = 0.6 + 0.22 * len(lines)
    left = 0.2 + 0.075 * max(len(_short(line.label)) for line in lines)
    figure = new_figure(8, height, fitted=False)
    axes = figure.add_axes((left / 8, 0.5 / height, (5.6 - left) / 8, 1 - 0.55 / height))
    axes.axvline(reference, color=_GREY, linestyle="--", linewidth=0.8)
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"}
    for y, line in enumerate(lines):
        weight = "bold" if line.estimate is None else "normal"
        axes.text(-0.02, y, _short(line.label), ha="right", weight=weight, **beside)
        axes.text(1.02, y, line.text, **beside)
        if line.band is not None:
            axes.plot([line.band.low, line.band.high], [y, y], color="#CCCCCC", linewidth=11, solid_capstyle="butt")
        if line.estimate is not None:
            axes.plot([line.estimate.low, line.estimate.high], [y, y], color=COLOURS[0], linewidth=1.3)
            axes.plot(line.estimate.value, y, "o", color=COLOURS[0], mfc="white" if line.hollow else None, ms=5)
    axes.set(xlabel=axis_label, ylim=(len(lines) - 0.4, -0.6), yticks=[])
    axes.spines["left"].set_visible(False)
    return to_svg(figure)


def _panels(
    breakdowns: Sequence[Breakdown],
    everyone: Subset,
    draw: Callable[[Axes, Subset, dict], None],
    labels: tuple[str, str],
) -> str:
    shown = [(b.name, b.having("auc")) for b in breakdowns if b.having("auc")] or [("", [everyone])]
    columns, rows = min(len(shown), 2), math.ceil(len(shown) / 2)
    figure = new_figure(4 * columns, 3.8 * rows, fitted=False)
    margins = {"left": 0.15 / columns, "right": 0.98, "bottom": 0.13 / rows, "top": 1 - 0.08 / rows}
    grid = figure.add_gridspec(rows, columns, wspace=0.22, hspace=0.28, **margins)
    for index, (name, groups) in enumerate(shown):
        axes = figure.add_subplot(grid[index])
        largest = {group.name for group in sorted(groups, key=lambda group: -group.n)[:MOST_CURVES]}
        groups = [group for group in groups if group.name in largest]
        for i, group in enumerate(groups):
            draw(axes, group, line_style(i))
        axes.legend(axes.lines, [_short(group.name or "everyone", 30) for group in groups], loc="best")
        axes.plot([0, 1], [0, 1], color=_GREY, linewidth=0.6, zorder=0)
        axes.set(title=_short(name), xlabel=labels[0], ylabel=labels[1], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return to_svg(figure)


def roc_curves(breakdowns: Sequence[Breakdown], everyone: Subset, score: np.ndarray, label: np.ndarray) -> str:
    points = itertools.count()

    def draw(axes: Axes, group: Subset, style: dict) -> None:
        axes.plot(*roc_points(score[group.ranked], label[group.ranked]), **style)
        if "sensitivity" in group.figures:
            sensitivity, specificity = (group.figures[name].estimate.value for name in ("sensitivity", "specificity"))
            look: dict[str, Any] = {"color": style["color"], "edgecolors": "white", "zorder": 3}
            axes.scatter(1 - specificity, sensitivity, 55, gid=f"operating_point_{next(points)}", **look)

    return _panels(breakdowns, everyone, draw, ("1 \N{MINUS SIGN} specificity", "Sensitivity"))


def calibration_curves(breakdowns: Sequence[Breakdown], everyone: Subset, score: np.ndarray, label: np.ndarray) -> str:
    def draw(axes: Axes, group: Subset, style: dict) -> None:
        predicted, observed, rows = calibration_curve(score[group.ranked], label[group.ranked])
        axes.plot(predicted, observed, linewidth=1, **style)
        axes.scatter(predicted, observed, 4 + 90 * np.sqrt(rows / group.n), color=style["color"], linewidths=0)

    return _panels(breakdowns, everyone, draw, ("Mean predicted probability", "Share of positives"))
