"""What our DICOM documents share. A structured report is a Comprehensive 3D SR with the template TID 1500."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import highdicom as hd
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import DA, TM

from fas_monai import __version__
from fas_monai.deploy import codes
from fas_monai.deploy.schema import DeployedModel, Report, VolumeResult, derived_uid
from fas_monai.images.headers import anatomic_region, read_eye

RESEARCH = "Made by research software, which is not a medical device."
_MAY_BE_EMPTY = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID")
_SERIES = {
    "image": (9000, "Research AI"),
    "visit": (9001, "Research AI referral"),
    "pdf": (9002, "Research AI referral"),
}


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


def with_header(cited: Dataset, header: Mapping[str, str]) -> Dataset:
    """With the attributes of its patient and study."""
    for keyword, value in header.items():
        setattr(cited, keyword, value)
    return completed(cited)


def _sources(images: Sequence[Dataset]) -> list[Any]:
    return [hd.sr.SourceImageForMeasurementGroup(image.SOPClassUID, image.SOPInstanceUID) for image in images]


def group(
    model: DeployedModel, tracking: str, title: str, images: Sequence[Dataset], notes: Iterable[str], **items: Any
) -> Any:
    """A measurement group that cites its images. `items` are highdicom's."""
    made = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(tracking, title),
        algorithm_id=hd.sr.AlgorithmIdentification(model.name, model.version),
        source_images=_sources(images) or None,
        **items,
    )
    for note in filter(None, notes):
        made[0].ContentSequence.append(hd.sr.TextContentItem(codes.COMMENT, note, "CONTAINS"))
    return made


def with_b_scan(made: Any, volume: VolumeResult | None) -> Any:
    """The group with a reference to the instance, or the frame of it, that holds the deciding B-scan."""
    if volume:
        item = hd.sr.ImageContentItem(
            codes.BEST_ILLUSTRATION, volume.sop_class, volume.uid, volume.frame, relationship_type="CONTAINS"
        )
        made[0].ContentSequence.append(item)
    return made


def remarks(model: DeployedModel, before: Sequence[str] = (), after: Sequence[str] = ()) -> list[str]:
    """What every report says once, around its own notes."""
    return [*model.notes, *before, model.sentence, *after, RESEARCH]


def measured(probability: float, threshold: float | None = None) -> list[Any]:
    values = (codes.PROBABILITY, probability), (codes.THRESHOLD, threshold)
    return [hd.sr.Measurement(name, float(value), codes.NO_UNITS) for name, value in values if value is not None]


def _finding_sites(model: DeployedModel, eye: str, images: Sequence[Dataset]) -> list[Any] | None:
    """The kind's own anatomy, or else what a single image's header states. A study may show several sites."""
    if anatomy := codes.anatomy(model):
        return [hd.sr.FindingSite(anatomy, codes.EYES.get(eye))]
    if len(images) == 1 and (region := anatomic_region(images[0])):
        region = region._replace(meaning=codes.long_string(region.meaning))
        return [hd.sr.FindingSite(region, codes.EYES.get(read_eye(images[0])))]
    return None


def eye_group(
    model: DeployedModel,
    tracking: str,
    title: str,
    eye: str,
    images: Sequence[Dataset],
    notes: Iterable[str],
    answers: Sequence[tuple[Code, Code]],
    **items: Any,
) -> Any:
    """A group about one eye, image or study, with these questions and their answers."""
    answers = [*answers[:1], *[codes.UNKNOWN_LATERALITY] * (model.has_eyes and eye not in codes.EYES), *answers[1:]]
    evaluations = [hd.sr.QualitativeEvaluation(*answer) for answer in answers] or None
    sites = _finding_sites(model, eye, images)
    return group(
        model, tracking, title, images, notes, finding_sites=sites, qualitative_evaluations=evaluations, **items
    )


def result_group(
    model: DeployedModel,
    tracking: str,
    eye: str,
    decision: int | None,
    probability: float | None,
    images: Sequence[Dataset],
    notes: Iterable[str],
    answers: Sequence[tuple[Code, Code]] = (),
) -> Any:
    """The decision for one image or one eye. Without one it is indeterminate."""
    question = codes.question(model)
    return eye_group(
        model,
        tracking,
        question.meaning,
        eye,
        images,
        notes,
        [(question, codes.DECISIONS[decision]), *answers],
        # A viewer shows this as "Finding: ...", which would read as a diagnosis unless that finding is what refers.
        finding_type=codes.finding(model) if decision and not model.joins_findings else None,
        measurements=None if probability is None else measured(probability, model.stated_threshold),
    )


def identifiers(report: Report, model: DeployedModel, number: int) -> dict[str, Any]:
    """The arguments that highdicom takes for any kind of document."""
    series_number, title = _SERIES[report.kind]
    return {
        "sop_instance_uid": report.uid,
        "instance_number": number,
        "series_instance_uid": report.series,
        "series_number": series_number,
        "series_description": codes.long_string(f"{'SYNTHETIC ' * model.synthetic}{title}: {model.title}"),
        "manufacturer": "fas_monai",
        "manufacturer_model_name": codes.long_string(model.name),
        "software_versions": [__version__, model.version],
        "specific_character_set": "ISO_IR 192",
    }


def as_file(document: Dataset) -> bytes:
    document.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def structured_report(
    report: Report,
    model: DeployedModel,
    number: int,
    groups: Sequence[Any],
    images: Sequence[Dataset],
    predecessors: Sequence[Report],
    header: Mapping[str, str] | None = None,
) -> bytes:
    """A report as a file's content. Its patient and study are those of `header`, or else of the first image."""
    name = codes.long_string(model.name)
    device = hd.sr.DeviceObserverIdentifyingAttributes(derived_uid(model.name, model.version), name=name)
    observer = hd.sr.ObserverContext(hd.sr.CodedConcept.from_code(codes.DEVICE), device)
    context = hd.sr.ObservationContext(observer_device_context=observer)
    content = hd.sr.MeasurementReport(context, codes.PROCEDURE, groups)[0]
    schemes = (element.value for element in content.iterall() if element.keyword == "CodingSchemeDesignator")
    local = [hd.coding_schemes.CodingSchemeIdentificationItem(codes.LOCAL_SCHEME, "fas_monai")]
    # The constructor copies and searches its content three times, which is half of a report's cost.
    # It needs only the root and the references to the images, so the rest goes in afterwards.
    root = hd.sr.ContainerContentItem(content.name, template_id="1500")
    root.ContentSequence = hd.sr.ContentSequence(_sources(images))
    # highdicom takes the patient and the study from the first piece of evidence, and needs one.
    evidence = sorted(images, key=lambda image: image.StudyInstanceUID != report.study)
    if has_no_image := not evidence or evidence[0].StudyInstanceUID != report.study:
        evidence.insert(0, reference(report.study, report.series, report.uid))
    if header is not None:
        with_header(evidence[0], header)
    document = hd.sr.Comprehensive3DSR(
        evidence=evidence,
        content=root,
        coding_schemes=local if codes.LOCAL_SCHEME in schemes else None,
        is_complete=True,
        previous_versions=[reference(old.study, old.series, old.uid) for old in predecessors] or None,
        **identifiers(report, model, number),
    )
    if has_no_image:
        del document.CurrentRequestedProcedureEvidenceSequence
    document["ContentSequence"] = content["ContentSequence"]
    return as_file(document)
