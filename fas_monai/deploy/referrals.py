"""One answer for each visit, by the model's rule and by what only a deployment knows of its images."""

import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fas_monai.core.eye_words import NO_EYE, SIDES
from fas_monai.deploy.ledger import Ledger
from fas_monai.deploy.schema import DeployedModel, LedgerImage, Visit, VolumeResult
from fas_monai.runs.decisions.visits import answer_of, judge
from fas_monai.runs.group_thresholds import GROUP_COLUMN
from fas_monai.runs.threshold_basis import TOO_FEW_B_SCANS

WITHDRAWN = "withdrawn"
_COMPARED = {"PatientName": "name", "PatientBirthDate": "birth date", "StudyDate": "study date"}
_UNTRUSTED = "has the UID of an earlier one and other pixels"
_IF_RETAKE_FAILS = "If that gives no result either, refer the patient to {}."


class Eye(NamedTuple):
    """`state` is positive, negative, ungradable or missing. `probability` is the highest of the images that count.

    For a kind of image without eyes, one of these stands for the whole study.
    """

    side: str
    state: str
    probability: float | None
    images: Sequence[LedgerImage]
    reason: str = ""

    @property
    def name(self) -> str:
        return "study" if self.side == NO_EYE else f"{self.side} eye"

    @property
    def decision(self) -> int | None:
        return {"positive": 1, "negative": 0}.get(self.state)


class VisitAnswer(NamedTuple):
    """`eyes` has an entry for each of the model's `sides`, and `others` for each gradable scan that stands for none.

    `advice` says what a retake needs.

    `date` and `header` are those of the last image to come or to be corrected. `volumes` has, by its `scan`, each one
    that was scored by its B-scans.
    """

    referral: str
    model: DeployedModel
    eyes: list[Eye]
    others: list[Eye]
    images: Sequence[LedgerImage]
    advice: list[str]
    notes: list[str]
    date: str = ""
    header: Mapping[str, str] = {}
    volumes: Mapping[str, VolumeResult] = {}

    def deciding_volume(self, eye: Eye) -> VolumeResult | None:
        """The eye's worst image, if that is a volume and the eye has a result."""
        if eye.decision is None:
            return None
        return self.volumes.get(max(eye.images, key=lambda image: (image.decision, image.probability)).scan)


def _conflict(image: LedgerImage, duplicates: Sequence[LedgerImage]) -> str:
    """Why an image cannot be trusted to show its eye, or an empty string. `duplicates` have the same pixels."""
    if not all(map(image.has_patient_of, duplicates)):
        return "has the same pixels as one of another patient"
    if image.eye in SIDES and {duplicate.eye for duplicate in duplicates} >= set(SIDES):
        return "has the same pixels as one of the other eye"
    return ""


def scans_of(images: Sequence[LedgerImage]) -> list[LedgerImage]:
    """One entry for each photograph or volume, however many files hold it."""
    return list({(image.study, image.scan): image for image in images}.values())


def _worst_of_each(images: Sequence[LedgerImage], attribute: str) -> list[LedgerImage]:
    ordered = sorted(images, key=lambda image: (image.decision, image.probability))
    kinds: dict[Hashable, LedgerImage] = {
        getattr(image, attribute) or index: image for index, image in enumerate(ordered)
    }
    return list(kinds.values())


def _distinct(scans: Sequence[LedgerImage]) -> tuple[list[LedgerImage], list[LedgerImage]]:
    """One eye's gradable images, with one for each field, and those that failed and whose field was not taken again."""
    gradable = [scan for scan in scans if scan.decision is not None]
    seen = {scan.field for scan in gradable} - {""}
    failed = [scan for scan in scans if scan.decision is None and scan.field not in seen]
    if gradable:  # A single B-scan beside a volume was seen, and has hidden nothing.
        failed = [scan for scan in failed if scan.reason != TOO_FEW_B_SCANS]
    return _worst_of_each(_worst_of_each(gradable, "pixels"), "field"), failed


