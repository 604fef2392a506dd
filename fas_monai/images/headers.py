"""What a DICOM header says: whether a model may score the image, and which eye it shows."""

import re
from collections.abc import Iterator

from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from fas_monai.core.errors import InputError
from fas_monai.core.eye_words import eye_of_laterality

_WIDE_FIELD = (
    uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage,
    uid.WideFieldOphthalmicPhotography3DCoordinatesImageStorage,
)
OPHTHALMIC_PHOTOGRAPHS = (
    uid.OphthalmicPhotography8BitImageStorage,
    uid.OphthalmicPhotography16BitImageStorage,
    *_WIDE_FIELD,
)
_OPHTHALMIC = (*OPHTHALMIC_PHOTOGRAPHS, uid.OphthalmicTomographyImageStorage)
# These may show anything, so their pixels decide.
SECONDARY_CAPTURES = (
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.MultiFrameTrueColorSecondaryCaptureImageStorage,
)
RETINA = Code("5665001", "SCT", "Retina")
# SNOMED CT codes of DICOM's context groups 4202, 4209 and 4211.
_FRONT_DEVICES = {
    "409903006": "external camera",
    "397522002": "keratoscope",
    "420827006": "pupillograph",
    "409899004": "specular microscope",
}
_EITHER_DEVICES = {"397247004": "slit lamp", "102321001": "operating microscope"}
_FRONT_PARTS = {
    "31636006": "anterior chamber",
    "29534007": "ciliary body",
    "29445007": "conjunctiva",
    "28726007": "cornea",
    "65431007": "corneal endothelium",
    "15775008": "corneal epithelium",
    "80243003": "eyelid",
    "62736007": "lower eyelid",
    "38934000": "upper eyelid",
    "41296002": "iris",
    "43045000": "lacrimal caruncle",
    "13561001": "lacrimal gland",
    "3954005": "lacrimal sac",
    "78076003": "lens",
    "18619003": "sclera",
}
# Body Part Examined is free text. These words leave room for a retina.
_EYE_WORDS = ("eye", "orbit", "head", "fund", "macul", "optic", "ocul", "retin", "choroid", "fovea", "unknown")
_BACK_PARTS = {"5665001": "retina", "68703001": "choroid", "67046006": "fovea", "81016008": "optic nerve head"}
_ANGIOGRAPHY = re.compile(r"(?<![a-z])((F|IV)?FA|ICGA?)(?![a-z])|angio|fluorescein|indocyanin", re.IGNORECASE)
_WIDEST_STANDARD_FIELD = 60  # degrees


def _anatomy(header: Dataset) -> Iterator[Dataset]:
    """The header, and each Frame Anatomy item of a multi-frame image."""
    yield header
    for keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for frame in header.get(keyword) or ():
            yield from frame.get("FrameAnatomySequence") or ()


def _named(items: list[Dataset], names: dict[str, str]) -> list[str]:
    """pydicom takes a retired SRT code to equal its SCT one. A private code is known by its meaning."""
    codes = [Code(str(item.get("CodeValue", "")), str(item.get("CodingSchemeDesignator", "")), "") for item in items]
    meanings = {str(item.get("CodeMeaning", "")).strip().casefold() for item in items}
    return [name for value, name in names.items() if name in meanings or Code(value, "SCT", "") in codes]


def sop_class_of(header: Dataset) -> uid.UID:
    """Empty if the header states none."""
    return uid.UID(str(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or ""))


def modality_of(header: Dataset) -> str:
    return str(header.get("Modality") or "OT")


def anatomic_region(header: Dataset) -> Code | None:
    """The part of the body that the image shows, if the header gives it a whole code."""
    for level in _anatomy(header):
        for item in level.get("AnatomicRegionSequence") or ():
            parts = [str(item.get(keyword) or "") for keyword in ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")]
            if all(parts):
                return Code(parts[0], parts[1], parts[2])
    return None


def check_shows_retina(header: Dataset) -> None:
    """Raise an `InputError` if the header names the front of the eye or another part of the body."""
    devices = list(header.get("AcquisitionDeviceTypeCodeSequence") or ())
    keywords = ("AnatomicRegionSequence", "PrimaryAnatomicStructureSequence")
    parts = [item for level in _anatomy(header) for keyword in keywords for item in level.get(keyword) or ()]
    examined = "".join(str(header.get("BodyPartExamined") or "").casefold().split())
    front = _named(devices, _FRONT_DEVICES) + _named(parts, _FRONT_PARTS)
    front += [name for name in _FRONT_PARTS.values() if name.replace(" ", "") in examined and name not in front]
    if front := front + ([] if _named(parts, _BACK_PARTS) else _named(devices, _EITHER_DEVICES)):
        raise InputError(f"it shows the front of the eye ({', '.join(front)}), not the retina")
    if examined and sop_class_of(header) not in _OPHTHALMIC and not any(word in examined for word in _EYE_WORDS):
        raise InputError(f"its Body Part Examined is {header.BodyPartExamined}, not the retina")


def read_eye(header: Dataset) -> str:
    """Left, right or both. It is unknown if the header does not say, or says two things."""
    keywords = ("ImageLaterality", "FrameLaterality", "Laterality")
    stated = {str(level.get(keyword) or "").strip().upper() for level in _anatomy(header) for keyword in keywords}
    eyes = {eye_of_laterality(letter) for letter in stated - {""}}
    return eyes.pop() if len(eyes) == 1 else "unknown"


def is_angiogram(header: Dataset) -> bool:
    has_dye = header.get("ContrastBolusAgentSequence") or header.get("ContrastBolusAgent")
    return bool(has_dye or {"FA", "ICG"} & set(header.get("ImageType") or ()))


def names_angiography(header: Dataset) -> bool:
    """Whether the free text on the series does. The study's is passed over, since it covers a whole visit."""
    return any(_ANGIOGRAPHY.search(str(header.get(keyword) or "")) for keyword in ("ProtocolName", "SeriesDescription"))


def is_wide_field(header: Dataset) -> bool | None:
    """None if the header does not say."""
    if header.get("SOPClassUID") in _WIDE_FIELD:
        return True
    degrees = header.get("HorizontalFieldOfView")
    return degrees > _WIDEST_STANDARD_FIELD if isinstance(degrees, float) and degrees > 0 else None
