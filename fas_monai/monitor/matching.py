"""Which visit each row of a table of diagnoses is about."""

import datetime
import re
from collections import defaultdict

import pandas as pd

from fas_monai.errors import InputError, Problems, listing
from fas_monai.monitor.options import MonitorOptions
from fas_monai.tables.patients import NONE, patient_columns
from fas_monai.tables.reading import Table

VISIT_COLUMNS = {"visit_key": "key", "study_uid": "study", "StudyInstanceUID": "study"}
_DATE_NAME = re.compile(r"(?i:(?<![a-z])date(?![a-z]))|Date(?![a-z])")
_BIRTH_NAME = re.compile(r"(?i)birth|born|(?<![a-z])dob(?![a-z])")
_LIKE_A_DATE = re.compile(r"(\d{1,4}[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d{1,4}|(19|20)\d\d[01]\d[0-3]\d)([ T].*)?")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[ T].*)?")

Candidates = dict[int, list[int]]


def _date_column(table: Table, used: list[str], options: MonitorOptions) -> str | None:
    """The one that is named or called `date`, or else the only other that holds dates, apart from those of birth."""
    if options.date:
        return None if options.date.casefold() == NONE else str(table.column(options.date).name)
    if name := table.find("date"):
        return name
    found, taken = [], set(map(table.find, used))
    for name, column in table.frame.items():
        if name not in taken and not _BIRTH_NAME.search(name) and len(cells := column[column != ""]):
            found += [name] * bool(_DATE_NAME.search(name) or cells.str.fullmatch(_LIKE_A_DATE).mean() > 0.5)
    if len(found) > 1:
        names = listing(f"'{name}'" for name in found)
        raise InputError(
            f"{table.source} has several columns of dates: {names}. "
            f"Pass --date with that of the diagnosis, or --date {NONE}."
        )
    return next(iter(found), None)


def _days(column: pd.Series, problems: Problems) -> list[int]:
    days = []
    for row, cell in column.items():
        try:  # 01/02/2024 is two different days, so only the order of year, month and day is taken.
            parts = _YEAR_FIRST.fullmatch(cell)
            day = datetime.date(*map(int, parts.groups())) if parts else datetime.datetime.fromisoformat(cell)
            days.append(day.toordinal())
        except ValueError:
            problems.add(row, f"{column.name} is {cell!r}, not a date such as 2024-02-01", "date")
    problems.raise_any()
    return days


def _places(column: pd.Series) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, name in column[column != ""].items():
        places[name].append(place)
    return dict(places)


def _by_name(table: Table, column: str, patient: str | None, names: pd.Series, patients: pd.Series) -> Candidates:
    places, found = _places(names), {}
    for row, name in table.column(column).items():
        own = found[row] = places.get(name, [])
        # The id decides only where a study has several patients, since a spreadsheet may have changed it.
        if len(own) > 1 and patient:
            found[row] = [place for place in own if patients[place] == table.frame[patient][row]] or own
    return found


def _by_patient(table: Table, patient: str, date: str | None, visits: pd.DataFrame, within: int) -> Candidates:
    places = _places(visits["patient"])
    shortened = {name.lstrip("0"): name for name in places if name.startswith("0")}
    for name in table.column(patient):
        if name not in places and name and name in shortened:
            raise InputError(
                f"{table.source} has the id {name}, and the images have {shortened[name]}. A spreadsheet seems to have "
                "dropped the leading zeros: save the column as text, or add a column study_uid."
            )
    found = {row: places.get(name, []) for row, name in table.column(patient).items()}
    if not date:
        return found
    days = visits["date"].map(lambda day: datetime.date.fromisoformat(day).toordinal())

    def judged(own: list[int], day: int) -> list[int]:
        """The last visit of each person with this id, of whom there are several if issuers share it."""
        return list({visits["known_by"][place]: place for place in own if 0 <= day - days[place] <= within}.values())

    return dict(zip(found, map(judged, found.values(), _days(table.column(date), Problems(table.source))), strict=True))


def match(table: Table, visits: pd.DataFrame, options: MonitorOptions) -> tuple[list[list[int]], str]:
    """The visits that each row could be about, by the first of its cells that is filled, and a note on the dates."""
    named = options.patient and str(table.column(options.patient).name)
    patient = named or next(iter(patient_columns(table, [options.label])), None)
    columns = {name: kind for wanted, kind in VISIT_COLUMNS.items() if (name := table.find(wanted))}
    if not columns and not patient:
        raise InputError(f"{table.source} needs a column study_uid, or one of patient ids that --patient names.")
    found, rest, note = Candidates(), table, ""
    for name, kind in columns.items():
        is_filled = rest.column(name) != ""
        found |= _by_name(rest.select(is_filled), name, patient, visits[kind], visits["patient"])
        rest = rest.select(~is_filled)
    if patient and not (rest := rest.select(rest.column(patient) != "")).frame.empty:
        date = _date_column(rest, [patient, options.label, *columns], options)
        found |= _by_patient(rest, patient, date, visits, options.within)
        note = (
            f"The column '{date}' dated each diagnosis, which judges a visit up to {options.within:,} days before."
            if date
            else "No column gave the diagnoses' dates, so each judges its patient's only visit, whenever that was."
        )
    return [found.get(row, []) for row in table.frame.index], note
