"""From the decisions on images to those on eyes and patients. The worst image decides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fas_monai.core.eye_words import SIDES
from fas_monai.tables.units import Units

ANSWERS = {1.0: "refer", 0.0: "no referral"}


class Judgement(NamedTuple):
    """A decision for each patient, and for each of their eyes. It is NaN where a retake is needed."""

    patient: np.ndarray
    eyes: list[np.ndarray]


def answer_of(decision: float) -> str:
    return ANSWERS.get(decision, "retake")


def judge_eyes(eye: np.ndarray, decision: np.ndarray, fields: int | None = None, eyes: int = 0) -> np.ndarray:
    """A decision for each eye. `eye` has each image's as a code from 0, and there are at least `eyes` of them.

    An eye is negative only with `fields` gradable images. Without `fields` it takes one, or two if the eye also has
    an image without a result, since that may have shown the field with the disease.
    """
    positive, gradable, failed = (
        np.bincount(eye[images], minlength=max(eyes, eye.max(initial=-1) + 1))
        for images in (decision == 1, ~np.isnan(decision), np.isnan(decision))
    )
    return np.select([positive > 0, gradable >= (fields or 1 + (failed > 0))], [1.0, 0.0], np.nan)


def judge(
    patient: np.ndarray, side: np.ndarray, decision: np.ndarray, fields: int | None = None, sides: Sequence[str] = SIDES
) -> Judgement:
    """A patient is referred if any image is positive, is cleared if both eyes are negative, and else needs a retake.

    Args:
        patient: each image's, as a code from 0.
        side: each image's `left` or `right`. An image with any other text can refer, and clears no eye.
        decision: each image's. An image that is ungradable or refused has NaN.
        fields: how many gradable images clear an eye.
        sides: those that must all be negative. A kind of image without eyes has just one.

    >>> judge(np.array([0, 0, 1, 2]), np.array(["left", "right", "left", ""]), np.array([0.0, 0, 0, 1])).patient
    array([ 0., nan,  1.])
    """
    patients = int(patient.max(initial=-1)) + 1
    eyes = [judge_eyes(patient[side == name], decision[side == name], fields, patients) for name in sides]
    is_referred = np.bincount(patient[decision == 1], minlength=patients) > 0
    return Judgement(np.where(is_referred, 1.0, np.max(eyes, axis=0)), eyes)


def judge_units(units: Units, decision: np.ndarray) -> np.ndarray:
    """A decision for each image, eye or patient. Where the table names no eyes, a patient is judged as one eye."""
    if units.unit == "image":
        return decision
    if units.unit == "eye" or units.eye_column is None:
        return judge_eyes(units.codes, decision, units.fields)
    return judge(units.codes, units.left_or_right, decision, units.fields).patient


def needs_retake(units: Units, score: np.ndarray) -> np.ndarray:
    """Which units no threshold could clear, for want of gradable images. `score` is NaN for an image without one."""
    return np.isnan(judge_units(units, np.where(np.isnan(score), np.nan, 0.0)))
