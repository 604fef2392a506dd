"""Attributes as users name them: a column (`sex`), a column cut into bands (`age:40:60`), or a cross (`race+sex`)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.text import as_text
from fas_monai.stats.groups import UNKNOWN, Groups, encode_groups, fold, meaning
from fas_monai.tables.bands import read_bands
from fas_monai.tables.eyes import may_name_eyes, sides_of_cells
from fas_monai.tables.reading import Table

MAX_GROUPS = 50
CROSS = " \N{MULTIPLICATION SIGN} "


@dataclass(frozen=True)
class Attribute(Groups):
    """`remarks` tell the user how its cells were read."""

    name: str
    remarks: tuple[str, ...] = ()


def group_key(name: str) -> tuple[str, ...]:
    """The form in which two tables' names for one group are equal."""
    return tuple(map(meaning, name.split(CROSS.strip())))


def columns_of(specs: Sequence[str]) -> list[str]:
    """Every column name that these attributes could mean."""
    parts = [part for spec in specs for part in (spec, *spec.split("+"))]
    return [*parts, *(part.partition(":")[0] for part in parts)]


def compact(codes: np.ndarray, names: Sequence[str], name: str, remarks: tuple[str, ...] = ()) -> Attribute:
    """Drop the groups that have no rows."""
    used = np.unique(codes[codes != UNKNOWN])
    codes = np.where(codes == UNKNOWN, UNKNOWN, np.searchsorted(used, codes))
    return Attribute(codes, [names[code] for code in used], name, remarks)


def cross(first: Attribute, second: Attribute) -> Attribute:
    """A row's crossed group is unknown if either of its groups is."""
    unknown = (first.codes == UNKNOWN) | (second.codes == UNKNOWN)
    codes = np.where(unknown, UNKNOWN, first.codes * len(second.names) + second.codes)
    names = [a + CROSS + b for a in first.names for b in second.names]
    return compact(codes, names, first.name + CROSS + second.name, first.remarks + second.remarks)


def _remarks(column: pd.Series, codes: np.ndarray, *, merged: bool) -> tuple[str, ...]:
    """Which values were read as unknown, and which as one group."""
    cells = pd.DataFrame({"code": codes, "text": column.to_numpy()}).drop_duplicates()
    spellings = {code: {fold(t): as_text(t) for t in group["text"]} for code, group in cells.groupby("code")}
    remarks = []
    if unknown := sorted(repr(text) for text in spellings.pop(UNKNOWN, {}).values() if text):
        remarks.append(f"In '{column.name}', {listing(unknown)} counted as unknown. --known keeps such a value.")
    if merged and (same := [" = ".join(sorted(forms.values())) for forms in spellings.values() if len(forms) > 1]):
        remarks.append(f"In '{column.name}', these counted as one group: {listing(same)}.")
    return tuple(remarks)


def _one_word_for_each_eye(column: pd.Series) -> pd.Series:
    """Joins spellings such as OI and lt. In another column than that of eyes, they could be two sites."""
    sides = sides_of_cells(column)
    is_mixed = column.map(meaning).groupby(sides).transform("nunique") > 1
    return column.astype(object).mask(is_mixed, sides)


def read_attribute(
    table: Table, spec: str, unknown: Sequence[str], problems: Problems, known: Sequence[str] = ()
) -> Attribute:
    """`unknown` has more values that mean an unknown group, and `known` those that only seem to."""
    if table.find(spec) is None and "+" in spec:
        first, _, second = spec.rpartition("+")
        attribute = cross(*(read_attribute(table, part.strip(), unknown, problems, known) for part in (first, second)))
    elif table.find(spec) is None and ":" in spec:
        name, *cuts = (part.strip() for part in spec.split(":"))
        column = table.column(name)
        bands = read_bands(column, cuts, unknown, known, problems)
        attribute = compact(bands.codes, bands.names, name, _remarks(column, bands.codes, merged=False))
    else:
        column = table.column(spec)
        groups = encode_groups(_one_word_for_each_eye(column) if may_name_eyes(spec) else column, unknown, known)
        attribute = Attribute(groups.codes, groups.names, spec)
        attribute = replace(_within_limit(attribute), remarks=_remarks(column, groups.codes, merged=True))
    return _within_limit(attribute)


def _within_limit(attribute: Attribute) -> Attribute:
    if len(attribute.names) > MAX_GROUPS:
        raise InputError(
            f"'{attribute.name}' has {len(attribute.names):,} groups and the limit is {MAX_GROUPS}. If it holds ids, "
            "name another column. Otherwise merge some groups, or cut a number into bands, as in age:40:60."
        )
    return attribute


def read_crossed(
    table: Table, specs: Sequence[str], unknown: Sequence[str], problems: Problems, known: Sequence[str] = ()
) -> Attribute:
    """The groups of a training run: each combination of these attributes."""
    return _within_limit(reduce(cross, [read_attribute(table, spec, unknown, problems, known) for spec in specs]))
