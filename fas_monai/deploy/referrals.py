"""One answer for each visit, which is one patient's images in one study, and `referrals.csv`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pandas as pd

from fas_monai.deploy.edited import read_edited
from fas_monai.deploy.ledger import Image
from fas_monai.tables.writing import write_csv

COLUMNS = ("patient_id", "study_uid", "date", "left", "right", "referral", "note")


class Eye(NamedTuple):
    """`state` is positive, negative, ungradable or missing, and rests on `images`."""

    side: str
    state: str
    probability: float | None
    images: Sequence[Image]


class Answer(NamedTuple):
    """`others` has an entry for each gradable scan that is not of one known eye."""

    referral: str
    left: Eye
    right: Eye
    others: list[Eye]
    images: Sequence[Image]
    notes: list[str]

    @property
    def date(self) -> str:
        return min(filter(None, (image.date for image in self.images)), default="")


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


def answer_for(images: Sequence[Image], threshold: float) -> Answer:
    """An eye's probability is the mean of its gradable images'. An image of an unknown eye can refer, and no more."""
    images, loose = sorted(images, key=lambda image: image.uid), defaultdict(list)
    left, right = (_eye(side, [own for own in images if own.eye == side], threshold) for side in ("left", "right"))
    for image in images:
        if image.eye not in ("left", "right") and image.probability is not None:
            loose[image.scan].append(image)
    others = [_eye(scan[0].eye, scan, threshold) for scan in loose.values()]
    is_positive = any(eye.state == "positive" for eye in (left, right, *others))
    referral = "refer" if is_positive else "no referral" if left.state == right.state == "negative" else "retake"
    notes = [
        f"The {eye.side} eye has a positive image, and its mean is negative."
        for eye in (left, right)
        if eye.state == "negative" and max(_scores(eye.images)) >= threshold
    ]
    if others:
        positives = sum(eye.state == "positive" for eye in others)
        notes.append(f"Images that are not of one known eye: {len(others)}, of which positive: {positives}.")
    if refused := len({image.scan for image in images if image.status == "refused"}):
        notes.append(f"Images that were refused: {refused}.")
    return Answer(referral, left, right, others, images, notes)


def cells_of(patient: str, study: str, answer: Answer, notes: Sequence[str]) -> list[str]:
    return [patient, study, answer.date, answer.left.state, answer.right.state, answer.referral, " ".join(notes)]


def write_referrals(answers: Sequence[Sequence[str]], path: Path) -> None:
    """A row for each visit, with its latest answer. Columns and rows that a user has added stay."""
    rows = pd.DataFrame(answers, columns=COLUMNS, dtype=object)
    if path.exists():
        table, patients = read_edited(path, COLUMNS, COLUMNS[:2]), Counter(rows["study_uid"])

        def keys(patient: pd.Series, study: pd.Series) -> list[str]:
            # A spreadsheet changes ids that look like numbers, so the id counts only where the study has several.
            return [f"{uid} {own * (patients[uid] > 1)}" for own, uid in zip(patient, study, strict=True)]

        rows.index = keys(rows["patient_id"], rows["study_uid"])
        kept = table.frame.astype(object).set_axis(keys(table.column("patient_id"), table.column("study_uid")))
        is_ours = kept.index.isin(rows.index)
        kept.loc[is_ours, list(COLUMNS)] = rows.loc[kept.index[is_ours]].to_numpy()
        rows = pd.concat([kept, rows[~rows.index.isin(kept.index)]])
    write_csv(rows, path)
