"""A patient's group, for a model of `--threshold_by`, from the DICOM header and from `--group`."""

import datetime
import re
from contextlib import suppress
from functools import cache

import pandas as pd
from pydicom import Dataset

from fas_monai.core.errors import InputError, listing, nearest
from fas_monai.deploy.origin import Origin, text_of
from fas_monai.runs.group_sources import learned_values, source_of
from fas_monai.runs.group_thresholds import NO_GROUP, GroupThresholds, shown
from fas_monai.tables.attributes import CROSS, group_key
from fas_monai.tables.reading import Table, column_key

_OLDEST = 120  # Beyond it lie the placeholders of anonymisers, such as 999Y or a birth in 1900.
_SEXES = {"F": "female", "M": "male", "O": "other"}


def age_of(header: Dataset) -> str:
    """As DICOM writes an age, such as 054Y. It is empty if the header has none, or only a placeholder."""
    stated = re.fullmatch(r"([0-9]{1,3}) ?([DWMY]?)", text_of(header, "PatientAge").upper())
    if stated and 0 < int(stated[1]) <= (_OLDEST if stated[2] in "Y" else 998):
        return f"{int(stated[1]):03d}{stated[2] or 'Y'}"
    with suppress(ValueError):
        born = datetime.date.fromisoformat(text_of(header, "PatientBirthDate").replace(".", "-"))
        day = datetime.date.fromisoformat(Origin.of(header).date)
        years = day.year - born.year - ((day.month, day.day) < (born.month, born.day))
        if born < day and years <= _OLDEST:
            return f"{years:03d}Y"
    return ""


def _table(cells: dict[str, str]) -> Table:
    return Table.from_frame(pd.DataFrame([cells]), "--group")


def _given(flag: str | None) -> dict[str, str]:
    """The values of `--group site=A,camera=B` by their columns' keys. A value may hold a comma."""
    given = {}
    for entry in re.split(r",(?=[^,=]+=)", flag) if flag else ():
        column, _, value = (text.strip() for text in entry.partition("="))
        if not (column and value) or column_key(column) in given:
            raise InputError(f"--group is {flag!r}: give each attribute once, as in site=NAME.")
        given[column_key(column)] = value
    return given


class PatientGroups:
    """Refuses a `--group` that is missing or that the model does not know. Calling it gives a header's group.

    `possible` are the groups that a patient of this deployment can be in.
    """

    def __init__(self, by: GroupThresholds, flag: str | None) -> None:
        self.by, given = by, _given(flag)
        sources = {part: source_of(by, part) for part in by.grouping.parts}
        self._sources = {by.grouping.parts[part]: source for part, source in sources.items()}
        wanted = {column_key(column): column for column, source in self._sources.items() if source == "flag"}
        if strangers := given.keys() - wanted.keys():
            takes = f"takes {listing(wanted.values())} alone from it" if wanted else "reads them from the DICOM header"
            raise InputError(
                f"--group names {min(strangers)!r}. This model's thresholds are by {by.grouping.title}, and it {takes}."
            )
        self._given = {column: given.get(key, "") for key, column in wanted.items()}
        self.possible = list(by.groups)
        for index, (part, source) in enumerate(sources.items()):
            if source == "flag":
                value = self._checked(part)
                self.possible = [name for name in self.possible if name.split(CROSS, len(sources) - 1)[index] == value]
        self.possible += [NO_GROUP] * (len(wanted) < len(self._sources) or not self.possible)
        self._name = cache(self._name_of)

    def _checked(self, part: str) -> str:
        """The value of `--group` for this part as the model spells it, or `NO_GROUP`."""
        grouping, learned = self.by.grouping, learned_values(self.by, part)
        value = self._given[column := grouping.parts[part]]
        advice = (
            f"The model knows {listing(learned, most=50)}. "
            f"With --group {column}={shown(NO_GROUP)}, every patient gets the lowest threshold."
        )
        if not value:
            raise InputError(
                f"This model has a threshold for each group of {grouping.title}, and a DICOM header does not give "
                f"{column} as the model learned it: pass --group {column}=NAME. {advice}"
            )
        names = grouping.model_copy(update={"parts": {part: column}}).read(_table({column: value})).names
        if not names:
            return NO_GROUP
        if (name := {group_key(name): name for name in learned}.get(group_key(names[0]))) is None:
            raise InputError(f"--group names the {column} {value!r}.{nearest(value, learned)} {advice}")
        return name

    def _name_of(self, age: str, sex: str) -> str:
        found = {"age": age, "sex": sex}
        cells = {column: found[source] for column, source in self._sources.items() if source != "flag"}
        return str(self.by.names_of(_table(cells | self._given))[0])

    def __call__(self, header: Dataset) -> str:
        return self._name(age_of(header), _SEXES.get(text_of(header, "PatientSex").upper(), ""))
