"""Which visit each row of a table of diagnoses is about."""

import datetime
import re
from collections import defaultdict

import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.deploy.monitor.options import MonitorOptions
from fas_monai.tables.dates import holds_dates, read_dates
from fas_monai.tables.patients import NONE, patient_columns
from fas_monai.tables.reading import Table

VISIT_COLUMNS = {"visit_key": "key", "study_uid": "studies", "StudyInstanceUID": "studies"}
_DATE_NAME = re.compile(r"(?i:(?<![a-z])date(?![a-z]))|Date(?![a-z])")
_BIRTH_NAME = re.compile(r"(?i)birth|born|(?<![a-z])dob(?![a-z])")

Candidates = dict[int, list[int]]


def _date_column(table: Table, used: list[str], options: MonitorOptions) -> str | None:
    """The column that `--date` names, or else `date`, or else the only column of dates that are not birth dates."""
    if options.date:
        return None if options.date.casefold() == NONE else str(table.column(options.date).name)
    if name := table.find("date"):
        return name
    found, taken = [], set(map(table.find, used))
    for name, column in table.frame.items():
        if name not in taken and not _BIRTH_NAME.search(name) and (column != "").any():
            found += [name] * bool(_DATE_NAME.search(name) or holds_dates(column))
    if len(found) > 1:
        names = listing(f"'{name}'" for name in found)
        raise InputError(
            f"{table.source} has several columns of dates: {names}. "
            f"Pass --date with that of the diagnosis, or --date {NONE}."
        )
    return next(iter(found), None)


def _visits_by(column: pd.Series) -> dict[str, list[int]]:
    """The visits that have each value. As in a manifest, letter case does not matter."""
    visits = defaultdict(list)
    for visit, name in column[column != ""].items():
        visits[name.casefold()].append(visit)
    return dict(visits)


def _by_name(table: Table, column: str, patient: str | None, names: pd.Series, patients: pd.Series) -> Candidates:
    by_name, found = _visits_by(names), {}
    for row, name in table.column(column).items():
        visits = found[row] = by_name.get(name.casefold(), [])
        # The id decides only where a study has several patients, since a spreadsheet may have changed it.
        if len(visits) > 1 and patient:
            wanted = table.frame[patient][row].casefold()
            found[row] = [visit for visit in visits if patients[visit].casefold() == wanted] or visits
    return found


def _by_patient(table: Table, patient: str, date: str | None, visits: pd.DataFrame, within: int) -> Candidates:
    by_id, ids = _visits_by(visits["patient"]), table.column(patient).str.casefold()
    shortened = {name.lstrip("0"): name for name in by_id if name.startswith("0")}
    for name in ids:
        if name not in by_id and name in shortened:
            raise InputError(
                f"{table.source} has the id {name}, and the images have {shortened[name]}. A spreadsheet seems to have "
                "dropped the leading zeros: save the column as text, or add a column study_uid."
            )
    found = {row: by_id.get(name, []) for row, name in ids.items()}
    if not date:
        return found
    problems = Problems(table.source)
    diagnosed = read_dates(table.column(date), problems)
    problems.raise_any()
    days = visits["date"].map(lambda day: datetime.date.fromisoformat(day).toordinal())

    def judged(candidates: list[int], day: int) -> list[int]:
        """The last visit of each person with this id, of whom there are several if issuers share it."""
        recent = [visit for visit in candidates if 0 <= day - days[visit] <= within]
        return list({visits["known_by"][visit]: visit for visit in recent}.values())

    return {row: judged(candidates, diagnosed[row].toordinal()) for row, candidates in found.items()}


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
        found |= _by_name(rest.select(is_filled), name, patient, visits[kind].explode(), visits["patient"])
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