def _why_undecided(
    gradable: Sequence[LedgerImage], failed: Sequence[LedgerImage], left_out: Collection[str], model: DeployedModel
) -> str:
    reasons = [
        f"an image{f' of the field {scan.field!r}' * bool(scan.field)} "
        + ("was refused" if scan.status == "refused" else "is ungradable")
        + f" ({scan.reason})" * bool(scan.reason)
        for scan in failed
    ]
    reasons += (f"an image {reason}" for reason in left_out)
    if gradable and len(gradable) < (model.fields or 0):
        share = f"{len(gradable)} of the {model.fields}"
        has = f"gradable images of {share} fields" if model.has_eyes else f"{share} gradable images"
        reasons.append(f"it has {has} that are needed")
    return ", and ".join(sorted(set(reasons))) or "the visit has no image of it"


def _by_one_model(images: Sequence[LedgerImage], model: DeployedModel, conflicts: Mapping[str, str]) -> VisitAnswer:
    """The visit's answer from one model's results.

    An image in doubt can cause a referral, but cannot make an eye negative. Other models' images are ignored.
    """
    scans = scans_of(images)
    by_other_model = {scan.scan for scan in scans if scan.decision is not None and scan.model != model.key}
    doubts = {scan.scan: _UNTRUSTED for scan in scans if scan.is_doubted} | dict(conflicts)
    left_out = doubts | dict.fromkeys(by_other_model, "was scored by another model")
    unassigned = [s for s in scans if (s.scan in doubts or s.eye not in model.sides) and s.scan not in by_other_model]
    counted = {side: _distinct([s for s in scans if s.eye == side and s.scan not in left_out]) for side in model.sides}
    judged = [("", scan.decision) for scan in unassigned]
    for side, (gradable, failed) in counted.items():
        lacks_field = any(scan.field for scan in failed)
        judged += [(side, scan.decision) for scan in (*gradable, *failed) if scan.decision or not lacks_field]
    sides, decisions = zip(("", None), *judged, strict=True)  # The placeholder lets a visit have no images.
    found = judge(np.zeros(len(sides), int), np.array(sides), np.array(decisions, float), model.fields, model.sides)

    eyes = []
    for side, (decision,) in zip(model.sides, found.eyes, strict=True):
        (gradable, failed), all_images = counted[side], [image for image in images if image.eye == side]
        if np.isnan(decision):
            causes = {left_out[image.scan] for image in all_images if image.scan in left_out}
            reason = _why_undecided(gradable, failed, causes, model)
            eyes.append(Eye(side, "ungradable" if all_images else "missing", None, all_images, reason))
        else:
            used = [image for image in all_images if image.decision is not None and image.scan not in left_out]
            highest = max(image.probability or 0 for image in used)
            eyes.append(Eye(side, "positive" if decision else "negative", highest, used))
    others = [
        Eye(s.eye, "positive" if s.decision else "negative", s.probability, [i for i in images if i.scan == s.scan])
        for s in unassigned
        if s.decision is not None
    ]

    referral = answer_of(found.patient[0])
    advice = [f"Take the {eye.name} again: {eye.reason}." for eye in eyes if eye.reason]
    if referral == "no referral" and (unread := [s for s in unassigned if s.is_doubted and s.decision is None]):
        which = next((f"the {eye.name}" for eye in eyes if {s.eye for s in unread} == {eye.side}), "both eyes")
        referral, advice = "retake", [f"Take {which} again: an image {_UNTRUSTED}, and has no result."]
    notes = [f"The {eye.name} has no result: {eye.reason}." for eye in eyes if eye.reason and referral == "refer"]
    kinds = [(doubts.get(s.scan, "is not of one known eye"), s.decision) for s in unassigned if s.decision is not None]
    for kind in dict(kinds):
        of_kind = [decision for name, decision in kinds if name == kind]
        plural = kind.replace("has ", "have ").replace("is ", "are ")
        notes.append(f"Images that {plural}: {len(of_kind)}, of which positive: {sum(of_kind)}.")
    notes += [f"Images that another model scored, which do not count: {len(by_other_model)}."] * bool(by_other_model)
    advice = [*advice, _IF_RETAKE_FAILS.format(model.specialist)] if referral == "retake" else []
    return VisitAnswer(referral, model, eyes, others, images, advice, notes)


