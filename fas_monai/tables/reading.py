"""A CSV file, a workbook or a DataFrame as a table of text with the user's own row numbers."""

import csv
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import pandas as pd

from fas_monai.core.errors import InputError, listing, nearest
from fas_monai.stats.groups import fold
from fas_monai.tables.text import HEADER_WITHIN, lines_of, read_text

SEPARATORS = ",;\t|"
NONE = "none"  # As the value of a flag that names a column, it says that the table has no such column.
_FILES = re.compile(r"(image|img|file|photo)?(id|idcode|name|path|file|filename)?")
_FORMULA_GUARD = re.compile(r"^'(?=[=+\-@])")  # The apostrophe that write_csv puts before a formula.
_NUMBER_OR_IMAGE = re.compile(r"-?\d+([.,]\d+)?|.*\.(jpe?g|png|tiff?|bmp|dcm|np[yz]|nii|gz)", re.IGNORECASE)


def column_key(name: object) -> str:
    return re.sub(r"[\s_-]+", "", fold(name))


def may_name_files(name: str) -> bool:
    return bool((key := column_key(name)) and _FILES.fullmatch(key))


def _heading(cell: str) -> str:
    return _FORMULA_GUARD.sub("", cell.strip())


def _looks_like_data(row: Sequence[str]) -> bool:
    """Whether half of its words or more are numbers or the names of images."""
    words = " ".join(row).split()
    return 2 * sum(bool(_NUMBER_OR_IMAGE.fullmatch(word)) for word in words) >= len(words)


@dataclass(frozen=True)
class Table:
    """`frame` is indexed by row number: as a spreadsheet shows it, or from 0 for a DataFrame."""

    frame: pd.DataFrame
    source: str
    header: list[str]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, source: str = "The table") -> "Table":
        if frame.empty:
            raise InputError(f"{source} has no rows.")
        header = [str(name) for name in frame.columns]
        return cls(frame.set_axis(header, axis=1).reset_index(drop=True), source, header)

    def find(self, name: str) -> str | None:
        """The column's name as the table spells it. Letter case, spaces, - and _ may differ."""
        columns = list(self.frame.columns)
        matches = [c for c in columns if c == name] or [c for c in columns if column_key(c) == column_key(name)]
        if len(matches) > 1:
            raise InputError(f"{self.source} has {len(matches)} columns named '{name}'. Rename all but one.")
        return matches[0] if matches else None

    def column(self, name: str) -> pd.Series:
        found = self.find(name)
        if found is None:
            columns = listing((f"'{column}'" for column in self.header if column), most=60)
            hint = nearest(name, self.header)
            raise InputError(f"{self.source} has no column '{name}'.{hint} Its columns are {columns}.")
        return self.frame[found]

    def select(self, rows: Any) -> "Table":
        return Table(self.frame[rows], self.source, self.header)


def _header_fit(row: Sequence[str], wanted: set[str]) -> tuple[int, int]:
    """How well a row serves as the header. If it names no wanted column, the widest row is the best guess."""
    named = len(wanted & {column_key(_heading(cell)) for cell in row})
    return named, 0 if named else sum(bool(cell.strip()) for cell in row)


def _best_header(rows: Iterable[Sequence[str]], wanted: set[str]) -> tuple[tuple[int, int], int]:
    fits = [(_header_fit(row, wanted), index) for index, row in enumerate(islice(rows, HEADER_WITHIN))]
    return max(fits, key=lambda fit: fit[0], default=((0, 0), 0))


def _csv_rows(path: Path, wanted: set[str], encoding: str | None) -> Iterator[list[str]]:
    """The rows, split at the separator that gives the best header."""
    text, number = read_text(path, encoding), 0
    try:
        head = list(islice(lines_of(text), HEADER_WITHIN))
        separator = max(SEPARATORS, key=lambda s: _best_header(csv.reader(head, delimiter=s), wanted)[0])
        # Lists of the form "name label" are common among public data sets. Elsewhere a space is part of a cell.
        if not set(SEPARATORS) & set("".join(head)) and _best_header(csv.reader(head, delimiter=" "), wanted)[0][0] > 1:
            separator = " "
        for row in csv.reader(lines_of(text), delimiter=separator, skipinitialspace=True):
            number += 1
            # An unclosed quote silently takes in the rows after it, separators and all.
            if any("\n" in cell and cell.count(separator) >= max(len(row) - 1, 2) for cell in row):
                raise csv.Error("a quotation mark is not closed, so later rows are inside this cell")
            if "\0" in "".join(row):
                raise csv.Error("it holds NUL characters, so it is damaged or needs --encoding utf-16-le")
            yield row
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as CSV near row {max(number, 1)}: {error}.") from error


