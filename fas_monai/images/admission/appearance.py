"""What a model's training images look like, and the limits that follow for other images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fas_monai.images.admission.examination import ImageMeasurements

COLOURS = ("red", "green", "blue")
_RARE, _ENOUGH = 0.02, 20
_SMALLEST_WITH_VESSELS = 128


def _is_common(count: int, total: int) -> bool:
    """A stray image must not widen what the model takes, and a small site must."""
    return count >= min(_RARE * total, _ENOUGH)


def _quartiles(family: Sequence[ImageMeasurements]) -> dict[str, list[float]]:
    names = sorted({name for image in family for name in image.measures})
    columns = {name: [image.measures[name] for image in family if name in image.measures] for name in names}
    return {name: np.quantile(column, [0.25, 0.75]).round(5).tolist() for name, column in columns.items()}


def _common_values(values: Sequence[bool]) -> list[bool]:
    return [value for value in (False, True) if _is_common(values.count(value), len(values))]


def common_modalities(images: Sequence[ImageMeasurements]) -> list[str]:
    counts = Counter(image.modality for image in images if image.modality)
    return sorted(name for name, count in counts.items() if _is_common(count, counts.total()))


def describe(images: Sequence[ImageMeasurements], has_detector: bool = False) -> dict[str, Any]:
    """The sizes and colours of training images, and the quartiles of their measures. No image can be told from it.

    `has_detector` is for a model that gets an outlier detector. Any other has the tests of `admission.scene`.
    """
    images = [image for image in images if not image.problem]
    if not images:
        return {}
    families = {name: [image for image in images if image.family == name] for name in ("colour", "grey")}
    families = {name: members for name, members in families.items() if _is_common(len(members), len(images))}
    shares = [[image.measures[name] for name in COLOURS] for image in families.get("colour", ())]
    smallest, largest = np.quantile([image.shape for image in images], [0.01, 0.99], axis=0, method="nearest").tolist()
    fields = {
        "round_field": _common_values([bool(image.measures.get("round")) for image in images]),
        "wide_field": _common_values([bool(image.wide_field) for image in images]),
    }
    return (fields if has_detector else {}) | {
        "smallest": smallest,
        "largest": largest,
        "has_grey": "grey" in families,
        "has_angiograms": _is_common(sum(image.angiogram for image in images), len(images)),
        "colours": np.quantile(shares, [0.005, 0.995], axis=0).round(2).tolist() if shares else None,
        "quartiles": {name: _quartiles(members) for name, members in families.items()},
        **({"modalities": modalities} if (modalities := common_modalities(images)) else {}),
    }


def has_scene_tests(appearance: dict[str, Any]) -> bool:
    return "round_field" not in appearance


@dataclass(frozen=True)
class FundusLimits:
    """The limits of gradability. The defaults fit colour photographs, and are relaxed for a model's training images."""

    side: float = 0
    field: float = 0.55
    levels: float = 20
    clipped: float = 0.2
    shadow: float = 0.5
    detail: float = 0.002
    sharpness: float = 0.3
    noise: float = 1.5
    grain: float = 1.28
    streaks: float = 0.36
    saturation: float = 0.12
    hues: float = 0.017
    patchiness: float = 0.24
    needs_vessels: bool = True

    @classmethod
    def of(cls, appearance: dict[str, Any], family: str) -> "FundusLimits":
        if quartiles := appearance.get("quartiles", {}).get(family):
            return cls()._relaxed(quartiles) if "detail" in quartiles else cls()
        # A model without quartiles is known by its images' size alone.
        limits = cls(side=max(appearance.get("smallest", [0])))
        if max(appearance.get("largest", [np.inf])) < _SMALLEST_WITH_VESSELS:
            return replace(limits, needs_vessels=False, hues=0, streaks=1, noise=np.inf)
        return limits

    def _relaxed(self, quartiles: dict[str, list[float]]) -> "FundusLimits":
        low, high = ({name: ends[end] for name, ends in quartiles.items()} for end in (0, 1))
        return replace(
            self,
            side=low["side"],
            field=min(self.field, 0.6 * low["field"]),
            levels=min(self.levels, 0.4 * low["levels"]),
            clipped=max(self.clipped, 2 * high["clipped"]),
            detail=float(np.clip(self.detail, 0.15 * low["detail"], 0.4 * low["detail"])),
            sharpness=min(self.sharpness, 0.6 * low["sharpness"]),
            noise=max(self.noise, 1.4 * high["sharpness"]),
            saturation=min(self.saturation, 0.6 * low.get("saturation", 0)),
            hues=min(self.hues, 0.5 * low.get("patchiness", 0)),
            shadow=max(self.shadow, 1.5 * high["shadow"]),
            grain=max(self.grain, 1.3 * high["grain"]),
            streaks=max(self.streaks, 2 * high["streaks"]),
            patchiness=max(self.patchiness, 2.5 * high.get("patchiness", 0)),
            needs_vessels=low["vessels"] > 0.0015,
        )
