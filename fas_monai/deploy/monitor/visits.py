"""A deployment's images as a table with a row for each visit."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fas_monai.deploy.ledger import Ledger
from fas_monai.deploy.referrals import current_answer, date_of, scans_of
from fas_monai.deploy.schema import DeployedModel, LedgerImage, Visit
from fas_monai.stats.drift import SKETCH_SIZE, log_odds

UNKNOWN_DEVICE = "unknown device"
FEATURES = [f"feature_{index}" for index in range(SKETCH_SIZE)]


class Screening(NamedTuple):
    """A visit with its images, its answer and the model that gave it."""

    visit: Visit
    images: Sequence[LedgerImage]
    referral: str
    model: DeployedModel


def screenings(ledger: Ledger) -> Iterator[Screening]:
    """A visit keeps the answer that it was given. One that is still open has the one that it would get now."""
    models, images_by_visit = ledger.models(), defaultdict(list)
    unanswered = {visit.key for visit in ledger.open_visits()}
    for image in ledger.images():
        images_by_visit[image.visit].append(image)
    for visit in ledger.visits():
        if not (images := images_by_visit.get(visit.key)):
            continue
        if not (model := models[images[-1].model]).has_referral:
            yield Screening(visit, images, "", model)
        elif visit.key in unanswered:
            answer = current_answer(ledger, visit, images, models)
            yield Screening(visit, images, answer.referral, answer.model)
        else:
            yield Screening(visit, images, visit.referral, ledger.as_used(models[visit.model], images))


def _summary(images: Sequence[LedgerImage], model: str) -> dict[str, Any]:
    scans = scans_of(images)
    scores = [scan.probability for scan in scans if scan.probability is not None and scan.model == model]
    sketches = [np.frombuffer(scan.features, "<f4") for scan in scans if scan.features and scan.model == model]
    return {
        "images": len(scans),
        "ungradable": sum(scan.probability is None for scan in scans),
        "score": log_odds(scores).mean() if scores else np.nan,
        "highest": max(scores, default=np.nan),
        **dict(zip(FEATURES, np.mean(sketches, axis=0) if sketches else [np.nan] * SKETCH_SIZE, strict=True)),
    }


def visit_table(screened: Iterable[Screening]) -> pd.DataFrame:
    """Each visit has a row whose `device` is empty, and one for each device that took some of its images.

    `score` and the features are means over those images. `probability` is the highest image's, or NaN for a retake.
    `model` is the model's key, and `weights` is the same for all its thresholds. Visits of one day are in the order of
    their studies' times, or else of their arrival.
    """
    rows = []
    for visit, images, referral, model in screened:
        whole, devices = _summary(images, key := model.key), sorted({image.device for image in images})
        row: dict[str, Any] = {"key": visit.key, "patient": visit.patient, "known_by": visit.known_by}
        row |= {"studies": sorted({image.study for image in images}), "date": date_of(images)}
        row |= {"time": json.loads(images[-1].header).get("StudyTime", "").replace(":", "")}
        row |= {"referral": referral, "model": key, "weights": model.label}
        row["probability"] = np.nan if referral == "retake" else whole["highest"]
        row["devices"] = " and ".join(device or UNKNOWN_DEVICE for device in devices)
        rows.append(row | {"device": ""} | whole)
        for device in devices:
            part = whole if len(devices) == 1 else _summary([i for i in images if i.device == device], key)
            rows.append(row | {"device": device or UNKNOWN_DEVICE} | part)
    table = pd.DataFrame(rows)
    has_times = table["time"].ne("").groupby([table["patient"], table["date"]]).transform("all")
    table = table.assign(month=table["date"].str[:7], time=table["time"].where(has_times, ""))
    return table.sort_values(["date", "time"], kind="stable", ignore_index=True).drop(columns=["highest", "time"])
