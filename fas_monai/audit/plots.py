"""An audit's curves, as SVG text. Call them inside `plot_style`."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fas_monai.audit.calibration import Calibrations
from fas_monai.audit.subsets import Breakdown, Subset
from fas_monai.core.plots import GREY, line_style, new_figure, shortened, to_svg
from fas_monai.stats.roc import roc_points

MOST_CURVES = 10
_MOST_BANDS, _COLUMNS = 3, 3


def _panels(
    panels: Sequence[tuple[str, list[Subset]]], draw: Callable[[Axes, str, Subset, dict], bool], labels: tuple[str, str]
) -> str:
    """Each panel has an attribute's name and its groups. `draw` adds a line, if the group has one."""
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = new_figure(3.4 * columns, 3.2 * rows, fitted=False)
    margins = {"left": 0.17 / columns, "right": 0.98, "bottom": 0.15 / rows, "top": 1 - 0.08 / rows}
    grid = figure.add_gridspec(rows, columns, wspace=0.22, hspace=0.32, **margins)
    for index, (name, groups) in enumerate(panels):
        axes = figure.add_subplot(grid[index])
        largest = {group.name for group in sorted(groups, key=lambda group: -group.n)[:MOST_CURVES]}
        groups = [group for group in groups if group.name in largest]
        # A group that has no line still uses up its colour, so that it has the same one in every plot.
        groups = [group for i, group in enumerate(groups) if draw(axes, name, group, line_style(i))]
        if name and groups:
            axes.legend(axes.lines, [shortened(group.name, 30) for group in groups], loc="best")
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, zorder=0)
        axes.set_title(shortened(name or "Everyone"), y=1)
        axes.set(xlabel=labels[0], ylabel=labels[1], xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return to_svg(figure)


def roc_curves(breakdowns: Sequence[Breakdown], everyone: Subset, score: np.ndarray, label: np.ndarray) -> str:
    points = itertools.count()

    def draw(axes: Axes, attribute: str, group: Subset, style: dict) -> bool:
        if not group.figures["auc"].defined:
            return False
        axes.plot(*roc_points(score[group.ranked], label[group.ranked]), **style)
        if "sensitivity" in group.figures:
            sensitivity, specificity = (group.figures[name].estimate.value for name in ("sensitivity", "specificity"))
            look: dict[str, Any] = {"color": style["color"], "edgecolors": "white", "zorder": 3}
            axes.scatter(1 - specificity, sensitivity, 55, gid=f"operating_point_{next(points)}", **look)
        return True

    panels = [(b.name, b.groups) for b in breakdowns if b.having("auc")] or [("", [everyone])]
    return _panels(panels, draw, ("1 \N{MINUS SIGN} specificity", "Sensitivity"))


def calibration_curves(calibrations: Calibrations, score: np.ndarray) -> str | None:
    """A panel for everyone, with a histogram of the probabilities, and one for each attribute that has curves."""
    panels: dict[str, list[Subset]] = {}
    for (attribute, _), calibration in calibrations.items():
        panels.setdefault(attribute, []).append(calibration.subset)
    curves = Counter(attribute for (attribute, _), calibration in calibrations.items() if calibration.curve)

    def draw(axes: Axes, attribute: str, group: Subset, style: dict) -> bool:
        if not (curve := calibrations[attribute, group.name].curve):
            return False
        axes.plot(curve.predicted, curve.observed, **style)
        if curves[attribute] <= _MOST_BANDS:
            axes.fill_between(curve.predicted, curve.low, curve.high, color=style["color"], alpha=0.13, linewidth=0)
        if not attribute:
            counts, edges = np.histogram(score[group.ranked], 50, (0, 1))
            axes.stairs(0.12 * np.sqrt(counts / counts.max()) - 0.02, edges, baseline=-0.02, fill=True, color="#C3C9CF")
        return True

    drawn = [(attribute, panels[attribute]) for attribute in curves]
    return _panels(drawn, draw, ("Predicted probability", "Observed share")) if drawn else None


def decision_curves(risk: np.ndarray, benefits: Mapping[str, np.ndarray], prevalence: float, noun: str) -> str:
    """`benefits` end with those of referring all and none."""
    figure = new_figure(6, 3.5, fitted=False)
    axes = figure.add_axes((0.12, 0.14, 0.85, 0.82))
    styles = [
        *map(line_style, range(len(benefits) - 2)),
        {"color": GREY, "linestyle": ":"},
        {"color": "black", "lw": 1},
    ]
    for (name, benefit), style in zip(benefits.items(), styles, strict=True):
        axes.plot(100 * risk, 100 * benefit, label=name, **style)
    axes.set(xlabel="Threshold probability, %", ylabel=f"Net benefit for each 100 {noun}s")
    axes.set(xlim=(0, 100 * risk[-1]), ylim=(-25 * prevalence, 130 * prevalence))
    axes.legend(loc="upper right")
    return to_svg(figure)
