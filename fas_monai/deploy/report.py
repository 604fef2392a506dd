"""The structured reports: of an image, of a visit, and the one that withdraws others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import highdicom as hd
from pydicom import Dataset

from fas_monai.deploy import codes, documents
from fas_monai.deploy.codes import local_code
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.referrals import WITHDRAWN, VisitAnswer
from fas_monai.deploy.schema import DeployedModel, LedgerImage, Report, derived_uid
from fas_monai.tables.tasks import decision_column


def _first_group(
    uid: str, instance: Instance, exported: ExportedModel, images: Sequence[Dataset], notes: Sequence[str]
) -> Any:
    """The decision on a referral and the predicted grade or class, where the model has these."""
    model, tracking, answers = exported.description.for_groups([instance.group]), derived_uid(uid, "finding"), []
    notes = documents.remarks(model, after=notes)
    if (agreement := exported.task.agreement) and instance.logits is not None:
        predicted = exported.rule.of_group(instance.group).columns(instance.logits[None])[agreement.predicted][0]
        question = agreement.predicted.replace("_", " ").capitalize()
        answers = [(local_code(question), local_code(f"{'Grade ' * agreement.ordered}{predicted}"))]
    if not model.has_referral:
        return documents.eye_group(model, tracking, "Image", instance.eye, images, notes, answers)
    result = instance.decision, instance.probability
    return documents.result_group(model, tracking, instance.eye, *result, images, notes, answers)


def _output_groups(uid: str, instance: Instance, exported: ExportedModel, images: Sequence[Dataset]) -> Iterator[Any]:
    """One for each output that the first group does not state. It has a decision if `results.csv` has one."""
    if instance.logits is None:
        return
    rule = exported.rule.of_group(instance.group)
    task, columns = exported.task, rule.columns(instance.logits[None])
    # With --refer, two views share the main output. The finding's comes later, so its decision is the one kept.
    decisions = {view.output: columns[name][0] for view in task.views if (name := decision_column(view)) in columns}
    for output, probability in enumerate(task.probabilities(instance.logits)):
        if task.has_referral and not task.refer and output == task.main_view.output:
            continue
        question = local_code(task.output_names[output])
        threshold = rule.thresholds[output] if output in decisions else None
        answers = [(question, codes.DECISIONS[int(decisions[output])])] if output in decisions else []
        numbers, tracking = documents.measured(probability, threshold), derived_uid(uid, "output", output)
        yield documents.eye_group(
            exported.description, tracking, question.meaning, instance.eye, images, (), answers, measurements=numbers
        )


def image_report(
    report: Report, instance: Instance, exported: ExportedModel, predecessors: Sequence[Report], notes: Sequence[str]
) -> bytes:
    assert instance.header
    instance.header.decode()  # Only for a header from a file: a name that is text already would turn into Latin-1.
    header, model, uid = documents.completed(instance.header), exported.description, report.uid
    images = sorted(instance.headers, key=lambda image: image is not header)
    if instance.ungradable:
        retake = f"The image could not be assessed, since {instance.ungradable}. It needs a retake."
        notes, tracking = documents.remarks(model, [retake], notes), derived_uid(uid, "finding")
        groups = [documents.result_group(model, tracking, instance.eye, None, None, images, notes, [codes.UNUSABLE])]
    else:
        groups = [
            documents.with_b_scan(_first_group(uid, instance, exported, images, notes), instance.volume),
            *_output_groups(uid, instance, exported, images),
        ]
    number = max(number, 1) if isinstance(number := header.get("InstanceNumber"), int) else 1
    return documents.structured_report(report, model, number, groups, images, predecessors)


def cite(images: Sequence[LedgerImage]) -> list[Dataset]:
    citable = {image.uid: image for image in images if image.is_citable}.values()
    return [documents.reference(image.study, image.series, image.uid, image.sop_class) for image in citable]


def _recommendation(
    report: Report, model: DeployedModel, referral: str, images: Sequence[Dataset], notes: list[str]
) -> Any:
    evaluation = hd.sr.QualitativeEvaluation(codes.RECOMMENDATION, codes.REFERRALS[referral])
    tracking = derived_uid(report.series, "referral")
    return documents.group(model, tracking, "Referral", images, notes, qualitative_evaluations=[evaluation])


def visit_report(report: Report, number: int, answer: VisitAnswer, predecessors: Sequence[Report]) -> bytes:
    """A group with the referral, which cites every image, and then one for each eye, or for the study."""
    model, images = answer.model, cite(answer.images)
    notes = documents.remarks(model, [*answer.advice, *answer.notes])
    groups = [_recommendation(report, model, answer.referral, images, notes)]
    for index, eye in enumerate((*answer.eyes, *answer.others) if answer.images else ()):
        notes = [f"This {'eye' if model.has_eyes else 'study'} has no result: {eye.reason}."] * bool(eye.reason)
        quality = [codes.UNUSABLE] * (bool(eye.images) and all(image.decision is None for image in eye.images))
        result, tracking = (eye.decision, eye.probability), derived_uid(report.uid, index)
        group = documents.result_group(model, tracking, eye.side, *result, cite(eye.images), notes, quality)
        groups.append(documents.with_b_scan(group, answer.deciding_volume(eye)))
    return documents.structured_report(report, model, number, groups, images, predecessors, answer.header)


def image_withdrawal(
    report: Report, model: DeployedModel, header: Mapping[str, str], predecessors: Sequence[Report], reason: str
) -> bytes:
    notes = [*model.notes, f"The earlier report of an image is withdrawn, since {reason}.", documents.RESEARCH]
    groups = [_recommendation(report, model, WITHDRAWN, [], notes)]
    return documents.structured_report(report, model, 1, groups, [], predecessors, header)
