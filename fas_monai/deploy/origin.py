"""Whose an image is, and when and on what it was taken."""

import datetime
from contextlib import suppress
from typing import NamedTuple

from pydicom import Dataset

# What a report takes over from its study. An archive files it by these.
_OF_THE_VISIT = (
    *("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyInstanceUID"),
    *("StudyID", "StudyDate", "StudyTime", "StudyDescription", "AccessionNumber", "ReferringPhysicianName"),
)


def _text(header: Dataset, keyword: str) -> str:
    """On one line, and empty if the value is damaged."""
    with suppress(Exception):  # pydicom raises one of many types, and only when a value is used.
        return "".join(letter if letter.isprintable() else " " for letter in str(header.get(keyword) or "")).strip()
    return ""


def _date(header: Dataset) -> str:
    for keyword in ("StudyDate", "AcquisitionDateTime", "AcquisitionDate", "ContentDate"):
        with suppress(ValueError):
            digits = _text(header, keyword).replace(".", "").replace("-", "")[:8]
            return datetime.date.fromisoformat(digits).isoformat()
    return ""


class Origin(NamedTuple):
    patient: str = ""
    study: str = ""
    date: str = ""
    device: str = ""

    @classmethod
    def of(cls, header: Dataset) -> "Origin":
        unit = _text(header, "DeviceSerialNumber") or _text(header, "StationName")
        device = " ".join(filter(None, [_text(header, "Manufacturer"), _text(header, "ManufacturerModelName"), unit]))
        return cls(_text(header, "PatientID"), _text(header, "StudyInstanceUID"), _date(header), device)


def visit_header(header: Dataset) -> dict[str, str]:
    return {keyword: text for keyword in _OF_THE_VISIT if (text := _text(header, keyword))}
