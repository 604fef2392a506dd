"""`--patient_pattern`: patient ids from the images' file names."""

import re
from typing import Annotated, Any

import pandas as pd
from pydantic import BeforeValidator

from fas_monai.core.errors import InputError, listing
from fas_monai.tables.reading import NONE, Table, column_key
from fas_monai.tables.released import WITHOUT_EYE, without_eye

MOST_IMAGES_EACH = 8  # An id with more images than this on average is more likely a site's or a camera's.
_EXAMPLE = r"'^(\d+)_' for 10_left.jpg"
# The coarsest first: to join two patients costs little, and to divide one leaks them into the test split.
_SUGGESTIONS = (
    r"^(\d+)",
    r"^(\D*\d+)",
    *(f"^({separator.join([f'[^{separator}]+'] * parts)}){separator}" for parts in (1, 2, 3) for separator in "_-"),
    r"([^/]+)/[^/]*$",
)


def check_pattern(value: Any) -> str:
    """Raises ValueError, for pydantic to report under the flag's name."""
    if not isinstance(value, str):  # MONAI's command line reads '(...)' as a Python value.
        raise ValueError(f"a regular expression is needed, such as {_EXAMPLE}. One that starts with ^ stays text")
    try:
        groups = re.compile(value).groups
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}") from error
    if not groups:
        raise ValueError(f"it has no group. Put parentheses around the patient's id, as in {_EXAMPLE}")
    return value


def _search(names: pd.Series, pattern: str) -> pd.Series:
    """The first group in each name, or empty text. Only a pattern with a / outside brackets sees the folders."""
    regex, sees_folders = re.compile(pattern), "/" in re.sub(r"\[.*?\]", "", pattern)

    def patient(name: str) -> str:
        path = name.replace("\\", "/").rstrip("/")
        match = regex.search(path if sees_folders else path.rpartition("/")[2])
        return (match[1] or "").strip() if match else ""

    return names.map(patient).astype(object)


def _as_text(column: pd.Series) -> pd.Series:
    return column.astype(object).where(column.notna(), "").map(str)


def suggestion(column: pd.Series) -> str:
    """A sentence that suggests a --patient_pattern for these file names, or empty text. It is never applied."""
    names = _as_text(column)
    names = names[names != ""].drop_duplicates()
    for pattern in _SUGGESTIONS:
        patients = _search(names, pattern)
        count = patients.nunique()
        if (patients != "").all() and 1 < count < len(names) <= MOST_IMAGES_EACH * count:
            # Two sites may number their patients alike, so the example is from two folders if there is such a one.
            folders = names.str.replace(r"[^/\\]*$", "", regex=True)
            shared = folders.groupby(patients, sort=False).nunique()[patients[patients.duplicated()]].idxmax()
            of_shared = folders[patients == shared]
            first, second = names[of_shared.duplicated().sort_values(kind="stable").index[:2]]
            return (
                f" If {first} and {second} are one patient's, --patient_pattern '{pattern}' fits: "
                f"it gives {count:,} patients for {len(names):,} images."
            )
    return ""


def pattern_column(source: str | None) -> str:
    """The name of the column that `with_patients` adds. It never replaces the column that is searched."""
    return "patient_from_pattern" if column_key(source) == "patient" else "patient"


def with_patients(table: Table, source: str, pattern: str) -> Table:
    """The table with a column of the patients that the pattern finds in its column `source`."""
    if source.casefold() == NONE:
        raise InputError(
            f"--patient_pattern finds the patients, so their column cannot be {NONE}. Pass one of the two."
        )
    names = _as_text(table.column(source))
    if pattern == WITHOUT_EYE:
        patients = names if (found := without_eye(names)) is None else found
    elif len(missed := names[((patients := _search(names, pattern)) == "") & (names != "")]):
        count = "any name" if len(missed) == (names != "").sum() else f"{len(missed):,} of the {len(names):,} names"
        examples = listing((f"{name} (row {row})" for row, name in missed.items()), most=3)
        raise InputError(
            f"--patient_pattern '{pattern}' finds no patient in {count} of the column '{source}' of {table.source}: "
            f"{examples}. Change the pattern, or add a column 'patient' and do without it.{suggestion(names)}"
        )
    name = pattern_column(source)
    rows = table.frame.drop(columns=[other for other in [table.find(name)] if other not in (None, name)])
    header = [*(other for other in table.header if column_key(other) != column_key(name)), name]
    return Table(rows.assign(**{name: patients.to_numpy(object)}), table.source, header)


PatientPattern = Annotated[str, BeforeValidator(check_pattern)]
