"""How an image enters the ledger: as a new one, a repeat, a correction, or other pixels under a known UID.

Only the same pixels under the same SOP Instance UID are the same image. Nothing else withdraws a result.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from fas_monai.deploy.documents import derived_uid, model_uid
from fas_monai.deploy.instances import Instance, identity_of
from fas_monai.deploy.ledger import Image, Ledger
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.origin import text_of, visit_header
from fas_monai.deploy.report import image_report
from fas_monai.files import digest

_REUSED = "An earlier image with other pixels or of another visit has the same SOP Instance UID: check the camera."
_LEFT = "An image of this visit has come again as that of another {}, and no longer counts here."
_CAME = "An image of this visit first came as that of another {}."


def _images(instance: Instance, model: ExportedModel) -> dict[str, Image]:
    """As the ledger would hold it, by UID, before it has a report."""
    assert instance.header
    probability = instance.probability
    if instance.logits is not None and not model.task.has_referral:
        probability = model.first_probability(instance.logits)  # For the monitor.
    return {
        (uid := text_of(own, "SOPInstanceUID")): Image(
            uid=uid,
            sop_class=text_of(own, "SOPClassUID"),
            series=text_of(own, "SeriesInstanceUID"),
            scan=digest((instance.sop_instance_uid or instance.file, instance.checksum))[:32],
            eye=instance.eye,
            status=instance.verdict.status,
            probability=probability,
            report="",
            features=instance.features,
            pixels=instance.checksums.get(uid),
            basis=model_uid(model, instance.identity + instance.variant) if instance.identity else "",
            header=json.dumps(visit_header(instance.header)),
            **instance.origin._asdict(),
        )
        for own in instance.headers
    }


def _is_of_format_1(image: Image) -> bool:
    return bool(image.report) and image.pixels is None


def _has_pixels_of(instance: Instance, image: Image, model: ExportedModel) -> bool:
    if not _is_of_format_1(image):
        return image.pixels is not None and image.pixels == instance.checksums.get(image.uid)
    # No checksum was kept, but the report's UID follows from it.
    names = ([patient, image.study, image.uid] for patient in (image.patient, image.patient or "None"))
    return any(model_uid(model, identity_of(who, image.eye, instance.checksum)) == image.report for who in names)


def _repeats(new: Image, old: Image) -> bool:
    if any(getattr(new, name) != getattr(old, name) for name in ("visit", "series", "eye", "status", "basis")):
        return False
    if _is_of_format_1(old):  # Its header is its report's, which lacks the values that broke the standard.
        return bool(json.loads(old.header).items() <= json.loads(new.header).items())
    return (new.header, new.date) == (old.header, old.date)


def _earlier(ledger: Ledger, instance: Instance, namesakes: Sequence[Image], model: ExportedModel) -> list[Image]:
    """The entries of this same image. Those of other visits count only if it was judged by its pixels."""
    visit, others = instance.origin.visit, {own.scan for own in namesakes if not _has_pixels_of(instance, own, model)}
    same = [own for own in namesakes if own.scan not in others]
    for scan, own in {own.scan: own for own in same if own.report}.items():
        if {part.uid for part in ledger.images_of(own.visit) if part.scan == scan} > set(instance.checksums):
            instance.withhold("it is a part of a volume that has its result")
    # Where either file's pixels could not be read, it is taken for a damaged copy of the other.
    return [
        own
        for own in namesakes
        if (own in same and instance.identity)
        or (own.visit == visit and (own in same or not instance.checksums or (own.pixels is None and not own.report)))
    ]


def _free_uid(ledger: Ledger, image: Image) -> str:
    """An archive drops a report whose UID it has, so a corrected one needs a new UID even if it says what one did."""
    uid = image.basis
    while ledger.reports([uid]):
        uid = derived_uid(uid, image.header)
    return uid


def _note_moves(ledger: Ledger, image: Image, earlier: Sequence[Image]) -> None:
    for old in (own for own in earlier if own.visit != image.visit):
        other = "study" if old.visit._replace(study=image.study) == image.visit else "patient"
        ledger.note(old.visit, _LEFT.format(other))
        ledger.note(image.visit, _CAME.format(other))


def enter(ledger: Ledger, instance: Instance, model: ExportedModel, folder: Path) -> int:
    """Enter the image and its report, and give it its `news`. Returns the number of reports that it supersedes."""
    images, visit = _images(instance, model), instance.origin.visit
    namesakes = [old for uid, new in images.items() for old in ledger.images_named(uid) if uid or old.scan == new.scan]
    earlier = _earlier(ledger, instance, namesakes, model)
    if not instance.identity and any(own.basis for own in earlier):
        instance.notes.append("The image's earlier result stands.")
        return 0
    images, rivals = _images(instance, model), [own for own in namesakes if own not in earlier]
    first = next(iter(images.values()))
    is_repeat = len(earlier) == len(images) and all(_repeats(images[own.uid], own) for own in earlier)
    replaced = [] if is_repeat else ledger.reports(own.report for own in earlier)
    news = [_REUSED] * any(own.uid for own in rivals)
    news += ["It came before as the image of another patient or study."] * any(own.visit != visit for own in earlier)
    report = earlier[0].report if is_repeat else _free_uid(ledger, first) if instance.has_result else ""
    if report and not ledger.has_file(report, folder):
        with instance.refusing("no report can be made from its header"):
            made = image_report(report, instance, model, replaced, [*instance.notes, *news])
        if instance.refusal:
            instance.withhold(instance.refusal)
            return enter(ledger, instance, model, folder)
        ledger.add_report(*made)
    images = {uid: image._replace(report=report, scan=report or image.scan) for uid, image in images.items()}
    if is_repeat:  # It keeps its place, since the last image to change gives a visit its header.
        for old in earlier:
            ledger.update_image(old, images[old.uid]._replace(is_doubted=old.is_doubted))
        return 0
    for old in earlier:
        ledger.remove_scan(old)
    is_doubted = any(own.visit == visit and own.basis and not own.is_doubted for own in rivals)
    for image in images.values():
        ledger.add_image(image._replace(is_doubted=is_doubted))
    _note_moves(ledger, first, earlier)
    if _REUSED in news:
        ledger.note(visit, _REUSED)
    for own in replaced:
        ledger.supersede(own)
    instance.news = " ".join([*news, *(f"This replaces the report {own.uid}." for own in replaced)])
    return len(replaced)
