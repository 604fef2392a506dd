"""The hand-set tests of colour and scene, for models of run formats 1 to 4.

Those models have no outlier detector, and an export holds no images to fit one to. Without these tests they would
begin to score images that they have always withheld.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fas_monai.images.admission.appearance import FundusLimits

_COLOUR_MARGIN = 0.1


@dataclass(frozen=True)
class SceneLimits:
    """The defaults fit colour photographs, and are relaxed where the training images lie near them."""

    most_detail: float = 0.1
    most_sharpness: float = 1.1
    red_contrast: float = 0.84
    clear_vessels: float = 0.003
    # With fewer vessels than that, an image must look like a retina in all else.
    faint_vessels: float = 0.0001
    peak: float = 1.15
    aperture: float = 1
    most_faint_detail: float = 0.055

    @classmethod
    def of(cls, appearance: dict[str, Any], family: str, quality: FundusLimits) -> "SceneLimits":
        limits, colours = cls(), appearance.get("colours")
        if family == "grey":  # SLO images fill their frame and have more contrast, and no colour tells them.
            limits = cls(most_detail=0.15, faint_vessels=0.0005, aperture=0, most_faint_detail=np.inf)
        if quartiles := appearance.get("quartiles", {}).get(family):
            limits = limits._relaxed(quartiles) if "detail" in quartiles else limits
        elif not quality.needs_vessels:
            limits = replace(limits, most_detail=np.inf, most_sharpness=np.inf)
        elif colours and colours[1][0] < 0.45:
            limits = replace(limits, red_contrast=np.inf, aperture=0)
        return limits if quality.needs_vessels else replace(limits, clear_vessels=-np.inf, red_contrast=np.inf)

    def _relaxed(self, quartiles: dict[str, list[float]]) -> "SceneLimits":
        low, high = ({name: ends[end] for name, ends in quartiles.items()} for end in (0, 1))
        return replace(
            self,
            most_detail=max(self.most_detail, 3 * high["detail"]),
            most_sharpness=max(self.most_sharpness, 1.4 * high["sharpness"]),
            red_contrast=self.red_contrast if high.get("red_contrast", 0) < 0.7 else np.inf,
            clear_vessels=min(self.clear_vessels, 0.5 * low["vessels"]),
            peak=min(self.peak, 1 + 0.5 * (low["peak"] - 1)),
            aperture=min(self.aperture, low["aperture"]),
            most_faint_detail=max(self.most_faint_detail, 1.8 * high["detail"]),
        )

    def other_scene(self, measures: dict[str, float], quality: FundusLimits, colours: Any) -> Iterator[str]:
        if "red" in measures:
            shares = np.array([measures[name] for name in ("red", "green", "blue")])
            if colours and np.abs(shares - shares.clip(*colours)).max() > _COLOUR_MARGIN:
                yield "its colours are unlike those of the training images"
            if measures["patchiness"] > quality.patchiness * (1 if measures["aperture"] >= self.aperture else 0.6):
                yield "it shows no retina: its colours are too varied"
        if measures.get("sharpness", 0) > self.most_sharpness:
            yield "it shows noise or print, and no retina"
        if measures.get("detail", 0) > self.most_detail:
            yield "it shows no retina: its contrast is too high"

    def shows_vessels(self, measures: dict[str, float], quality: FundusLimits) -> bool:
        lines, detail, red = measures["vessels"], measures["detail"], measures.get("red_contrast")
        # Skin with hairs comes nearest to a retina in this, and is all of one hue.
        if red is not None and red > self.red_contrast - 0.1 * (measures["patchiness"] < quality.hues):
            return False
        if lines >= self.clear_vessels:
            return measures["streaks"] <= 1.25 * quality.streaks
        if measures["aperture"] < self.aperture or detail > self.most_faint_detail or measures["peak"] < self.peak:
            return False
        # Scars, exudates and fibrous bands are bright lines, which may outnumber the vessels.
        red = np.inf if red is None else red
        if red < 0.65 and detail > 3.5 * quality.detail and measures["peak"] > 1.4 and lines < -0.0007:
            return lines >= -0.006
        if red < 0.78 and detail > 1.7 * quality.detail and measures["sharpness"] > 1.4 * quality.sharpness:
            return lines >= -0.002
        return lines >= self.faint_vessels
