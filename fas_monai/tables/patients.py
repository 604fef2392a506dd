"""Which rows are one patient's. A column or a pattern says so, and otherwise the user must."""

import re
from collections.abc import Collection, Iterable

import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.tables.columns import read_ids
from fas_monai.tables.eyes import fellow_eyes
from fas_monai.tables.patient_patterns import MOST_IMAGES_EACH, suggestion
from fas_monai.tables.reading import NONE, Table, column_key, may_name_files
from fas_monai.tables.released import without_eye

_PERSON = "(patient|subject|participant|person)"
_PATIENT = re.compile(
    rf"{_PERSON}s?|.*{_PERSON}(id|uid|no|nr|num|number|code|key|identifier|hash|pseudonym|#)|id{_PERSON}"
    r"|(pat|pt|u?subj|sub|p)(id|no|num)|(patient)?mrn|(medicalrecord|nhs|hospital)(number|no)"
)
_IDENTIFIER = re.compile(
    r"(?i:(.*[\s_.-])?id|(case|study|record|exam|visit|accession|chart|individual)[\s_-]?(id|no|number)?"
    r"|(patient[\s_-]?)?name|[a-z]id|.*(mrn|pseudonym).*)|.*[a-z]I[Dd]"
)


def may_name_patients(name: str) -> bool:
    return bool(_PATIENT.fullmatch(column_key(name)) or _IDENTIFIER.fullmatch(name) or may_name_files(name))


def _unused(table: Table, used: Iterable[str]) -> list[str]:
    taken = set(map(column_key, used))
    return [name for name in table.frame.columns if column_key(name) not in taken]


def patient_columns(table: Table, used: Iterable[str]) -> list[str]:
    """The columns whose names say that they hold patient ids. One that is called `patient` takes precedence."""
    names = [name for name in _unused(table, used) if _PATIENT.fullmatch(column_key(name))]
    return [name for name in names if column_key(name) == "patient"] or names


def holds_eyes(column: pd.Series) -> bool:
    """Whether a column that was given for the patients names single eyes instead, as 10_left and 10_right do."""
    if _PATIENT.fullmatch(column_key(column.name)):
        return False
    return without_eye(column) is not None or bool(fellow_eyes(column))


def find_patients(
    table: Table, named: str | None, flag: str, used: Iterable[str] = (), images: str | None = None
) -> str | None:
    """The column of patient ids, or None if there is none. `used` are the columns that have other roles."""
    if named and named.casefold() == NONE:
        return None
    if named:
        column = table.column(named)
        if column.name == images or holds_eyes(column):
            raise InputError(
                f"--{flag} {named!r} names images and not patients. Add --patient_pattern to say which part of each "
                f"name is the patient, or pass --{flag} {NONE} if each row is another patient.{suggestion(column)}"
            )
        return str(column.name)
    names = patient_columns(table, used)
    if len({pd.factorize(table.column(name))[0].tobytes() for name in names}) > 1:
        found = listing(f"'{name}'" for name in names)
        raise InputError(f"{table.source} has several columns of patient ids, which disagree: {found}. Pass --{flag}.")
    return next(iter(names), None)


def _repeats(ids: pd.Series) -> bool:
    ids = ids[ids.notna() & (ids != "")]
    distinct = ids.nunique()
    is_personal = column_key(ids.name) == "id" or (distinct > 4 and len(ids) <= MOST_IMAGES_EACH * distinct)
    return distinct < len(ids) and is_personal


def sign_of_patients(
    table: Table, used: Iterable[str], images: str | None = None, has_eyes: bool = True
) -> tuple[str, str | None] | None:
    """Evidence that several rows share a patient, and the column of file names if the evidence comes from it.

    An audit needs no patient column, but it is refused without one where its intervals are seen to be too narrow.
    """
    for name in _unused(table, used):
        if _IDENTIFIER.fullmatch(name) and _repeats(table.column(name)):
            return f"the values of '{name}' repeat", None
    for name in table.frame.columns if has_eyes else ():
        if (name == images or may_name_files(name)) and (pair := fellow_eyes(table.column(name))):
            return f"{pair[0]} and {pair[1]} look like two eyes of one patient", name
    return None


def checked_patients(
    table: Table,
    named: str | None,
    flag: str,
    used: Collection[str],
    images: str | None,
    *,
    trains: bool = False,
    has_eyes: bool = True,
) -> str | None:
    """As `find_patients`, but refuses to take each row for a patient unasked in training, or against the evidence."""
    patient = find_patients(table, named, flag, used, images)
    if patient or named:
        return patient
    why = ("and a model must never be tested on a patient whom it learned from", images) if trains else None
    if sign := sign_of_patients(table, used, images, has_eyes):
        why = f"but {sign[0]}", sign[1] or images
    if why:
        raise InputError(
            f"{table.source} has no patient column, {why[0]}. Pass --{flag} with the column of patient ids, or "
            f"--patient_pattern to take them from the file names, or --{flag} {NONE} if each row is another patient."
            + (suggestion(table.column(why[1])) if why[1] else "")
        )
    return None


def read_patients(column: pd.Series, problems: Problems) -> pd.Series:
    """Patient ids as text: 007 and 7 are different patients, but p1 and P1 are the same."""
    ids = read_ids(column, problems)
    distinct = pd.Series(ids.unique(), dtype=object)
    alike = distinct[distinct.str.casefold().duplicated(keep=False)]
    if alike.empty:
        return ids
    spelling = dict(zip(alike, alike.groupby(alike.str.casefold()).transform("min"), strict=True))
    return ids.map(lambda typed: spelling.get(typed, typed)).astype(object)


def describe_patients(column: str | None, pattern: str | None = None) -> str:
    if pattern:
        return f"The pattern '{pattern}' in the file names said which rows are one patient's."
    if column is None:
        return "No column names patients, so each row counted as a patient of its own."
    return f"The column '{column}' said which rows are one patient's."
