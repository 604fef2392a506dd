"""The one decision on an image, for the test split, evaluation, inference and deployment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fas_monai.images.admission.appearance import FundusLimits, has_scene_tests
from fas_monai.images.admission.examination import Examination, ImageMeasurements, examine
from fas_monai.images.admission.scene import SceneLimits
from fas_monai.images.decode import AsStored
from fas_monai.tables.status import SEEN_IMAGE

_SMALLEST_RETINA = 16
# Shares of the retina on long dark lines. A clear photograph has about 0.01.
_ANY_VESSELS, _CLEAR_VESSELS = 0.0007, 0.003
_VISIBLE_DETAIL = 0.7  # in grey levels of an 8-bit file
_NO_VESSELS = "it shows no retinal vessels"
_COVERED = "most of the retina is covered or in shadow"


class Verdict(NamedTuple):
    """An `ungradable` image may show a retina, and calls for a retake. A `refused` one is not what the model takes."""

    status: Literal["ok", "ungradable", "refused"] = "ok"
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}" if self.reason else self.status


SEEN = Verdict("refused", SEEN_IMAGE)
OTHER_KIND = Verdict("refused", "it is unlike the images that the model was trained on")


def _times(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _poor_quality(measures: dict[str, float], limits: FundusLimits) -> Iterator[str]:
    if "detail" not in measures:
        yield _COVERED
        return
    detail, sharpness = measures["detail"], measures["sharpness"]
    is_faint = detail < 3.5 * limits.detail
    if measures["levels"] < limits.levels:
        yield "it is too dark"
    if measures["clipped"] > limits.clipped / (3 if measures["clipped_red"] > 0.85 else 1):
        yield "it is overexposed"
    if measures["field"] < limits.field or measures["shadow"] > limits.shadow:
        yield _COVERED
    # Large lesions add to the coarse structure, so an image with much detail may be less sharp.
    if detail and sharpness < limits.sharpness * (1 if is_faint else 0.75):
        yield "it is blurred"
    if detail < limits.detail or (measures["grain"] > limits.grain and detail < 6 * limits.detail):
        yield "most of it shows no detail: it is hazy, blurred or covered"
    if measures["streaks"] > limits.streaks and sharpness < 2 * limits.sharpness:
        yield "it is blurred by movement"
    if is_faint and (measures.get("saturation", 1) < limits.saturation or measures.get("patchiness", 1) < limits.hues):
        yield "it is hazy: its colours are washed out"
    if sharpness > limits.noise:
        yield "it shows little but noise"


def _hidden_retina(measures: dict[str, float], limits: FundusLimits) -> Iterator[str]:
    if measures.get("patchiness", 0) > limits.patchiness:
        yield "a flare or a reflection covers much of it"
    # Scars and exudates hide the vessels from their measure, so an image with visible detail needs none.
    is_noise = measures["grain"] > limits.grain
    is_featureless = is_noise or measures["detail"] * min(measures["levels"], 255) < _VISIBLE_DETAIL
    if limits.needs_vessels and is_featureless and measures["dark_lines"] < _ANY_VESSELS:
        yield _NO_VESSELS


@dataclass(frozen=True)
class Admission:
    """What one model takes.

    Args:
        image_size: the network's input.
        appearance: what `describe` gave for its training images. It is empty where they are not known.
        as_stored: for a model that reads NIfTI without its affine.
    """

    image_size: Sequence[int]
    appearance: dict[str, Any]
    as_stored: AsStored | None = None

    @property
    def b_scans(self) -> int:
        """How many a whole volume is expected to have."""
        return self.appearance.get("smallest", self.image_size)[0]

    @property
    def fixed_scale(self) -> bool:
        """Whether the model learned from images that were decoded with `fixed_scale`."""
        return self.appearance.get("fixed_scale", False)

    def read(self, paths: Sequence[Path]) -> tuple[Verdict, Examination]:
        found = examine(paths, len(self.image_size), self.as_stored)
        return self.judge(found.signs), found

    def judge(self, signs: ImageMeasurements) -> Verdict:
        if signs.problem:
            return Verdict("refused", signs.problem)
        if signs.angiogram and not self.appearance.get("has_angiograms"):
            return Verdict("refused", "it is an angiogram, and the model was not trained on those")
        if signs.wide_field is not None and signs.wide_field not in self.appearance.get("wide_field", [False, True]):
            has, lack = ("", "do not") if signs.wide_field else ("not ", "do")
            return Verdict("refused", f"its header says it is {has}a wide-field image, and the training images' {lack}")
        return next(self._of_fundus(signs) if len(self.image_size) == 2 else self._of_volume(signs), Verdict())

    def _other_family(self, signs: ImageMeasurements) -> Iterator[str]:
        if signs.family == "grey" and not self.appearance.get("has_grey", True):
            yield "the image is grey, and the model was trained on colour"
        if signs.family == "colour" and self.appearance and not self.appearance["colours"]:
            yield "the image is in colour, and the model was trained on grey"

    def _of_fundus(self, signs: ImageMeasurements) -> Iterator[Verdict]:
        measures, family = signs.measures, signs.family
        other_family = [Verdict("refused", text) for text in self._other_family(signs) if "detail" in measures]
        limits = FundusLimits.of(self.appearance, family)
        poor = [Verdict("ungradable", text) for text in _poor_quality(measures, limits)]
        if measures["side"] < _SMALLEST_RETINA or (not measures["round"] and measures.get("levels", np.inf) < 8):
            yield Verdict("refused", "the image is blank")
        if measures["twin"]:
            yield Verdict("refused", "it shows two round fields, and the model takes one eye at a time")
        if 2 * measures["side"] <= min(limits.side or np.inf, self.image_size[0]) and measures["field"] >= limits.field:
            size = f"{measures['side']:.0f} pixels across"
            yield Verdict("refused", f"the retina is {size}, which is half that of the training images or less")
        # Darkness and glare can take an image's colours away. A round field says that a fundus camera took it.
        washed_out = measures.get("clipped", 0) > limits.clipped or measures.get("levels", 0) < limits.levels
        if other_family and not (measures["round"] and washed_out and poor):
            yield from other_family
        yield from (self._by_scene if has_scene_tests(self.appearance) else self._by_quality)(signs, limits, poor)

    def _by_quality(self, signs: ImageMeasurements, limits: FundusLimits, poor: list[Verdict]) -> Iterator[Verdict]:
        """An image that passes is left to the outlier detector, which cannot tell a poor image from another kind."""
        measures = signs.measures
        poor = poor or [Verdict("ungradable", text) for text in _hidden_retina(measures, limits)]
        # A field that is mostly covered has lost its outline.
        if bool(measures["round"]) in self.appearance["round_field"] or measures["field"] < limits.field:
            yield from poor
        elif poor or (limits.needs_vessels and measures["dark_lines"] < _CLEAR_VESSELS):
            shape = "a round field" if measures["round"] else "no round field"
            yield Verdict("refused", f"it has {shape}, unlike the images that the model was trained on")

    def _by_scene(self, signs: ImageMeasurements, limits: FundusLimits, poor: list[Verdict]) -> Iterator[Verdict]:
        measures, scene = signs.measures, SceneLimits.of(self.appearance, signs.family, limits)
        if measures["round"]:
            yield from poor
            if measures["sharpness"] > scene.most_sharpness:
                yield Verdict("ungradable", "it shows little but noise")
        for text in scene.other_scene(measures, limits, self.appearance.get("colours")):
            yield Verdict("refused", text)
        yield from poor
        if not scene.shows_vessels(measures, limits):
            yield Verdict("ungradable" if measures["round"] else "refused", _NO_VESSELS)

    def _of_volume(self, signs: ImageMeasurements) -> Iterator[Verdict]:
        measures, shape = signs.measures, np.array(signs.shape)
        quartiles = self.appearance.get("quartiles", {}).get("grey", {})
        if smallest := self.appearance.get("smallest"):
            usual, largest = f"the training volumes are {_times(smallest)}", self.appearance["largest"]
            misfits = [np.abs(np.log(own / np.clip(own, smallest, largest))).sum() for own in permutations(shape)]
            if misfits[0] > 0.5 and min(misfits) < 0.25 * misfits[0]:
                yield Verdict("refused", f"its axes are in another order: it is {_times(signs.shape)}, and {usual}")
            # B-scans of the training volumes' own size, in another number, are a part of a volume or two together.
            is_fixed = smallest == largest and signs.shape[1:] == smallest[1:]
            if is_fixed and not 0.8 * smallest[0] <= shape[0] <= 1.5 * smallest[0]:
                yield Verdict(
                    "refused", f"it has {shape[0]} B-scans, and {usual}: it may be part of a volume, or several"
                )
            if (2 * shape <= np.minimum(smallest, self.image_size)).any():
                yield Verdict("refused", f"its size, {_times(signs.shape)}, is half or less on some axis: {usual}")
        elif (4 * shape <= self.image_size).any():
            yield Verdict("refused", f"its size, {_times(signs.shape)}, is too small for {_times(self.image_size)}")
        if measures["signal"] < min(0.1, 0.3 * quartiles.get("signal", [1])[0]):
            yield Verdict("ungradable", "it holds noise and almost no signal")
        layering = [measures[f"layering_{axis}"] for axis in range(3)]
        known = [quartiles.get(f"layering_{axis}", [0])[0] for axis in range(3)]
        depth = int(np.argmax(known if quartiles else layering))
        if max(known) > 0.05 and layering[depth] < 0.15 * min(max(layering), max(known)) and max(layering) > 0.02:
            yield Verdict("refused", "its axes are in another order: its layers lie otherwise than in training")
        if measures[f"empty_{depth}"] > max(0.4, 2 * quartiles.get(f"empty_{depth}", [0, 0])[1]):
            yield Verdict("ungradable", "much of it holds no signal, as after a blink")
        if max(layering) < min(0.015, 0.1 * max(known) if quartiles else 1):
            yield Verdict("refused", "it shows no retinal layers")
