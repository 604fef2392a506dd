"""The DICOM reports of an image and of a visit."""

from collections.abc import Iterator, Sequence
from typing import Any

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.coding import Code

from fas_monai.deploy import documents
from fas_monai.deploy.documents import LOCAL_SCHEME, derived_uid, local_code, model_uid, reference
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.ledger import Image, Report, Visit
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.referrals import Answer
from fas_monai.errors import InputError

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


def _first_group(
    uid: str, instance: Instance, model: ExportedModel, images: Sequence[Dataset], own: Sequence[str]
) -> Any:
    """The decision on a referral and the predicted grade or class, where the model has these."""
    tracking, notes, answers = derived_uid(uid, "finding"), documents.remarks(model, after=own), []
    if (agreement := model.task.agreement) and instance.logits is not None:
        predicted = model.task.columns(instance.logits[None])[agreement.predicted][0]
        question = agreement.predicted.replace("_", " ").capitalize()
        answers = [(local_code(question), local_code(f"{'Grade ' * agreement.ordered}{predicted}"))]
    if model.task.has_referral:
        return documents.result_group(model, tracking, instance.eye, instance.probability, images, notes, answers)
    return documents.eye_group(model, tracking, "Image", instance.eye, images, notes, answers)


def _output_groups(uid: str, instance: Instance, model: ExportedModel, images: Sequence[Dataset]) -> Iterator[Any]:
    """One for each output but the referral's. It has a decision if `results.csv` has one."""
    task, views = model.task, {view.output for view in model.task.views}
    for output, probability in enumerate(() if instance.logits is None else task.probabilities(instance.logits)):
        if task.has_referral and output == task.views[0].output:
            continue
        question = local_code(task.output_names[output])
        threshold = model.thresholds[output] if output in views and not task.is_exclusive else None
        answers = [] if threshold is None else [(question, documents.DECISIONS[bool(probability >= threshold)])]
        numbers, tracking = documents.measured(probability, threshold), derived_uid(uid, "output", output)
        yield documents.eye_group(
            model, tracking, question.meaning, instance.eye, images, (), answers, measurements=numbers
        )


def image_report(
    uid: str, instance: Instance, model: ExportedModel, predecessors: Sequence[Report], notes: Sequence[str]
) -> tuple[Report, bytes]:
    assert instance.header
    instance.header.decode()  # Only for a header from a file: a name that is text already would turn into Latin-1.
    header = documents.completed(instance.header)
    images = sorted(instance.headers, key=lambda own: own is not header)
    if instance.ungradable:
        retake = f"The image could not be assessed, since {instance.ungradable}. It needs a retake."
        notes = documents.remarks(model, [retake], notes)
        groups = [
            documents.result_group(model, derived_uid(uid, "finding"), instance.eye, None, images, notes, [_UNUSABLE])
        ]
    else:
        groups = [_first_group(uid, instance, model, images, notes), *_output_groups(uid, instance, model, images)]
    series = model_uid(model, *map(str, (header.PatientID, header.StudyInstanceUID, header.SeriesInstanceUID)))
    return Report(uid, str(header.StudyInstanceUID), series), documents.document(
        model,
        "Research AI",
        groups,
        images,
        series_instance_uid=series,
        series_number=9000,
        sop_instance_uid=uid,
        instance_number=max(number, 1) if isinstance(number := header.get("InstanceNumber"), int) else 1,
        previous_versions=_cited(predecessors),
    )


def visit_report_of(visit: Visit, model: ExportedModel) -> Report:
    """Each answer for a visit has a UID of its own, and all are in one series."""
    series = model_uid(model, "visit", *visit.key)
    return Report(derived_uid(series, visit.number, visit.basis), visit.key.study, series, is_of_visit=True)


def visit_report(visit: Visit, answer: Answer, model: ExportedModel, predecessors: Sequence[Report]) -> bytes:
    """A group with the referral, which cites every image, and then one for each eye."""
    own = visit_report_of(visit, model)

    def cite(images: Sequence[Image]) -> list[Dataset]:
        return list({i.uid: reference(i.study, i.series, i.uid, i.sop_class) for i in images if i.is_citable}.values())

    if not (images := cite(answer.images)):
        raise InputError("It has no report, since none of its images has the UIDs by which one could cite it")
    for keyword, value in answer.header.items():
        setattr(images[0], keyword, value)
    groups = [
        documents.group(
            model,
            derived_uid(own.series, "referral"),
            "Referral",
            images,
            documents.remarks(model, [*filter(None, [visit.notes]), *answer.notes]),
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
