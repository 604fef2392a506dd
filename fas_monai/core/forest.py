"""Forest plots: rows of estimates with their intervals, in one panel or several."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from fas_monai.core.plots import COLOURS, GREY, new_figure, plot_style, shortened, to_svg

# In inches.
_LETTER, _ROW, _GUTTER, _AXIS, _NARROWEST_PANEL = 0.074, 0.225, 0.22, 0.28, 0.9
_SERIES = ((GREY, "s"), (COLOURS[0], "o"))
_MARKED = (COLOURS[1], "D")  # Its shape tells it apart on a grey printer.


@dataclass(frozen=True)
class Point:
    """An estimate and its interval. `text` stands beside it, in place of its value.

    `hollow` marks too few cases to judge, `marked` what the verdict reports, and `muted` a baseline. `band` is a grey
    range behind it.
    """

    value: float
    low: float = math.nan
    high: float = math.nan
    text: str | None = None
    hollow: bool = False
    marked: bool = False
    muted: bool = False
    band: tuple[float, float] | None = None


@dataclass(frozen=True)
class Row:
    """`cells` has a point for each panel, or a pair of points for two series. A row without cells is a heading."""

    label: str
    cells: Sequence[Point | Sequence[Point] | None] = ()
    note: str = ""
    bold: bool = False

    def points(self, panel: int) -> Sequence[Point]:
        cell = self.cells[panel] if self.cells else None
        return () if cell is None else (cell,) if isinstance(cell, Point) else cell


@dataclass(frozen=True)
class Panel:
    """`reference` is a dashed line and `zone` a shaded range, such as a margin. `form` prints a value."""

    title: str
    reference: float | None = None
    form: str = "{:z.2f}"
    limits: tuple[float, float] | None = None
    zone: tuple[float, float] | None = None

    def text(self, points: Sequence[Point]) -> str:
        def of(point: Point) -> str:
            if point.text is not None:
                return point.text
            return "\N{EN DASH}" if math.isnan(point.value) else self.form.format(point.value)

        return " \N{RIGHTWARDS ARROW} ".join(map(of, points))


def _draw_points(axes: Axes, cells: Sequence[Sequence[Point]]) -> None:
    """With one artist for each look, since many are slow to draw."""
    lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
    markers = defaultdict(list)
    for row, points in enumerate(cells):
        for index, point in enumerate(points):
            y = row + 0.36 * (index - (len(points) - 1) / 2)
            colour, marker = _MARKED if point.marked else _SERIES[0 if point.muted else index - len(points)]
            if point.band:
                axes.plot(point.band, [y, y], color="#D5D9DD", linewidth=10, solid_capstyle="butt", zorder=1)
            lines[colour] += [(point.low, y), (point.high, y), (math.nan, y)]
            markers[colour, marker, "white" if point.hollow else colour].append((point.value, y))
    for colour, ends in lines.items():
        axes.plot(*zip(*ends, strict=True), color=colour, linewidth=1.4, solid_capstyle="butt")
    for (colour, marker, face), places in markers.items():
        axes.plot(*zip(*places, strict=True), marker, color=colour, mfc=face, ms=4.6, clip_on=False)


def _draw_panel(figure: Figure, axes: Axes, panel: Panel, cells: Sequence[Sequence[Point]], text_width: float) -> None:
    """The title and the values stand to the left of the axes."""
    if panel.zone:
        axes.axvspan(*panel.zone, color="#DCEBF5", linewidth=0, zorder=0)
    if panel.reference is not None and not math.isnan(panel.reference):
        axes.axvline(panel.reference, color=GREY, linestyle=(0, (3, 2)), linewidth=0.8, zorder=1)
    _draw_points(axes, cells)
    beside = offset_copy(axes.get_yaxis_transform(), figure, x=-text_width)
    for y, points in enumerate(cells):
        look: dict[str, Any] = {"color": "#A84300", "weight": "bold"} if any(point.marked for point in points) else {}
        axes.text(0, y, panel.text(points), transform=beside, va="center", **look)
    axes.set(ylim=(len(cells) - 0.5, -0.5), yticks=[], facecolor="none")
    axes.set_xlim(panel.limits)
    above = offset_copy(axes.transAxes, figure, x=-text_width, y=0.05)
    axes.text(0, 1, panel.title, transform=above, va="bottom", weight="bold")
    axes.xaxis.set_major_locator(MaxNLocator(3 if axes.bbox.width < 2 * figure.dpi else 6, steps=[1, 2, 5, 10]))
    scale, unit = (100, "%") if "%" in panel.form else (1, "")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{round(scale * x, 9):zg}{unit}"))
    axes.tick_params(labelsize=8, colors=GREY, length=2)
    axes.spines["left"].set_visible(False)
    axes.spines["bottom"].set_color(GREY)


def forest_figure(
    rows: Sequence[Row], panels: Sequence[Panel], series: Sequence[str] = (), notes: str = "", width: float = 7.6
) -> Figure:
    """Call it inside `plot_style`. `series` names the two points of a cell, and `notes` heads the rows' notes."""
    labels = [shortened(row.label, 32 if row.cells else 80) for row in rows]
    cells = [[row.points(index) for row in rows] for index in range(len(panels))]
    label_width = 0.25 + _LETTER * max(len(label) for label, row in zip(labels, rows, strict=True) if row.cells)
    longest_note = max(map(len, [*notes.splitlines(), *(row.note for row in rows)]))
    left = label_width + _LETTER * longest_note + _GUTTER
    texts = [
        _GUTTER + 0.08 + _LETTER * max(len(panel.text(points)) for points in column)
        for panel, column in zip(panels, cells, strict=True)
    ]
    panel_width = max((width - left - sum(texts)) / len(panels), _NARROWEST_PANEL)
    width = left + sum(texts) + panel_width * len(panels)
    row_height = _ROW * (1.2 if series else 1)
    head = 0.1 + 0.16 * max(len(title.splitlines()) for title in [notes, *(panel.title for panel in panels)])
    body, foot = row_height * len(rows), _AXIS + 0.22 * bool(series)
    height = head + body + foot
    figure = new_figure(width, height, fitted=False)
    table = figure.add_axes((0, foot / height, 1, body / height), xlim=(0, width), ylim=(len(rows) - 0.5, -0.5))
    table.set_axis_off()
    table.text(left - _GUTTER, -0.5 - 0.05 / row_height, notes, ha="right", va="bottom", size=8, color=GREY)
    is_indented = False
    for y, (row, label) in enumerate(zip(rows, labels, strict=True)):
        if not row.cells:
            is_indented = True
            table.axhline(y - 0.5, color="#D5D9DD", linewidth=0.6)
        weight = "bold" if row.bold or not row.cells else "normal"
        # A long heading runs over the panels, and must hide their dashed lines.
        look: dict[str, Any] = {} if row.cells else {"bbox": {"color": "white", "pad": 0.5}}
        indent = 0.14 if is_indented and weight == "normal" else 0.02
        figure.text(indent, y, label, va="center", weight=weight, transform=table.transData, **look)
        table.text(left - _GUTTER, y, row.note, ha="right", va="center", size=8, color=GREY)
    for panel, column, text_width in zip(panels, cells, texts, strict=True):
        axes = figure.add_axes(
            ((left + text_width - _GUTTER) / width, foot / height, panel_width / width, body / height)
        )
        _draw_panel(figure, axes, panel, column, text_width - _GUTTER)
        left += panel_width + text_width
    if series:
        keys = [Line2D([], [], color=colour, marker=marker, ms=4.6) for colour, marker in _SERIES]
        figure.legend(keys, [shortened(name) for name in series], loc="lower center", ncols=2, borderaxespad=0)
    return figure


def forest(
    rows: Sequence[Row], panels: Sequence[Panel], series: Sequence[str] = (), notes: str = "", width: float = 7.6
) -> str:
    """`forest_figure` as SVG text. The default width, in inches, is that of a report's first screen."""
    with plot_style():
        return to_svg(forest_figure(rows, panels, series, notes, width))
