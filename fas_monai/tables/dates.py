"""A column of dates. The order of day, month and year is never guessed."""

import re

import pandas as pd

from fas_monai.core.errors import Problems
from fas_monai.tables.cells import report_cells

_TIME = re.compile(r"[ T]+\d\d?:\d\d.*|T\d+.*")
_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
_ORDERS_WITH_MONTH_NAME = ("%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y")


def _parts(cell: str) -> str:
    """The date's parts with single spaces between them.

    >>> [_parts(cell) for cell in ("12/1/2024 9:30", "September 3rd, 2024", "20240112")]
    ['12 1 2024', 'Sep 3 2024', '2024 01 12']
    """
    text = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", _TIME.sub("", cell))
    return " ".join(part if part.isdigit() else part[:3] for part in re.findall(r"\d+|[^\W\d_]{3,}", text))


def _best_readings(column: pd.Series) -> list[pd.Series]:
    """The dates under each order of day, month and year that parses the most cells. Other cells are NaT."""
    parts = column.map(_parts)
    readings = [pd.to_datetime(parts, format=order, errors="coerce") for order in (*_ORDERS, *_ORDERS_WITH_MONTH_NAME)]
    most = max(dates.count() for dates in readings)
    return [dates for dates in readings if dates.count() == most]


def holds_dates(column: pd.Series) -> bool:
    """Whether most of the filled cells are dates."""
    cells = column[column != ""]
    return bool(_best_readings(cells)[0].count() > len(cells) / 2)


def read_dates(column: pd.Series, problems: Problems) -> pd.Series:
    """One order must read the whole column, so 13/02/2024 in any row shows that 01/02/2024 is in February.

    Mixed orders are refused. A spreadsheet leaves them when it has swapped day and month wherever it could.
    """
    dates, *others = _best_readings(column)
    fault = "not a date such as 2024-02-01 or 1 Feb 2024, or not in the order of the other rows"
    report_cells(column[dates.isna()], problems, fault)
    for other in others:
        if len(rows := column.index[(dates != other) & dates.notna() & other.notna()]):
            row = rows[0]
            problems.add(
                row,
                f"{column.name} is {column[row]!r}, which could be {dates[row]:%Y-%m-%d} or {other[row]:%Y-%m-%d}, "
                "and no row shows which. Write the dates as YYYY-MM-DD",
            )
            break
    return dates
