"""Which eye each row of a table shows."""

import re

import numpy as np
import pandas as pd

from fas_monai.errors import InputError, Problems, listing
from fas_monai.stats.groups import MISSING
from fas_monai.tables.cells import folded, report_cells
from fas_monai.tables.patients import NONE, may_name_files, sides_in_names
from fas_monai.tables.reading import Table, column_key

_COLUMN = re.compile(r"(exam|image|which)?(eye|laterality|side)(side|laterality)?|odos|osod")
_SPELLINGS = {"left": ("left", "l", "le", "lt", "os"), "right": ("right", "r", "re", "rt", "od")}
_SIDES = {spelling: side for side, spellings in _SPELLINGS.items() for spelling in spellings}
_NOT_ONE_EYE = MISSING | {"b", "both", "botheyes", "ou", "u"}


def may_name_eyes(name: str) -> bool:
    return bool(_COLUMN.fullmatch(column_key(name)))


def _read_column(column: pd.Series, problems: Problems, flag: str) -> np.ndarray:
    cells = folded(column)
    keys = cells.str.replace(r"[\s_.-]|eye$", "", regex=True)
    known = ~(cells.isin(MISSING) | keys.isin(_NOT_ONE_EYE))
    sides = keys.map(_SIDES)
    if sides.isna().all() and keys[known].nunique() == 2:  # Codes such as 1 and 2 tell the eyes apart too.
        return keys.where(known, "").to_numpy(str)
    if sides.isna().all() and (named := sides_in_names(column)) is not None:
        return named
    report_cells(column[known & sides.isna()], problems, f"neither left nor right: correct it, or change --{flag}")
    return sides.fillna("").to_numpy(str)


def read_sides(
    table: Table, named: str | None, problems: Problems, images: str | None = None, flag: str = "eye"
) -> tuple[np.ndarray, str | None]:
    """Each row's `left` or `right`, or empty text where that is unknown, and the column that said so.

    Without a column of eyes, they are read from file names such as 10_left. `images` is the column to try first.
    """
    unknown = np.full(len(table.frame), "")
    if named:
        if named.casefold() == NONE:
            return unknown, None
        return _read_column(column := table.column(named), problems, flag), str(column.name)
    names = list(filter(may_name_eyes, table.frame.columns))
    names = [name for name in names if column_key(name) == "eye"] or names
    found = [_read_column(table.column(name), problems, flag) for name in names]
    if len({pd.factorize(sides)[0].tobytes() for sides in found}) > 1:
        columns = listing(f"'{name}'" for name in names)
        raise InputError(f"{table.source} has several columns of eyes, which disagree: {columns}. Pass --{flag}.")
    if found and (found[0] != "").any():
        return found[0], names[0]
    for name in filter(None, [images, *filter(may_name_files, table.frame.columns)]):
        if (sides := sides_in_names(table.column(name))) is not None:
            return sides, name
    return unknown, None
