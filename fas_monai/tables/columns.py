"""A table's scores, labels and ids, with every bad cell recorded by row."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from fas_monai.core.errors import Problems
from fas_monai.tables.cells import NUMBER, report_cells
from fas_monai.tables.labels import Classes

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def _parse(column: pd.Series, texts: list[str], problems: Problems) -> np.ndarray:
    """NaN for what is no number. A decimal comma is read as such, unless it could separate thousands."""
    numbers = np.array([float(t.replace(",", ".")) if NUMBER.fullmatch(t) else np.nan for t in texts])
    comma = np.array(["," in text for text in texts], bool) & ~np.isnan(numbers)
    if comma.any():
        unclear = comma & np.array([bool(_THOUSANDS.fullmatch(text)) for text in texts])
        if unclear.sum() == comma.sum() or any("." in text for text in texts):
            report_cells(column[unclear], problems, "where the comma may mark decimals or thousands: use a point")
    return numbers


def read_numbers(column: pd.Series, problems: Problems, texts: list[str] | None = None) -> np.ndarray:
    """Finite numbers in float64, where 24.3% is 0.243. `texts` are the cells less their units, if they had any."""
    if pd.api.types.is_numeric_dtype(column):
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    else:
        texts = [str(cell).strip().replace("\N{MINUS SIGN}", "-") for cell in texts or column.tolist()]
        percent = np.array([text.endswith("%") for text in texts], bool)
        numbers = _parse(column, [text.removesuffix("%").rstrip() for text in texts], problems)
        if percent.any():
            report_cells(column[~percent & (numbers > 1)], problems, "without the % that other rows have")
            # Dividing by 100 could miss 0.243 by a rounding, and with it a threshold.
            numbers[percent] = [float(Decimal(str(number)) / 100) for number in numbers[percent]]
    report_cells(column[~np.isfinite(numbers)], problems, "not a finite number")
    return numbers


def read_labels(column: pd.Series, positive: Sequence[str], problems: Problems) -> np.ndarray:
    return Classes(positive).read(column, problems)


def read_ids(column: pd.Series, problems: Problems) -> pd.Series:
    """Ids as text, so 007 and 7 are different."""
    ids = column.astype(object).where(column.notna(), "").map(lambda cell: str(cell).strip()).astype(object)
    report_cells(column[ids == ""], problems, "")
    return ids