def _cell_text(cell: Any) -> str:
    if cell.value is None:
        return ""
    # An id typed as 007 is stored as 7 with the format 000.
    if isinstance(cell.value, int) and re.fullmatch("00+", cell.number_format or ""):
        return str(cell.value).zfill(len(cell.number_format))
    return str(cell.value)


def _sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs store a wrong size, which would cut rows off.
    return ([_cell_text(cell) for cell in row] for row in sheet.iter_rows())


def _workbook_rows(path: Path, wanted: set[str]) -> Iterator[list[str]]:
    """The rows of the one visible sheet that has the wanted columns."""
    import openpyxl

    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            fits = [_best_header(_sheet_rows(sheet), wanted)[0] for sheet in sheets]
            best = [sheet for sheet, fit in zip(sheets, fits, strict=True) if fit == max(fits)]
            if len(best) > 1 and max(fits)[0]:
                names = listing(f"'{sheet.title}'" for sheet in best)
                raise InputError(f"{path} has the columns on several sheets: {names}. Keep one, or hide the others.")
            yield from _sheet_rows(best[0])
    except (zipfile.BadZipFile, KeyError, IndexError, ParseError) as error:
        raise InputError(f"{path} is not a readable .xlsx workbook: {error}.") from error


def read_table(
    path: str | Path,
    columns: Iterable[str],
    *,
    keep: Callable[[str, list[str]], bool] | None = None,
    encoding: str | None = None,
) -> Table:
    """Read every cell as typed. The header is the row that names most of `columns`; empty rows are skipped.

    `keep` saves memory: given another column's name and first cells, it says whether to read that one too.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a {path.suffix} file. Save it as .xlsx or as 'CSV UTF-8'.")
    wanted = {column_key(part) for name in columns for part in (name, *name.split(","))} - {""}
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    rows = enumerate(_workbook_rows(path, wanted) if is_workbook else _csv_rows(path, wanted, encoding), 1)
    head = list(islice(rows, HEADER_WITHIN))
    fit, header_index = _best_header((row for _, row in head), wanted)
    if fit == (0, 0):
        raise InputError(f"{path} is empty, or has no header in its first {HEADER_WITHIN} rows.")
    if not fit[0] and all(_looks_like_data(row) for _, row in head[: header_index + 1]):
        raise InputError(
            f"{path} has no header: its first row holds data. Add a first line that names the columns, such as "
            "image and label, separated as the other rows are."
        )
    header = [_heading(cell) for cell in head[header_index][1]]
    while not header[-1]:
        header.pop()
    width = len(header)
    kept = [
        i
        for i, name in enumerate(header)
        if not keep
        or column_key(name) in wanted
        or keep(name, [c for _, r in head[header_index + 1 :] for c in r[i : i + 1]])
    ]
    numbers, overlong = [], []
    cells: list[list[str]] = [[] for _ in kept]
    for part in (head[header_index + 1 :], rows):
        for number, row in part:
            if not "".join(row).strip():
                continue
            if "".join(row[width:]).strip():
                overlong.append(number)
            row += [""] * (width - len(row))
            numbers.append(number)
            for i, column in zip(kept, cells, strict=True):
                column.append(row[i].strip())
    if overlong and fit[0]:
        raise InputError(
            f"{path} has more cells than its header in rows {listing(overlong)}. "
            "Name every column, and put quotation marks around a value that holds the separator."
        )
    if not numbers:
        raise InputError(f"{path} has a header and no rows.")
    frame = pd.DataFrame(dict(enumerate(cells)), index=numbers, dtype=object)
    frame = frame.replace(_FORMULA_GUARD.pattern, "", regex=True)
    return Table(frame.set_axis([header[i] for i in kept], axis=1), str(path), header)
