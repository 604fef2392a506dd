"""A table's labels, scores and ids, with every bad cell recorded by row."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.errors import Problems, listing
from fas_monai.stats.groups import as_text, fold

logger = logging.getLogger(__name__)

_CLASSES = {"0": 0, "false": 0, "no": 0, "negative": 0, "1": 1, "true": 1, "yes": 1, "positive": 1}
_NO_LABEL = {"", "na", "n/a", "nan", "null", "unknown", "ungradable", "ungradeable", "missing", "?", "-", "."}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def split_option(value: Any) -> list[str]:
    """An option that holds several values, given as 'a,b', as a sequence or as one value."""
    if value is None:
        return []
    parts = value if isinstance(value, (list, tuple, set)) else str(value).split(",")
    return [text for part in parts if (text := as_text(part))]


def folded(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(np.array([fold(value) for value in distinct], object)[codes], index=column.index, dtype=object)


def _report(cells: pd.Series, problems: Problems, fault: str) -> None:
    for row, cell in cells.items():
        text = as_text(cell)
        problems.add(row, f"{cells.name} is {text[:40]!r}, {fault}" if text else f"{cells.name} is empty")


def read_numbers(column: pd.Series, problems: Problems) -> np.ndarray:
    """Finite numbers in float64. A decimal comma is read as such, unless it could separate thousands."""
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    else:
        texts = [str(cell).strip().replace("\N{MINUS SIGN}", "-") for cell in column.tolist()]
        numbers = np.array([float(t.replace(",", ".")) if _NUMBER.fullmatch(t) else np.nan for t in texts])
        comma = np.array(["," in text for text in texts], bool) & ~np.isnan(numbers)
        if comma.any():
            unclear = comma & np.array([bool(_THOUSANDS.fullmatch(text)) for text in texts])
            if unclear.sum() == comma.sum() or any("." in text for text in texts):
                _report(column[unclear], problems, "where the comma may mark decimals or thousands: use a point")
    _report(column[~np.isfinite(numbers)], problems, "not a finite number")
    return numbers


def read_labels(column: pd.Series, positive: Sequence[str], problems: Problems) -> np.ndarray:
    """1 and 0, and -1 in the rows that were recorded as problems."""
    keys = folded(column).str.replace(r",0+$", "", regex=True)
    if not positive:
        labels = keys.map(_CLASSES)
        _report(column[labels.isna()], problems, "not 0 or 1: correct it, or name the positive values with --positive")
        return labels.fillna(-1).to_numpy(np.int8)
    wanted, present = {fold(value) for value in positive}, set(keys)
    bad = {key for key in present - wanted if key in _NO_LABEL or key.startswith("#")}
    if all(_NUMBER.fullmatch(key) for key in wanted):
        # Beside grades from 0 up, a word or a negative number marks a missing grade, not a healthy eye.
        others = present - wanted
        bad |= {key for key in others if not _NUMBER.fullmatch(key) or (key.startswith("-") and "0" in present)}
    _report(column[keys.isin(bad)], problems, "which is no class: correct or remove the row")
    if absent := wanted - present:
        logger.warning("No row of '%s' has the positive value %s.", column.name, listing(sorted(absent)))
    negative = listing(sorted(present - wanted - bad))
    logger.info("In '%s', %s counts as positive and %s as negative.", column.name, listing(positive), negative)
    return np.where(keys.isin(bad), -1, keys.isin(wanted)).astype(np.int8)


def read_ids(column: pd.Series, problems: Problems) -> pd.Series:
    """Ids as typed: 007 and 7 are two."""
    ids = column.astype(object).where(column.notna(), "").map(lambda cell: str(cell).strip()).astype(object)
    _report(column[ids == ""], problems, "")
    distinct = pd.Series(ids.unique(), dtype=object)
    if len(alike := distinct[distinct.str.casefold().duplicated(keep=False)]):
        logger.warning("These values of '%s' differ only in case and count apart: %s.", column.name, listing(alike))
    return ids
