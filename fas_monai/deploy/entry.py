"""How an image enters the ledger: as a new one, a repeat, a correction, or other pixels under a known UID.

Only the same pixels under the same SOP Instance UID are the same image. Nothing else withdraws a result.

    What comes under a known UID               What happens
    The same image                             Nothing
    The same, with another eye, name or date   It and its visit get new reports, which name the earlier ones
    The same, with another patient or study    It moves to that visit, and its earlier report is withdrawn
    Other pixels in another visit              They count for that visit, and the earlier visit does not change
    Other pixels in the same visit             They can cause a referral or a retake, and clear no eye
    A damaged or blank file in the same visit  It is refused, and the earlier result stands

A copy that was compressed again with loss has other pixels.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from fas_monai.core.files import digest
from fas_monai.deploy.grouping import regroup
from fas_monai.deploy.instances import Instance, identity_of
from fas_monai.deploy.ledger import Ledger
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.origin import on_one_line, text_of, visit_header
from fas_monai.deploy.report import image_report, image_withdrawal
from fas_monai.deploy.schema import DeployedModel, LedgerImage, Report, derived_uid

_UID_REUSED = "An earlier image with other pixels or of another visit has the same SOP Instance UID: check the camera."
_MOVED_OUT = "An image of this visit has come again as that of another {}, and no longer counts here."
_MOVED_IN = "An image of this visit first came as that of another {}."
_COMPARED = ("study", "patient", "known_by", "series", "eye", "status", "decision", "basis", "model")


def _images(instance: Instance, exported: ExportedModel) -> dict[str, LedgerImage]:
    """The ledger's entry for each SOP instance of the image, by UID, still without a report and a visit."""
    assert instance.header
    model = exported.description
    return {
        (uid := text_of(header, "SOPInstanceUID")): LedgerImage(
            uid=uid,
            sop_class=text_of(header, "SOPClassUID"),
            series=text_of(header, "SeriesInstanceUID"),
            scan=digest((instance.sop_instance_uid or instance.file, instance.checksum))[:32],
            eye=instance.eye,
            status=instance.verdict.status,
            probability=None if instance.logits is None else exported.probability(instance.logits),
            report="",
            features=instance.features,
            pixels=instance.checksums.get(uid),
            basis=model.uid(instance.identity + instance.variant + instance.group) if instance.identity else "",
            header=json.dumps(visit_header(instance.header)),
            model=model.key,
            decision=instance.decision,
            reason=on_one_line(instance.verdict.reason),
            field=instance.retinal_field,
            content=instance.content,
            **instance.origin._asdict(),
        )
        for header in instance.headers
    }


def _is_of_format_1(image: LedgerImage) -> bool:
    return bool(image.report) and image.pixels is None


def _has_pixels_of(instance: Instance, image: LedgerImage, model: DeployedModel) -> bool:
    if not _is_of_format_1(image):
        return image.pixels is not None and image.pixels == instance.checksums.get(image.uid)
    # No checksum was kept, but the report's UID follows from it.
    names = ([patient, image.study, image.uid] for patient in (image.patient, image.patient or "None"))
    return any(model.uid(identity_of(who, image.eye, instance.checksum)) == image.report for who in names)


def _repeats(new: LedgerImage, old: LedgerImage) -> bool:
    if any(getattr(new, name) != getattr(old, name) for name in _COMPARED):
        return False
    if _is_of_format_1(old):  # Its header is its report's, which lacks the values that broke the standard.
        return bool(json.loads(old.header).items() <= json.loads(new.header).items())
    return (new.header, new.date) == (old.header, old.date)


def _earlier(
    ledger: Ledger,
    instance: Instance,
    new: LedgerImage,
    same_uid: Sequence[LedgerImage],
    models: Mapping[str, DeployedModel],
) -> list[LedgerImage]:
    """The ledger's earlier entries of this image. Those of other studies count only if it was judged by its pixels."""
    others = {old.scan for old in same_uid if not _has_pixels_of(instance, old, models[old.model])}
    same = [old for old in same_uid if old.scan not in others]
    for scan, old in {old.scan: old for old in same if old.report}.items():
        if {part.uid for part in ledger.images_of(old.visit) if part.scan == scan} > set(instance.checksums):
            instance.withhold("it is a part of a volume that has its result")
    # Where either file's pixels could not be read, it is taken for a damaged copy of the other.
    return [
        old
        for old in same_uid
        if (old in same and instance.identity)
        or (
            old.has_study_of(new) and (old in same or not instance.checksums or (old.pixels is None and not old.report))
        )
    ]


def _unused_uid(ledger: Ledger, image: LedgerImage) -> str:
    """A report UID that was never used. An archive ignores a UID that it has, even after a later correction."""
    uid = image.basis
    while ledger.reports([uid]):
        uid = derived_uid(uid, image.header)
    return uid


