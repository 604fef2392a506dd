"""Where a deployment finds each part of a model's `--threshold_by`: in the DICOM header, or in `--group`."""

from typing import Literal

from fas_monai.runs.group_thresholds import GroupThresholds
from fas_monai.stats.groups import meaning
from fas_monai.tables.attributes import CROSS
from fas_monai.tables.reading import column_key

Source = Literal["age", "sex", "flag"]

# A column such as age_at_diagnosis or age_in_months is not the header's age.
_AGE = {"age", "patientage", "ageyears", "ageinyears", "age(years)"}
_SEX = {"sex", "patientsex", "gender"}
_FEMALE_AND_MALE = {"female", "male"}


def learned_values(by: GroupThresholds, part: str) -> list[str]:
    """The values of one crossed part that the model's groups have."""
    parts = list(by.grouping.parts)
    return list(dict.fromkeys(name.split(CROSS, len(parts) - 1)[parts.index(part)] for name in by.groups))


def source_of(by: GroupThresholds, part: str) -> Source:
    """The header gives an age that is cut into bands, and a sex that is spelt in words or letters, not in codes."""
    column = by.grouping.parts[part]
    if column_key(column) in _AGE and part != column:
        return "age"
    values = set(map(meaning, learned_values(by, part)))
    if column_key(column) in _SEX and (values >= _FEMALE_AND_MALE or values <= _FEMALE_AND_MALE):
        return "sex"
    return "flag"


def in_deployment(by: GroupThresholds) -> str:
    """A sentence on where a deployment finds the group."""
    header = {"age": "the DICOM header's age in years", "sex": "the DICOM header's sex"}
    found = (
        f"{column} from {header.get(source_of(by, part), f'--group {column}=NAME')}"
        for part, column in by.grouping.parts.items()
    )
    return f"A deployment takes {', and '.join(found)}."
