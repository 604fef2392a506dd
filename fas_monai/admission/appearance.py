"""What a model's training images look like, and the limits that follow for other images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fas_monai.admission.examination import Signs

COLOURS = ("red", "green", "blue")
_RARE, _ENOUGH = 0.02, 20
_SMALLEST_WITH_VESSELS = 128


def _is_common(count: int, total: int) -> bool:
    """A stray image must not widen what the model takes, and a small site must."""
    return count >= min(_RARE * total, _ENOUGH)


def _quartiles(family: Sequence[Signs]) -> dict[str, list[float]]:
    names = sorted({name for signs in family for name in signs.measures})
    columns = {name: [signs.measures[name] for signs in family if name in signs.measures] for name in names}
    return {name: np.quantile(column, [0.25, 0.75]).round(5).tolist() for name, column in columns.items()}


def describe(images: Sequence[Signs]) -> dict[str, Any]:
    """The sizes and colours of training images, and the quartiles of their measures. No image can be told from it."""
    images = [signs for signs in images if not signs.problem]
    if not images:
        return {}
    families = {name: [signs for signs in images if signs.family == name] for name in ("colour", "grey")}
    families = {name: own for name, own in families.items() if _is_common(len(own), len(images))}
    shares = [[signs.measures[name] for name in COLOURS] for signs in families.get("colour", ())]
    smallest, largest = np.quantile([signs.shape for signs in images], [0.01, 0.99], axis=0, method="nearest").tolist()
    return {
        "smallest": smallest,
        "largest": largest,
        "has_grey": "grey" in families,
        "has_angiograms": _is_common(sum(signs.angiogram for signs in images), len(images)),
        "colours": np.quantile(shares, [0.005, 0.995], axis=0).round(2).tolist() if shares else None,
        "quartiles": {name: _quartiles(own) for name, own in families.items()},
    }


@dataclass(frozen=True)
class FundusLimits:
    """The defaults fit colour photographs. Each gives way where the training images themselves lie near or past it."""

    side: float = 0
    field: float = 0.55
    levels: float = 20
    clipped: float = 0.2
    shadow: float = 0.5
    detail: float = 0.002
    sharpness: float = 0.3
    grain: float = 1.28
    streaks: float = 0.36
    saturation: float = 0.12
    hues: float = 0.017
    most_detail: float = 0.1
    most_sharpness: float = 1.1
    patchiness: float = 0.24
    red_contrast: float = 0.84
    clear_vessels: float = 0.003
    # With fewer vessels than that, an image must look like a retina in all else.
    faint_vessels: float = 0.0001
    peak: float = 1.15
    aperture: float = 1
    most_faint_detail: float = 0.055

    @classmethod
    def of(cls, appearance: dict[str, Any], family: str) -> "FundusLimits":
        limits = cls()
        if family == "grey":  # SLO images fill their frame and have more contrast, and no colour tells them.
            limits = cls(most_detail=0.15, faint_vessels=0.0005, aperture=0, most_faint_detail=np.inf)
        if quartiles := appearance.get("quartiles", {}).get(family):
            return limits._beside(quartiles)
        # A model without quartiles is known by its images' size and colours alone.
        limits, colours = replace(limits, side=max(appearance.get("smallest", [0]))), appearance.get("colours")
        if max(appearance.get("largest", [np.inf])) < _SMALLEST_WITH_VESSELS:
            return replace(limits._without_vessels(), hues=0, streaks=1, most_detail=np.inf, most_sharpness=np.inf)
        return replace(limits, red_contrast=np.inf, aperture=0) if colours and colours[1][0] < 0.45 else limits

    def _without_vessels(self) -> "FundusLimits":
        return replace(self, clear_vessels=-np.inf, red_contrast=np.inf)

    def _beside(self, quartiles: dict[str, list[float]]) -> "FundusLimits":
        low, high = ({name: ends[end] for name, ends in quartiles.items()} for end in (0, 1))
        if "detail" not in low:
            return self
        limits = replace(
            self,
            side=low["side"],
            field=min(self.field, 0.6 * low["field"]),
            levels=min(self.levels, 0.4 * low["levels"]),
            clipped=max(self.clipped, 2 * high["clipped"]),
            detail=float(np.clip(self.detail, 0.15 * low["detail"], 0.4 * low["detail"])),
            sharpness=min(self.sharpness, 0.6 * low["sharpness"]),
            saturation=min(self.saturation, 0.6 * low.get("saturation", 0)),
            hues=min(self.hues, 0.5 * low.get("patchiness", 0)),
            shadow=max(self.shadow, 1.5 * high["shadow"]),
            grain=max(self.grain, 1.3 * high["grain"]),
            streaks=max(self.streaks, 2 * high["streaks"]),
            most_detail=max(self.most_detail, 3 * high["detail"]),
            most_sharpness=max(self.most_sharpness, 1.4 * high["sharpness"]),
            patchiness=max(self.patchiness, 2.5 * high.get("patchiness", 0)),
            red_contrast=self.red_contrast if high.get("red_contrast", 0) < 0.7 else np.inf,
            clear_vessels=min(self.clear_vessels, 0.5 * low["vessels"]),
            peak=min(self.peak, 1 + 0.5 * (low["peak"] - 1)),
            aperture=min(self.aperture, low["aperture"]),
            most_faint_detail=max(self.most_faint_detail, 1.8 * high["detail"]),
        )
        return limits if low["vessels"] > 0.0015 else limits._without_vessels()
