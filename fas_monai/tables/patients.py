"""Which rows are one patient's. Training, evaluation and the audit all ask here."""

import re
from collections.abc import Iterable

import pandas as pd

from fas_monai.errors import InputError, Problems, listing
from fas_monai.tables.columns import read_ids
from fas_monai.tables.reading import NONE, Table, column_key, may_name_files

_PERSON = "(patient|subject|participant|person)"
_PATIENT = re.compile(
    rf"{_PERSON}s?|.*{_PERSON}(id|uid|no|nr|num|number|code|key|identifier|hash|pseudonym|#)|id{_PERSON}"
    r"|(pat|pt|u?subj|sub|p)(id|no|num)|(patient)?mrn|(medicalrecord|nhs|hospital)(number|no)"
)
_IDENTIFIER = re.compile(
    r"(?i:(.*[\s_.-])?id|(case|study|record|exam|visit|accession|chart|individual)[\s_-]?(id|no|number)?"
    r"|(patient[\s_-]?)?name|[a-z]id|.*(mrn|pseudonym).*)|.*[a-z]I[Dd]"
)
_EYE = r"(?<![a-z])(left|right|od|os|le|re|l|r)(?:eye)?\d?(?![a-z])"
_MOST_ROWS_EACH = 8  # An id with more rows than this on average names a site or a camera.


def may_name_patients(name: str) -> bool:
    return bool(_PATIENT.fullmatch(column_key(name)) or _IDENTIFIER.fullmatch(name) or may_name_files(name))


def _without_eye(names: pd.Series) -> pd.DataFrame:
    """The `side` and the `person` of file names such as 10_left.jpg, left/10.jpg and 10_r2.jpg."""
    names = names.astype(str).str.casefold().str.replace("\\", "/")
    parts = names.str.extract(f"^(.*){_EYE}(.*)$").set_axis(["before", "side", "after"], axis=1).fillna("")
    is_numbered = parts["before"].str.contains(r"\d[^/]*$") & ~parts["after"].str.contains("/")
    person = parts["before"].where(is_numbered, parts["before"] + parts["after"]).where(parts["side"] != "", names)
    return pd.DataFrame({"person": person, "side": parts["side"].replace({"od": "r", "os": "l"}).str[:1]})


def _both_eyes(names: pd.Series) -> list[str]:
    """Two names that differ in the eye, if there are any."""
    if not names.head(1000).astype(str).str.casefold().str.count(_EYE).any():
        return []
    eyes = _without_eye(names).assign(name=names.to_numpy()).query("side != ''").drop_duplicates(["person", "side"])
    paired = eyes[eyes.duplicated("person", keep=False)]
    return paired.sort_values("person", kind="stable")["name"].head(2).tolist()


def _repeats(ids: pd.Series) -> bool:
    ids = ids[ids.notna() & (ids != "")]
    distinct = ids.nunique()
    is_personal = column_key(ids.name) == "id" or (distinct > 4 and len(ids) <= _MOST_ROWS_EACH * distinct)
    return distinct < len(ids) and is_personal


def sign_of_patients(table: Table, used: Iterable[str], images: str | None = None) -> tuple[str, str] | None:
    """A column that shows some rows to be one patient's, and how it does."""
    for name in _unused(table, used):
        if _IDENTIFIER.fullmatch(name) and _repeats(table.column(name)):
            return name, f"the values of '{name}' repeat"
    for name in table.frame.columns:
        if (name == images or may_name_files(name)) and (pair := _both_eyes(table.column(name))):
            return name, f"{pair[0]} and {pair[1]} look like two eyes of one patient"
    return None


def _unused(table: Table, used: Iterable[str]) -> list[str]:
    taken = set(map(column_key, used))
    return [name for name in table.frame.columns if column_key(name) not in taken]


def patient_columns(table: Table, used: Iterable[str]) -> list[str]:
    """The columns whose names say that they hold patient ids. One that is called `patient` has no rival."""
    names = [name for name in _unused(table, used) if _PATIENT.fullmatch(column_key(name))]
    return [name for name in names if column_key(name) == "patient"] or names


def find_patients(
    table: Table, named: str | None, flag: str, used: Iterable[str] = (), images: str | None = None
) -> str | None:
    """The column of patient ids, or None if each row is a patient. `used` are the columns that have other roles.

    It refuses to guess where rows seem to share patients and no name says which column holds them.
    """
    if named:
        return None if named.casefold() == NONE else str(table.column(named).name)
    used = list(used)
    names = patient_columns(table, used)
    if len({pd.factorize(table.column(name))[0].tobytes() for name in names}) > 1:
        found = listing(f"'{name}'" for name in names)
        raise InputError(f"{table.source} has several columns of patient ids, which disagree: {found}. Pass --{flag}.")
    if names:
        return names[0]
    if sign := sign_of_patients(table, used, images):
        raise InputError(
            f"{table.source} has no patient column, but {sign[1]}. Pass --{flag} {sign[0]!r} to take the patients "
            f"from that column, or --{flag} {NONE} if each row is a patient of its own."
        )
    return None


def read_patients(column: pd.Series, problems: Problems) -> pd.Series:
    """Ids as typed, so 007 and 7 are two, but p1 and P1 are one. File names of both eyes lose the eye."""
    ids = read_ids(column, problems)
    if not _PATIENT.fullmatch(column_key(column.name)) and _both_eyes(ids):
        return pd.Series(_without_eye(ids)["person"].str.rstrip("_- ").to_numpy(object), ids.index, object, ids.name)
    distinct = pd.Series(ids.unique(), dtype=object)
    alike = distinct[distinct.str.casefold().duplicated(keep=False)]
    if alike.empty:
        return ids
    spelling = dict(zip(alike, alike.groupby(alike.str.casefold()).transform("min"), strict=True))
    return ids.map(lambda typed: spelling.get(typed, typed)).astype(object)


def describe_patients(column: str | None) -> str:
    if column is None:
        return "No column names patients, so each row counted as a patient of its own."
    return f"The column '{column}' said which rows are one patient's."
