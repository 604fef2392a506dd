"""Which eye a cell, a column's name or a file's name stands for."""

import re

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.eye_words import NOT_ONE_EYE, SIDE_OF_WORD, SIDES
from fas_monai.stats.groups import MISSING
from fas_monai.tables.cells import folded, report_cells
from fas_monai.tables.reading import NONE, Table, column_key, may_name_files

# In place of a column of eyes, for a kind of image that shows none.
NO_EYES = "(no eyes)"
_COLUMN = re.compile(r"(exam|image|which)?(eye|laterality|side)(side|laterality)?|odos|osod")
_EYE_WORD = rf"(?<![a-z])({'|'.join(SIDE_OF_WORD)})(?:eye)?\d?(?![a-z])"


def may_name_eyes(name: str) -> bool:
    return bool(_COLUMN.fullmatch(column_key(name)))


def side_of_column(name: str) -> str | None:
    """The eye that a column's name states, or None if it states neither or both.

    >>> [side_of_column(name) for name in ("Left-Fundus", "img_rt", "fotoOI", "oct")]
    ['left', 'right', 'left', None]
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).casefold()
    sides = {SIDE_OF_WORD[word] for word in re.findall(_EYE_WORD, words)} or {side for side in SIDES if side in words}
    return sides.pop() if len(sides) == 1 else None


def _keys(column: pd.Series) -> pd.Series:
    return folded(column).str.replace(r"[\s_.-]|eye$", "", regex=True)


def sides_of_cells(column: pd.Series) -> pd.Series:
    """Each cell's `left` or `right`, or NaN if it is no word for an eye."""
    return _keys(column).map(SIDE_OF_WORD)


def _split_names(names: pd.Series) -> pd.DataFrame:
    """The `side` in file names such as 10_left.jpg, left/10.jpg and 10_r2.jpg, and the `rest` that both eyes share."""
    names = names.astype(str).str.casefold().str.replace("\\", "/")
    parts = names.str.extract(f"^(.*){_EYE_WORD}(.*)$").set_axis(["before", "word", "after"], axis=1).fillna("")
    starts_with_id = parts["before"].str.contains(r"\d[^/]*$") & ~parts["after"].str.contains("/")
    rest = parts["before"].where(starts_with_id, parts["before"] + parts["after"])
    return pd.DataFrame({"rest": rest, "side": parts["word"].map(SIDE_OF_WORD).fillna("")})


def fellow_eyes(names: pd.Series) -> list[str]:
    """Two file names that look like one patient's left and right eye, if there are any."""
    if not names.head(1000).astype(str).str.casefold().str.count(_EYE_WORD).any():
        return []
    eyes = _split_names(names).assign(name=names.to_numpy()).query("side != ''").drop_duplicates(["rest", "side"])
    paired = eyes[eyes.duplicated("rest", keep=False)]
    return paired.sort_values("rest", kind="stable")["name"].head(2).tolist()


def sides_in_names(names: pd.Series) -> np.ndarray | None:
    """Each file name's `left`, `right` or empty text. None if the letters that suggest an eye seem to be chance."""
    sides = _split_names(names)["side"].to_numpy(str)
    has_both = "left" in sides and "right" in sides
    return sides if has_both and ((sides != "").mean() > 0.9 or fellow_eyes(names)) else None


def _read_column(column: pd.Series, problems: Problems, flag: str) -> np.ndarray:
    keys = _keys(column)
    known = ~(folded(column).isin(MISSING) | keys.isin(MISSING | NOT_ONE_EYE))
    sides = keys.map(SIDE_OF_WORD)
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
        if named.casefold() in (NONE, NO_EYES):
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
