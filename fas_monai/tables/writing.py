"""CSV files whose text stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from fas_monai.core.files import replacing

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")


def _guarded(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def csv_line(cells: Iterable[object]) -> str:
    """One row as `write_csv` writes it, without the line's end."""
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(map(_guarded, cells))
    return line.getvalue().removesuffix("\n")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write UTF-8, with an apostrophe before any text that a spreadsheet would run as a formula."""
    # DataFrame.map would turn 1 into 1.0 in a column with an empty cell.
    cells = np.frompyfunc(_guarded, 1, 1)(frame.astype(object).to_numpy())
    safe = pd.DataFrame(cells, columns=frame.columns.map(_guarded), dtype=object)
    with replacing(path) as scratch:
        safe.to_csv(scratch, index=False, encoding="utf-8", lineterminator="\n")
