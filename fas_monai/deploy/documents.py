"""What our DICOM reports share. Each is a Comprehensive 3D SR with the template TID 1500."""

import hashlib
import io
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import highdicom as hd
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import DA, TM

from fas_monai import __version__
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.origin import on_one_line
from fas_monai.runs.outcome import Outcome

LOCAL_SCHEME = "99FASMONAI"
PROBABILITY = Code("122157", "DCM", "Probability")
EYES = {
    "left": Code("7771000", "SCT", "Left"),
    "right": Code("24028007", "SCT", "Right"),
    "both": Code("51440002", "SCT", "Bilateral"),
}
_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_DEVICE = hd.sr.CodedConcept("121007", "DCM", "Device")
_THRESHOLD = Code("122411", "DCM", "Threshold Value")
_COMMENT = Code("121106", "DCM", "Comment")
_NO_UNITS = Code("1", "UCUM", "no units")
_RETINA = Code("5665001", "SCT", "Retina")
_LATERALITY = Code("272741003", "SCT", "Laterality")
_UNKNOWN = Code("261665006", "SCT", "Unknown")
DECISIONS = Code("272519000", "SCT", "Absent"), Code("52101004", "SCT", "Present")
_NOT_ASSESSED = Code("82334004", "SCT", "Indeterminate")
_RESEARCH = "Made by research software, which is not a medical device."
_MAY_BE_EMPTY = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID")


def derived_uid(*parts: Any) -> str:
    """The same parts give the same UID, so an archive takes a report that is made again for the one it has."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ascii(('fas_monai', parts))).int}"


def model_uid(model: ExportedModel, *parts: Any) -> str:
    return derived_uid(model.name, model.version, float(model.threshold), *parts)


def _text(text: str) -> str:
    """At most 64 bytes, without the backslash that would split a DICOM value in two."""
    plain = on_one_line(text).replace("\\", " ")
    return plain.encode()[:64].decode(errors="ignore").strip()


def local_code(name: str) -> Code:
    return Code(hashlib.sha256(name.casefold().encode()).hexdigest()[:12].upper(), LOCAL_SCHEME, _text(name))


def _finding(outcome: Outcome) -> Code:
    finding = outcome.finding
    if finding and finding["code"]:
        return Code(_text(finding["code"]), _text(finding["scheme"])[:16], _text(finding["name"]))
    return local_code(finding["name"] if finding else outcome.title)


def _question(outcome: Outcome) -> Code:
    """What is present or absent. For a model of the higher grades alone, that is not the disease itself."""
    if outcome.several:
        return local_code(outcome.title)
    if outcome.rules_out_finding:
        return _finding(outcome)
    # A long name gives way, so that the grades are never cut off.
    name = outcome.title.removesuffix(outcome.rule)
    return local_code(outcome.title if len(outcome.title.encode()) <= 64 else f"{outcome.rule[:40]}: {name}")


def completed(header: Dataset) -> Dataset:
    """Devices leave out or misspell what the standard lets be empty, and highdicom insists on it."""
    for keyword in (*_MAY_BE_EMPTY, "StudyDate", "StudyTime"):
        header.setdefault(keyword, "")
    if header.PatientSex not in ("M", "F", "O"):
        header.PatientSex = ""
    for keyword, parse in (("PatientBirthDate", DA), ("StudyDate", DA), ("StudyTime", TM)):
        try:
            parse(header[keyword].value)
        except ValueError:
            header[keyword].value = ""
    return header


def reference(study: str, series: str, instance: str, kind: str = uid.Comprehensive3DSRStorage) -> Dataset:
    """As much of an instance as a report needs to cite it."""
    cited = Dataset()
    cited.StudyInstanceUID, cited.SeriesInstanceUID = study, series
    cited.SOPInstanceUID, cited.SOPClassUID = instance, kind
    return cited


def _sources(images: Sequence[Dataset]) -> list[Any]:
    return [hd.sr.SourceImageForMeasurementGroup(image.SOPClassUID, image.SOPInstanceUID) for image in images]


def group(
    model: ExportedModel, tracking: str, title: str, images: Sequence[Dataset], notes: Iterable[str], **items: Any
) -> Any:
    """A measurement group that cites its images. `items` are highdicom's."""
    made = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(tracking, title),
        algorithm_id=hd.sr.AlgorithmIdentification(model.name, model.version),
        source_images=_sources(images) or None,
        **items,
    )
    for note in notes:
        made[0].ContentSequence.append(hd.sr.TextContentItem(_COMMENT, note, "CONTAINS"))
    return made


