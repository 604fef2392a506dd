"""An image's patient, study, date and device, read from its header."""

import datetime
import unicodedata
from contextlib import suppress
from typing import NamedTuple

from pydicom import Dataset
from pydicom.multival import MultiValue

from fas_monai.core.files import digest

# What a report takes over from its study. An archive files it by these.
_OF_THE_VISIT = (
    *("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyInstanceUID"),
    *("StudyID", "StudyDate", "StudyTime", "StudyDescription", "AccessionNumber", "ReferringPhysicianName"),
)


def masked(value: str) -> str:
    """A short digest of a header's value, for a file's name. The value itself never becomes part of a path."""
    return digest(value)[:16]


def received_name(uid: str) -> str:
    """What `results.csv` has for the file of an image from the network."""
    return f"{masked(uid)}.dcm"


def on_one_line(text: str) -> str:
    """Replace control characters and line breaks with spaces. Joiners stay, since some scripts need them."""
    return "".join(" " if unicodedata.category(letter) in ("Cc", "Cs", "Zl", "Zp") else letter for letter in text)


def text_of(header: Dataset, keyword: str) -> str:
    """An attribute's value as one line of text, or an empty string if it is missing or damaged."""
    with suppress(Exception):  # pydicom raises one of many types, and only when a value is used.
        value = header.get(keyword) or ""
        return on_one_line("\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)).strip()
    return ""


def _date(header: Dataset) -> str:
    for keyword in ("StudyDate", "AcquisitionDateTime", "AcquisitionDate", "ContentDate"):
        with suppress(ValueError):
            digits = text_of(header, keyword).replace(".", "").replace("-", "")[:8]
            return datetime.date.fromisoformat(digits).isoformat()
    return ""


def _known_by(header: Dataset) -> str:
    if text_of(header, "PatientID"):
        return text_of(header, "IssuerOfPatientID")
    name, birth, sex = (text_of(header, keyword) for keyword in ("PatientName", "PatientBirthDate", "PatientSex"))
    return ", ".join(filter(None, [name.rstrip("^= "), birth, sex * (sex in ("M", "F", "O"))]))


class Origin(NamedTuple):
    """`known_by` tells apart people with the same id: its issuer, or without an id the name, birth date and sex."""

    patient: str = ""
    study: str = ""
    date: str = ""
    device: str = ""
    known_by: str = ""

    @classmethod
    def of(cls, header: Dataset) -> "Origin":
        unit = text_of(header, "DeviceSerialNumber") or text_of(header, "StationName")
        device = " ".join(
            filter(None, [text_of(header, "Manufacturer"), text_of(header, "ManufacturerModelName"), unit])
        )
        return cls(
            text_of(header, "PatientID"), text_of(header, "StudyInstanceUID"), _date(header), device, _known_by(header)
        )


def retinal_field(header: Dataset) -> str:
    """Such as "macula centered", if the header names the part of the retina that a photograph shows."""
    with suppress(Exception):  # As in `text_of`.
        item = header.RelativeImagePositionCodeSequence[0]
        return (text_of(item, "CodeMeaning") or text_of(item, "CodeValue")).casefold()
    return ""


def visit_header(header: Dataset) -> dict[str, str]:
    return {keyword: text for keyword in _OF_THE_VISIT if (text := text_of(header, keyword))}
