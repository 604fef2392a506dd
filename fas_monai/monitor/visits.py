"""A deployment's images as a table with a row for each visit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.deploy.ledger import LEDGER, Image, transaction
from fas_monai.deploy.referrals import answer_for
from fas_monai.errors import require_extra
from fas_monai.stats.drift import SKETCH_SIZE, log_odds

UNKNOWN_DEVICE = "unknown device"
FEATURES = [f"feature_{place}" for place in range(SKETCH_SIZE)]


def read_images(folder: Path, format_version: int) -> list[Image]:
    if format_version > 1:
        with transaction(folder / LEDGER) as ledger:
            return list(ledger.images())
    require_extra("deploy", "A folder of release 0.1.0", "highdicom")
    from fas_monai.deploy.migration import stored_reports

    return [image for _, images in stored_reports(folder) for image in images]


def _summary(images: Sequence[Image]) -> dict[str, Any]:
    scans = {image.scan: image for image in images}.values()
    scores = [scan.probability for scan in scans if scan.probability is not None]
    sketches = [np.frombuffer(scan.features, "<f4") for scan in scans if scan.features]
    return {
        "images": len(scans),
        "ungradable": len(scans) - len(scores),
        "score": log_odds(scores).mean() if scores else np.nan,
        **dict(zip(FEATURES, np.mean(sketches, axis=0) if sketches else [np.nan] * SKETCH_SIZE, strict=True)),
    }


def visit_table(images: Iterable[Image], threshold: float) -> pd.DataFrame:
    """Each visit has a row whose `device` is empty, and one for each device that took some of its images.

    `score` and the features are means over those images. `probability` is the highest eye's, or NaN for a retake.
    """
    visits, rows = defaultdict(list), []
    for image in images:
        visits[image.visit].append(image)
    for key, own in visits.items():
        answer, whole = answer_for(own, threshold), _summary(own)
        eyes = [eye.probability for eye in (answer.left, answer.right, *answer.others) if eye.probability is not None]
        devices = sorted({image.device for image in own})
        visit: dict[str, Any] = {**key._asdict(), "key": key.name, "date": answer.date, "referral": answer.referral}
        visit["probability"] = np.nan if answer.referral == "retake" else max(eyes)
        visit["devices"] = " and ".join(device or UNKNOWN_DEVICE for device in devices)
        rows.append(visit | {"device": ""} | whole)
        for device in devices:
            part = whole if len(devices) == 1 else _summary([image for image in own if image.device == device])
            rows.append(visit | {"device": device or UNKNOWN_DEVICE} | part)
    table = pd.DataFrame(rows)
    return table.assign(month=table["date"].str[:7]).sort_values(["date", "study", "patient", "key"], ignore_index=True)
