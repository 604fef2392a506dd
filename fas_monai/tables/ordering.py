"""Any column's cells in the order that a person would give them."""

import re

import numpy as np
import pandas as pd

from fas_monai.core.errors import Problems
from fas_monai.tables.dates import holds_dates, read_dates

_DIGITS = re.compile(r"(\d+)")
_SAMPLE = 50


def _natural_key(text: str) -> str:
    parts = _DIGITS.split(text)
    parts[1::2] = [number.zfill(20) for number in parts[1::2]]
    return "".join(parts)


def natural_ranks(cells: pd.Series) -> np.ndarray:
    """Each cell's place among the distinct ones: numbers or dates by their value, and then text, with p9 before p10.

    >>> natural_ranks(pd.Series(["p10", "P9", "2,5", "10", "-1", "p9"])).tolist()
    [4, 3, 1, 2, 0, 3]
    """
    codes, distinct = pd.factorize(np.array([str(cell).strip().casefold() for cell in cells.tolist()], object))
    texts = pd.Series(distinct, dtype=object)
    values = pd.to_numeric(texts.str.replace(",", "."), errors="coerce").to_numpy(float, copy=True)
    words = texts[np.isnan(values)]
    if len(words) > _SAMPLE and holds_dates(words.sample(_SAMPLE, random_state=0)):
        values[words.index] = (read_dates(words, Problems("")) - pd.Timestamp(0)) / pd.Timedelta(days=1)
    keys = [_natural_key(text) if is_text else "" for text, is_text in zip(distinct, np.isnan(values), strict=True)]
    places = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
    return np.argsort(np.lexsort([places, values]))[codes]
