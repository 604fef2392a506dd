"""One answer for each visit, which is one patient's images in one study, and `referrals.csv`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from fas_monai.deploy.edited import read_edited
from fas_monai.deploy.ledger import Image, VisitKey
from fas_monai.tables.writing import write_csv

COLUMNS = ("patient_id", "study_uid", "date", "left", "right", "referral", "note", "known_by", "visit_key")
_COMPARED = {"PatientName": "name", "PatientBirthDate": "birth date", "StudyDate": "study date"}


class Eye(NamedTuple):
    """`state` is positive, negative, ungradable or missing, and rests on `images`."""

    side: str
    state: str
    probability: float | None
    images: Sequence[Image]


class Answer(NamedTuple):
    """`others` has an entry for each gradable scan that stands for no eye.

    `date` and `header` are those of the last image to come or to be corrected.
    """

    referral: str
    left: Eye
    right: Eye
    others: list[Eye]
    images: Sequence[Image]
    notes: list[str]
    date: str
    header: dict[str, str]


def _scores(images: Sequence[Image]) -> list[float]:
    """A volume counts once, however many files hold it."""
    return list({image.scan: image.probability for image in images if image.probability is not None}.values())


def _eye(side: str, images: Sequence[Image], threshold: float) -> Eye:
    if not (scores := _scores(images)):
        return Eye(side, "ungradable" if images else "missing", None, images)
    # Rounding must not take the mean of equal scores below them, and so below the threshold.
    mean = min(max(fmean(scores), min(scores)), max(scores))
    gradable = [image for image in images if image.probability is not None]
    return Eye(side, "positive" if mean >= threshold else "negative", mean, gradable)


def _disagreements(headers: Sequence[dict[str, str]]) -> list[str]:
    return [
        f"Its images differ in the {name}, and that of the last to come or to be corrected holds."
        for keyword, name in _COMPARED.items()
        if len({header[keyword].rstrip("^= ") for header in headers if keyword in header}) > 1
    ]


def answer_for(images: Sequence[Image], threshold: float) -> Answer:
    """An eye's probability is the mean of its gradable images'. `images` are in the order in which they came.

    An image of an unknown eye can refer, and no more. So can a doubted one, which needs a retake if it has no score.
    """
    trusted = [image for image in images if not image.is_doubted] or images
    date = next(filter(None, (image.date for image in reversed(trusted))), "")
    headers = [json.loads(image.header) for image in trusted]
    images, loose = sorted(images, key=lambda image: (image.uid, image.scan)), defaultdict(list)
    left, right = (
        _eye(side, [own for own in images if own.eye == side and not own.is_doubted], threshold)
        for side in ("left", "right")
    )
    for image in images:
        if (image.is_doubted or image.eye not in ("left", "right")) and image.probability is not None:
            loose[image.scan].append(image)
    others = [_eye(scan[0].eye, scan, threshold) for scan in loose.values()]
    is_positive = any(eye.state == "positive" for eye in (left, right, *others))
    is_in_doubt = any(image.is_doubted and image.probability is None for image in images)
    is_negative = left.state == right.state == "negative" and not is_in_doubt
    referral = "refer" if is_positive else "no referral" if is_negative else "retake"
    notes = [
        f"The {eye.side} eye has a positive image, and its mean is negative."
        for eye in (left, right)
        if eye.state == "negative" and max(_scores(eye.images)) >= threshold
    ]
    for is_doubted, kind in enumerate(("are not of one known eye", "have the UID of an earlier one and other pixels")):
        if states := [eye.state for eye in others if eye.images[0].is_doubted == is_doubted]:
            notes.append(f"Images that {kind}: {len(states)}, of which positive: {states.count('positive')}.")
    if refused := len({image.scan for image in images if image.status == "refused"}):
        notes.append(f"Images that were refused: {refused}.")
    notes += _disagreements(headers)
    return Answer(referral, left, right, others, images, notes, date, headers[-1] if headers else {})


def cells_of(visit: VisitKey, answer: Answer, notes: Sequence[str]) -> list[str]:
    result = answer.date, answer.left.state, answer.right.state, answer.referral, " ".join(notes)
    return [visit.patient, visit.study, *result, visit.known_by, visit.name]


def write_referrals(answers: Sequence[Sequence[str]], path: Path) -> None:
    """A row for each visit, with its latest answer. Columns and rows that a user has added stay."""
    rows = pd.DataFrame(answers, columns=COLUMNS, dtype=object).set_index("visit_key", drop=False)
    if path.exists():
        # A spreadsheet changes ids that look like numbers or dates, so a row is known by its key alone.
        kept = read_edited(path, COLUMNS, ["visit_key"]).frame.astype(object).set_index("visit_key", drop=False)
        is_ours = kept.index.isin(rows.index)
        kept.loc[is_ours, list(COLUMNS)] = rows.loc[kept.index[is_ours]].to_numpy()
        rows = pd.concat([kept, rows[~rows.index.isin(kept.index)]])
    write_csv(rows, path)
