"""A column of numbers cut into bands. Ages come as 54, 54 years, 054Y, 50-59, 89+ and >89."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems
from fas_monai.stats.groups import UNKNOWN, Groups, meaning, missing_values
from fas_monai.tables.cells import folded, report_cells
from fas_monai.tables.columns import read_numbers

_CELL = re.compile(
    r"(?P<sign>[<>]=?|[\N{LESS-THAN OR EQUAL TO}\N{GREATER-THAN OR EQUAL TO}])? ?(?P<number>[+-]?[\d.,]+)"
    r"( ?(-|\N{EN DASH}|to) ?(?P<upper>\d+))? ?(?P<plus>\+)? ?(?P<unit>%|y|yrs?|years?|(?<=\d{3})[dwm])?"
)
_IN_A_YEAR = {"d": 365.25, "w": 365.25 / 7, "m": 12}
_PLACEHOLDER = re.compile(r"-(1|9+)|999+")


def _extent(cell: re.Match | None, number: float) -> tuple[float, float]:
    """The lowest and the highest value that a cell could stand for."""
    if cell is None:
        return number, number
    number /= _IN_A_YEAR.get(cell["unit"], 1)
    if cell["sign"] == ">":  # Ages are in whole years, so >89 is 90 or more.
        return number + 1 if number.is_integer() else number, np.inf
    if cell["plus"] or cell["sign"] in (">=", "\N{GREATER-THAN OR EQUAL TO}"):
        return number, np.inf
    if cell["sign"]:
        return -np.inf, np.nextafter(number, -np.inf) if cell["sign"] == "<" else number
    return number, float(cell["upper"] or number)


def _placeholders(keys: set[str], edges: np.ndarray) -> set[str]:
    """Which of -1, -99 and 999 stand for a missing value. One within the column's plausible range does not."""
    found = set(filter(_PLACEHOLDER.fullmatch, keys))
    others = np.r_[pd.to_numeric(pd.Series(list(keys - found), dtype=object), errors="coerce").dropna(), edges]
    is_signed = others.min() < 0 or edges[0] <= 0
    return {key for key in found if (not is_signed if key[0] == "-" else float(key) > 5 * others.max())}


def read_bands(
    column: pd.Series, cuts: list[str], unknown: Sequence[str], known: Sequence[str], problems: Problems
) -> Groups:
    """The cuts are in the column's own unit, so 7 or 7% for cells such as 7.5%."""
    try:
        edges = np.array([cut.removesuffix("%") for cut in cuts], float)
    except ValueError:
        edges = np.array([np.nan])
    if not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
        raise InputError(
            f"The cuts in '{':'.join([str(column.name), *cuts])}' must be rising numbers, as in age:40:60."
        )
    keys = folded(column)
    missing = missing_values(known=known) - {"-1"} | set(map(meaning, unknown))
    missing |= _placeholders(set(keys), edges) - set(map(meaning, known))
    present = ~keys.isin(missing).to_numpy()
    texts = keys[present].tolist()
    parsed = {text: _CELL.fullmatch(text.replace("\N{MINUS SIGN}", "-")) for text in set(texts)}
    numbers = read_numbers(column[present], problems, [cell["number"] if (cell := parsed[t]) else t for t in texts])
    extents = np.array([_extent(parsed[text], number) for text, number in zip(texts, numbers, strict=True)])
    low, high = np.searchsorted(edges, extents.reshape(-1, 2).T, side="right")
    report_cells(column[present][(low != high) & np.isfinite(numbers)], problems, "which could be in two of the bands")
    codes = np.full(len(column), UNKNOWN)
    codes[present] = low
    names = [f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} and over"]
    return Groups(codes, names)