def _withdraw(ledger: Ledger, old: LedgerImage, new: LedgerImage, model: DeployedModel) -> None:
    """Add a report that withdraws the old one, when no new report will replace it in that patient's study."""
    (report,) = ledger.reports([old.report])
    earlier = ledger.lineage(report.lineage)
    reason = "it is now refused" if old.has_study_of(new) else "the image was corrected to another patient or study"
    withdrawal = report._replace(
        uid=derived_uid(report.uid, "withdrawn"), is_due=any(one.was_offered for one in earlier), was_offered=False
    )
    ledger.add_report(withdrawal, image_withdrawal(withdrawal, model, json.loads(old.header), earlier, reason))


def _replace(ledger: Ledger, earlier: Sequence[LedgerImage], images: Sequence[LedgerImage]) -> str:
    """Replace an image's earlier entries with its new ones. Returns the key of its visit."""
    visit = next((old.visit for old in earlier if old.has_study_of(images[0])), "")
    for old in earlier:
        ledger.remove_scan(old)
    for image in images:
        ledger.add_image(image._replace(visit=visit))
    for image in (*earlier, images[0]._replace(visit=visit)):
        regroup(ledger, image)
    for image in (*earlier, *images):
        for duplicate in ledger.images_like(image):
            if duplicate.decision is not None:
                ledger.open_visit(duplicate.visit)
    return ledger.images_named(images[0].uid)[-1].visit


def enter(ledger: Ledger, instance: Instance, exported: ExportedModel, folder: Path) -> None:
    """Enter the image and its report. A new or corrected image gets a `ledger_note`."""
    models, images = ledger.models(), _images(instance, exported)
    same_uid = [old for uid, new in images.items() for old in ledger.images_named(uid) if uid or old.scan == new.scan]
    earlier = _earlier(ledger, instance, next(iter(images.values())), same_uid, models)
    if not instance.identity and any(old.basis for old in earlier):
        instance.notes.append("The image's earlier result stands.")
        return
    images, uid_clashes = _images(instance, exported), [old for old in same_uid if old not in earlier]
    first = next(iter(images.values()))
    is_repeat = len(earlier) == len(images) and all(_repeats(images[old.uid], old) for old in earlier)
    moved = [old for old in earlier if not old.has_study_of(first)]
    remarks = [_UID_REUSED] * any(old.uid for old in uid_clashes)
    remarks += ["It came before as the image of another patient or study."] * bool(moved)
    replaced = {} if is_repeat else {old.report: old for old in earlier if old.report}
    uid = earlier[0].report if is_repeat else _unused_uid(ledger, first) if instance.has_result else ""
    succeeded = ledger.reports(name for name, old in replaced.items() if uid and old not in moved)
    if uid and not ledger.has_file(uid, folder):
        series = exported.description.uid(first.patient, first.study, first.series)
        lineages = [old.lineage for old in (ledger.reports([uid]) if is_repeat else succeeded)]
        report = Report(uid, first.study, series, "image", first.uid, lineages[0] if lineages else uid)
        predecessors = [old for old in ledger.lineage(*lineages) if old.uid != uid]
        with instance.refusing("no report can be made from its header"):
            content = image_report(report, instance, exported, predecessors, [*instance.notes, *remarks])
        if instance.refusal:
            instance.withhold(instance.refusal)
            return enter(ledger, instance, exported, folder)
        ledger.add_report(report, content)
        if exported.rule.by:
            ledger.add_threshold(uid, instance.group, exported.rule.of_group(instance.group).threshold)
    images = {name: image._replace(report=uid, scan=uid or image.scan) for name, image in images.items()}
    if is_repeat:  # It keeps its position in the ledger, since the last image to change gives a visit its header.
        for old in earlier:
            ledger.update_image(old, images[old.uid]._replace(is_doubted=old.is_doubted, visit=old.visit))
        regroup(ledger, earlier[0])
    else:
        for old in replaced.values():
            if not uid or old in moved:
                _withdraw(ledger, old, first, models[old.model])
        ledger.supersede(ledger.reports(replaced))
        is_doubted = any(old.has_study_of(first) and old.basis and not old.is_doubted for old in uid_clashes)
        visit = _replace(ledger, earlier, [image._replace(is_doubted=is_doubted) for image in images.values()])
        for old in (old for old in moved if old.visit != visit):
            other = "study" if old.has_patient_of(first) else "patient"
            ledger.note(old.visit, _MOVED_OUT.format(other))
            ledger.note(visit, _MOVED_IN.format(other))
        if _UID_REUSED in remarks:
            ledger.note(visit, _UID_REUSED)
        instance.ledger_note = " ".join([*remarks, *(f"This replaces the report {name}." for name in replaced)])
    if instance.thumbnail and uid:
        ledger.add_thumbnail(uid, instance.thumbnail)
    if instance.volume and uid:
        ledger.add_volume(uid, instance.volume)
