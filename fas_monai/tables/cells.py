"""What the readers of columns share."""

import re

import numpy as np
import pandas as pd

from fas_monai.core.errors import Problems
from fas_monai.core.text import as_text
from fas_monai.stats.groups import fold

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def folded(column: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    return pd.Series(np.array([fold(value) for value in distinct], object)[codes], index=column.index, dtype=object)


def report_cells(cells: pd.Series, problems: Problems, fault: str) -> None:
    for row, cell in cells.items():
        if shown := as_text(cell)[:40]:
            problems.add(row, f"{cells.name} is {shown!r}, {fault}", f"{cells.name} {fault}", repr(shown))
        else:
            problems.add(row, f"{cells.name} is empty")