def _trusted(images: Sequence[LedgerImage]) -> Sequence[LedgerImage]:
    return [image for image in images if not image.is_doubted] or images


def date_of(images: Sequence[LedgerImage]) -> str:
    return next(filter(None, (image.date for image in reversed(_trusted(images)))), "")


def _disagreements(headers: Sequence[dict[str, str]]) -> list[str]:
    return [
        f"Its images differ in the {name}, and that of the last to come or to be corrected holds."
        for keyword, name in _COMPARED.items()
        if len({header[keyword].rstrip("^= ") for header in headers if keyword in header}) > 1
    ]


def answer_for(
    visit: Visit, images: Sequence[LedgerImage], models: Mapping[str, DeployedModel], conflicts: Mapping[str, str]
) -> VisitAnswer:
    """`images` are in the order in which they came, and `conflicts` says of a scan whose pixels it shares.

    Where several models scored the images, one answers from its images alone: the latest that refers, or else the
    latest. An earlier model clears nobody, since the image that it found positive may have been scored again.
    """
    trusted = _trusted(images)
    headers = [json.loads(image.header) for image in trusted]
    filed = [image for image in trusted if image.study == visit.study] or [i for i in images if i.study == visit.study]
    issuer = {"IssuerOfPatientID": visit.known_by} if visit.patient and visit.known_by else {}
    header = json.loads(filed[-1].header) | issuer
    ordered = sorted(images, key=lambda image: (image.uid, image.scan))
    answers = [_by_one_model(ordered, models[key], conflicts) for key in dict.fromkeys(i.model for i in images[::-1])]
    answer = next((candidate for candidate in answers if candidate.referral == "refer"), answers[0])
    refused = len({image.scan for image in images if image.status == "refused"})
    studies = len({image.study for image in images})
    notes = [*filter(None, [visit.notes]), *answer.notes, *[f"Images that were refused: {refused}."] * bool(refused)]
    notes += [f"It joins {studies} studies of one day and device."] * (studies > 1) + _disagreements(headers)
    return answer._replace(notes=notes, date=date_of(images), header=header)


def _with_volumes(answer: VisitAnswer, ledger: Ledger) -> VisitAnswer:
    answer = answer._replace(volumes=ledger.volumes(image.scan for image in answer.images))
    deciding = [(eye.side, answer.deciding_volume(eye)) for eye in reversed(answer.eyes)]
    notes = [f"In the {side} eye, {volume.sentence}" for side, volume in deciding if volume]
    cautions = sorted({volume.caution for volume in answer.volumes.values()} - {""})
    return answer._replace(notes=[*answer.notes, *cautions, *notes])


def current_answer(
    ledger: Ledger, visit: Visit, images: Sequence[LedgerImage], models: Mapping[str, DeployedModel]
) -> VisitAnswer:
    conflicts = {i.scan: _conflict(i, ledger.images_like(i)) for i in images if i.decision is not None}
    answer = answer_for(visit, images, models, {scan: reason for scan, reason in conflicts.items() if reason})
    answer = answer._replace(model=ledger.as_used(answer.model, images))
    return _with_volumes(answer, ledger) if answer.model.threshold_chosen_on else answer


def cells_of(visit: Visit, answer: VisitAnswer, notes: Sequence[str]) -> dict[str, Any]:
    """A row of `referrals.csv`."""
    return {
        "patient_id": visit.patient,
        "study_uid": visit.study,
        "date": answer.date,
        **{eye.side: eye.state for eye in answer.eyes if eye.side != NO_EYE},
        "referral": answer.referral,
        "note": " ".join(notes),
        "known_by": visit.known_by,
        "visit_key": visit.key,
        "model": answer.model.label,
        "threshold": None if np.isnan(answer.model.threshold) else answer.model.threshold,
        **({GROUP_COLUMN: answer.model.group} if answer.model.threshold_by else {}),
    }