def remarks(model: ExportedModel, before: Sequence[str] = (), after: Sequence[str] = ()) -> list[str]:
    """What every report says once, around its own notes."""
    return [*model.notes, *before, model.outcome.sentence, *after, _RESEARCH]


def measured(probability: float, threshold: float | None = None) -> list[Any]:
    values = (PROBABILITY, probability), (_THRESHOLD, threshold)
    return [hd.sr.Measurement(name, float(value), _NO_UNITS) for name, value in values if value is not None]


def eye_group(
    model: ExportedModel,
    tracking: str,
    title: str,
    eye: str,
    images: Sequence[Dataset],
    notes: Iterable[str],
    answers: Sequence[tuple[Code, Code]],
    **items: Any,
) -> Any:
    """A group about one retina, with these questions and their answers."""
    answers = [*answers[:1], *[(_LATERALITY, _UNKNOWN)] * (eye not in EYES), *answers[1:]]
    evaluations = [hd.sr.QualitativeEvaluation(*answer) for answer in answers] or None
    sites = [hd.sr.FindingSite(_RETINA, EYES.get(eye))]
    return group(
        model, tracking, title, images, notes, finding_sites=sites, qualitative_evaluations=evaluations, **items
    )


def result_group(
    model: ExportedModel,
    tracking: str,
    eye: str,
    probability: float | None,
    images: Sequence[Dataset],
    notes: Iterable[str],
    answers: Sequence[tuple[Code, Code]] = (),
) -> Any:
    """The decision for one image or one eye. Without a probability it is indeterminate."""
    question, positive = _question(model.outcome), probability is not None and probability >= model.threshold
    return eye_group(
        model,
        tracking,
        question.meaning,
        eye,
        images,
        notes,
        [(question, _NOT_ASSESSED if probability is None else DECISIONS[positive]), *answers],
        # A viewer shows this as "Finding: ...", which would read as a diagnosis in a negative report.
        finding_type=_finding(model.outcome) if positive else None,
        measurements=None if probability is None else measured(probability, model.threshold),
    )


def document(
    model: ExportedModel, title: str, groups: Sequence[Any], images: Sequence[Dataset], **attributes: Any
) -> bytes:
    """A report as a file's content. Its patient and study are the first image's, and `attributes` are highdicom's."""
    name = _text(model.name)
    device = hd.sr.DeviceObserverIdentifyingAttributes(derived_uid(model.name, model.version), name=name)
    context = hd.sr.ObservationContext(observer_device_context=hd.sr.ObserverContext(_DEVICE, device))
    content = hd.sr.MeasurementReport(context, _PROCEDURE, groups)[0]
    schemes = (element.value for element in content.iterall() if element.keyword == "CodingSchemeDesignator")
    local = [hd.coding_schemes.CodingSchemeIdentificationItem(LOCAL_SCHEME, "fas_monai")]
    # The constructor copies and searches its content three times, which is half of a report's cost.
    # It needs only the root and the references to the images, so the rest goes in afterwards.
    root = hd.sr.ContainerContentItem(content.name, template_id="1500")
    root.ContentSequence = hd.sr.ContentSequence(_sources(images))
    report = hd.sr.Comprehensive3DSR(
        evidence=images,
        content=root,
        manufacturer="fas_monai",
        manufacturer_model_name=name,
        software_versions=[__version__, model.version],
        series_description=_text(f"{'SYNTHETIC ' * bool(model.notes)}{title}: {model.outcome.title}"),
        specific_character_set="ISO_IR 192",
        coding_schemes=local if LOCAL_SCHEME in schemes else None,
        is_complete=True,
        **attributes,
    )
    report["ContentSequence"] = content["ContentSequence"]
    report.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()
