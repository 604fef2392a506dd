"""Attributes as users name them: a column (`sex`), a column cut into bands (`age:40:60`), or a cross (`race+sex`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np

from fas_monai.errors import InputError, Problems
from fas_monai.stats.groups import UNKNOWN, Groups, encode_groups, fold
from fas_monai.tables.columns import folded, read_numbers
from fas_monai.tables.reading import Table

MAX_GROUPS = 50
CROSS = " \N{MULTIPLICATION SIGN} "


@dataclass(frozen=True)
class Attribute(Groups):
    name: str


def columns_of(specs: Sequence[str]) -> list[str]:
    """Every column name that these attributes could mean."""
    parts = [part for spec in specs for part in (spec, *spec.split("+"))]
    return [*parts, *(part.partition(":")[0] for part in parts)]


def compact(codes: np.ndarray, names: Sequence[str], name: str) -> Attribute:
    """Drop the groups that have no rows."""
    used = np.unique(codes[codes != UNKNOWN])
    codes = np.where(codes == UNKNOWN, UNKNOWN, np.searchsorted(used, codes))
    return Attribute(codes, [names[code] for code in used], name)


def cross(first: Attribute, second: Attribute) -> Attribute:
    """A row's crossed group is unknown if either of its groups is."""
    unknown = (first.codes == UNKNOWN) | (second.codes == UNKNOWN)
    codes = np.where(unknown, UNKNOWN, first.codes * len(second.names) + second.codes)
    return compact(codes, [a + CROSS + b for a in first.names for b in second.names], first.name + CROSS + second.name)


def _bands(table: Table, spec: str, unknown: Sequence[str], problems: Problems) -> Attribute:
    name, *cuts = (part.strip() for part in spec.split(":"))
    column = table.column(name)
    try:
        edges = np.array(cuts, float)
    except ValueError:
        edges = np.array([np.nan])
    if not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
        raise InputError(f"The cuts in '{spec}' must be rising numbers, as in {name}:40:60.")
    known = ~folded(column).isin({"", *(fold(value) for value in unknown)}).to_numpy()
    codes = np.full(len(column), UNKNOWN)
    codes[known] = np.searchsorted(edges, read_numbers(column[known], problems), side="right")
    names = [f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} and over"]
    return compact(codes, names, name)


def read_attribute(table: Table, spec: str, unknown: Sequence[str], problems: Problems) -> Attribute:
    """An empty cell, 'unknown' and the values in `unknown` mean that the group is not known."""
    if table.find(spec) is None and "+" in spec:
        first, _, second = spec.rpartition("+")
        attribute = cross(*(read_attribute(table, part.strip(), unknown, problems) for part in (first, second)))
    elif table.find(spec) is None and ":" in spec:
        attribute = _bands(table, spec, ["unknown", *unknown], problems)
    else:
        groups = encode_groups(table.column(spec), ["unknown", *unknown])
        attribute = Attribute(groups.codes, groups.names, spec)
    return _within_limit(attribute)


def _within_limit(attribute: Attribute) -> Attribute:
    if len(attribute.names) > MAX_GROUPS:
        raise InputError(
            f"'{attribute.name}' has {len(attribute.names):,} groups and the limit is {MAX_GROUPS}. If it holds ids, "
            "name another column. Otherwise merge some groups, or cut a number into bands, as in age:40:60."
        )
    return attribute


def read_crossed(table: Table, specs: Sequence[str], unknown: Sequence[str], problems: Problems) -> Attribute:
    """The groups of a training run: each combination of these attributes."""
    return _within_limit(reduce(cross, [read_attribute(table, spec, unknown, problems) for spec in specs]))
