"""One image's result as a DICOM Comprehensive 3D SR with the template TID 1500."""

import hashlib
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import highdicom as hd
from pydicom import Dataset, dcmread
from pydicom.sr.coding import Code
from pydicom.valuerep import DA, TM

from fas_monai import __version__
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.model import ExportedModel
from fas_monai.runs.outcome import Outcome

LOCAL_SCHEME = "99FASMONAI"
_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
_DEVICE = hd.sr.CodedConcept("121007", "DCM", "Device")
_PROBABILITY = Code("122157", "DCM", "Probability")
_THRESHOLD = Code("122411", "DCM", "Threshold Value")
_COMMENT = Code("121106", "DCM", "Comment")
_NO_UNITS = Code("1", "UCUM", "no units")
_RETINA = Code("5665001", "SCT", "Retina")
_LATERALITY = Code("272741003", "SCT", "Laterality")
_UNKNOWN = Code("261665006", "SCT", "Unknown")
_DECISIONS = Code("272519000", "SCT", "Absent"), Code("52101004", "SCT", "Present")
_NOT_ASSESSED = Code("82334004", "SCT", "Indeterminate")
_QUALITY = Code("111101", "DCM", "Image Quality")
_UNUSABLE = Code("111235", "DCM", "Unusable - Quality renders image unusable")
_EYES = {
    "left": Code("7771000", "SCT", "Left"),
    "right": Code("24028007", "SCT", "Right"),
    "both": Code("51440002", "SCT", "Bilateral"),
}
_RESEARCH = "Made by research software, which is not a medical device."
_MAY_BE_EMPTY = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID")


def _uid(*parts: Any) -> str:
    """The same parts give the same UID, so an archive takes a report that is made again for the one it has."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, ascii(('fas_monai', parts))).int}"


def report_uid(instance: Instance, model: ExportedModel) -> str:
    return _uid(model.name, model.version, model.threshold, instance.identity + instance.variant)


def sources_of(path: Path) -> list[tuple[str, str]]:
    """The SOP Instance UID and the Patient ID of each image that a report of ours is about."""
    report = dcmread(path, specific_tags=["PatientID", "CurrentRequestedProcedureEvidenceSequence"], force=True)
    cited = (element.value for element in report.iterall() if element.keyword == "ReferencedSOPInstanceUID")
    return [(str(uid), str(report.get("PatientID", ""))) for uid in cited]


def _text(text: str) -> str:
    """At most 64 bytes, without the backslash that would split a DICOM value in two."""
    plain = "".join(letter if letter.isprintable() and letter != "\\" else " " for letter in text)
    return plain.encode()[:64].decode(errors="ignore").strip()


def _local_code(name: str) -> Code:
    return Code(hashlib.sha256(name.casefold().encode()).hexdigest()[:12].upper(), LOCAL_SCHEME, _text(name))


def _finding(outcome: Outcome) -> Code:
    finding = outcome.finding
    if finding and finding["code"]:
        return Code(_text(finding["code"]), _text(finding["scheme"])[:16], _text(finding["name"]))
    return _local_code(finding["name"] if finding else outcome.title)


def _question(outcome: Outcome) -> Code:
    """What is present or absent. For a model of the higher grades alone, that is not the disease itself."""
    if outcome.rules_out_finding:
        return _finding(outcome)
    # A long name gives way, so that the grades are never cut off.
    name = outcome.title.removesuffix(outcome.rule)
    return _local_code(outcome.title if len(outcome.title.encode()) <= 64 else f"{outcome.rule[:40]}: {name}")


def _complete(header: Dataset) -> Dataset:
    """Devices leave out or misspell what the standard lets be empty, and highdicom insists on it."""
    header.decode()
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


def _source(header: Dataset) -> Any:
    return hd.sr.SourceImageForMeasurementGroup(header.SOPClassUID, header.SOPInstanceUID)


def _measurements(instance: Instance, headers: list[Dataset], model: ExportedModel) -> Any:
    question, probability, notes = _question(model.outcome), instance.probability, [model.outcome.sentence]
    positive = probability is not None and probability >= model.threshold
    evaluations = [
        hd.sr.QualitativeEvaluation(question, _NOT_ASSESSED if probability is None else _DECISIONS[positive])
    ]
    if instance.eye not in _EYES:
        evaluations.append(hd.sr.QualitativeEvaluation(_LATERALITY, _UNKNOWN))
    if probability is None:
        evaluations.append(hd.sr.QualitativeEvaluation(_QUALITY, _UNUSABLE))
        notes.insert(0, f"The image could not be assessed, since {instance.ungradable}. It needs a retake.")
    values = () if probability is None else ((_PROBABILITY, probability), (_THRESHOLD, float(model.threshold)))
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(_uid(report_uid(instance, model), "finding"), question.meaning),
        # A viewer shows this as "Finding: ...", which would read as a diagnosis in a negative report.
        finding_type=_finding(model.outcome) if positive else None,
        algorithm_id=hd.sr.AlgorithmIdentification(model.name, model.version),
        finding_sites=[hd.sr.FindingSite(_RETINA, _EYES.get(instance.eye))],
        measurements=[hd.sr.Measurement(name, value, _NO_UNITS) for name, value in values] or None,
        qualitative_evaluations=evaluations,
        source_images=list(map(_source, headers)),
    )
    for note in (*model.notes, *notes, *instance.notes, _RESEARCH):
        group[0].ContentSequence.append(hd.sr.TextContentItem(_COMMENT, note, "CONTAINS"))
    return group


def make_report(instance: Instance, model: ExportedModel, predecessors: Sequence[Dataset] = ()) -> Dataset:
    assert instance.header
    header, name = _complete(instance.header), _text(model.name)
    headers = list({own.SOPInstanceUID: own for own in (*instance.others.values(), header)}.values())
    headers.sort(key=lambda own: own is not header)
    device = hd.sr.DeviceObserverIdentifyingAttributes(_uid(model.name, model.version), name=name)
    context = hd.sr.ObservationContext(observer_device_context=hd.sr.ObserverContext(_DEVICE, device))
    is_local = _question(model.outcome).scheme_designator == LOCAL_SCHEME
    series = (header.get("PatientID"), header.StudyInstanceUID, header.SeriesInstanceUID)
    content = hd.sr.MeasurementReport(context, _PROCEDURE, [_measurements(instance, headers, model)])[0]
    # The constructor copies and searches its content three times, which is half of a report's cost.
    # It needs only the root and the reference to the image, so the rest goes in afterwards.
    root = hd.sr.ContainerContentItem(content.name, template_id="1500")
    root.ContentSequence = hd.sr.ContentSequence(list(map(_source, headers)))
    report = hd.sr.Comprehensive3DSR(
        evidence=headers,
        content=root,
        series_instance_uid=_uid(model.name, model.version, model.threshold, *map(str, series)),
        series_number=9000,
        sop_instance_uid=report_uid(instance, model),
        instance_number=max(number, 1) if isinstance(number := header.get("InstanceNumber"), int) else 1,
        manufacturer="fas_monai",
        manufacturer_model_name=name,
        software_versions=[__version__, model.version],
        series_description=_text(f"{'SYNTHETIC ' * bool(model.notes)}Research AI: {model.outcome.title}"),
        specific_character_set="ISO_IR 192",
        coding_schemes=[hd.coding_schemes.CodingSchemeIdentificationItem(LOCAL_SCHEME, "fas_monai")] * is_local or None,
        is_complete=True,
        previous_versions=predecessors or None,
    )
    report["ContentSequence"] = content["ContentSequence"]
    return report
