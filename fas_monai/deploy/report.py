"""The DICOM reports of an image and of a visit."""

from collections.abc import Sequence

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.coding import Code

from fas_monai.deploy import documents
from fas_monai.deploy.documents import LOCAL_SCHEME, derived_uid, model_uid, reference
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.ledger import Image, Report, Visit
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.referrals import Answer

_UNUSABLE = Code("111101", "DCM", "Image Quality"), Code("111235", "DCM", "Unusable - Quality renders image unusable")
_RECOMMENDATION = Code("121075", "DCM", "Recommendation")
_REFERRALS = {
    "refer": Code("REFER", LOCAL_SCHEME, "Refer"),
    "no referral": Code("NOREFERRAL", LOCAL_SCHEME, "No referral"),
    "retake": Code("RETAKE", LOCAL_SCHEME, "Retake"),
}
_EYE_NOTES = {"missing": "The visit has no image of this eye.", "ungradable": "This eye has no gradable image."}


def _cited(reports: Sequence[Report]) -> list[Dataset] | None:
    return [reference(report.study, report.series, report.uid) for report in reports] or None


def image_report_uid(instance: Instance, model: ExportedModel) -> str:
    return model_uid(model, instance.identity + instance.variant)


def image_report(instance: Instance, model: ExportedModel, predecessors: Sequence[Report]) -> tuple[Report, bytes]:
    assert instance.header
    header, uid = documents.completed(instance.header), image_report_uid(instance, model)
    images = sorted(instance.headers, key=lambda own: own is not header)
    is_poor = instance.probability is None
    poor = [f"The image could not be assessed, since {instance.ungradable}. It needs a retake."] * is_poor
    notes = documents.remarks(model, poor, instance.notes)
    group = documents.result_group(
        model, derived_uid(uid, "finding"), instance.eye, instance.probability, images, notes, [_UNUSABLE] * is_poor
    )
    series = model_uid(model, *map(str, (header.PatientID, header.StudyInstanceUID, header.SeriesInstanceUID)))
    return Report(uid, str(header.StudyInstanceUID), series), documents.document(
        model,
        "Research AI",
        [group],
        images,
        series_instance_uid=series,
        series_number=9000,
        sop_instance_uid=uid,
        instance_number=max(number, 1) if isinstance(number := header.get("InstanceNumber"), int) else 1,
        previous_versions=_cited(predecessors),
    )


def visit_report_of(visit: Visit, model: ExportedModel) -> Report:
    """Each answer for a visit has a UID of its own, and all are in one series."""
    series = model_uid(model, "visit", visit.patient, visit.study)
    return Report(derived_uid(series, visit.number, visit.basis), visit.study, series, is_of_visit=True)


def visit_report(visit: Visit, answer: Answer, model: ExportedModel, predecessors: Sequence[Report]) -> bytes:
    """A group with the referral, which cites every image, and then one for each eye."""
    own = visit_report_of(visit, model)

    def cite(images: Sequence[Image]) -> list[Dataset]:
        return list({i.uid: reference(i.study, i.series, i.uid, i.sop_class) for i in images}.values())

    images = cite(answer.images)
    for keyword, value in visit.header.items():
        setattr(images[0], keyword, value)
    groups = [
        documents.group(
            model,
            derived_uid(own.series, "referral"),
            "Referral",
            images,
            documents.remarks(model, answer.notes),
            qualitative_evaluations=[hd.sr.QualitativeEvaluation(_RECOMMENDATION, _REFERRALS[answer.referral])],
        )
    ]
    for place, eye in enumerate((answer.left, answer.right, *answer.others)):
        notes, quality = filter(None, [_EYE_NOTES.get(eye.state)]), [_UNUSABLE] * (eye.state == "ungradable")
        tracking = derived_uid(own.uid, place)
        groups.append(
            documents.result_group(model, tracking, eye.side, eye.probability, cite(eye.images), notes, quality)
        )
    documents.completed(images[0])
    return documents.document(
        model,
        "Research AI referral",
        groups,
        images,
        series_instance_uid=own.series,
        series_number=9001,
        sop_instance_uid=own.uid,
        instance_number=visit.number,
        previous_versions=_cited(predecessors),
    )
