"""The one decision on an image, for the test split, evaluation, inference and deployment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fas_monai.admission.appearance import COLOURS, FundusLimits
from fas_monai.admission.examination import Examination, Signs, examine
from fas_monai.data.decode import AsStored

_SMALLEST_RETINA = 16
_COLOUR_MARGIN = 0.1
_COVERED = "most of the retina is covered or in shadow"


class Verdict(NamedTuple):
    """An `ungradable` image may show a retina, and calls for a retake. A `refused` one is not what the model takes."""

    status: Literal["ok", "ungradable", "refused"] = "ok"
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}" if self.reason else self.status


SEEN = Verdict("refused", "the model was trained or tuned on this image")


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
    if sharpness > limits.most_sharpness:
        yield "it shows little but noise"


def _shows_vessels(measures: dict[str, float], limits: FundusLimits) -> bool:
    lines, detail, red = measures["vessels"], measures["detail"], measures.get("red_contrast")
    # Skin with hairs comes nearest to a retina in this, and is all of one hue.
    if red is not None and red > limits.red_contrast - 0.1 * (measures["patchiness"] < limits.hues):
        return False
    if lines >= limits.clear_vessels:
        return measures["streaks"] <= 1.25 * limits.streaks
    if measures["aperture"] < limits.aperture or detail > limits.most_faint_detail or measures["peak"] < limits.peak:
        return False
    fewest = limits.faint_vessels
    # Scars and exudates are bright lines, which may outnumber the vessels. So are the fibrous bands of proliferative
    # disease, whose edges are soft.
    if (
        red is not None
        and red < 0.78
        and detail > 1.7 * limits.detail
        and measures["sharpness"] > 1.4 * limits.sharpness
    ):
        fewest = -0.002
    if red is not None and red < 0.65 and detail > 3.5 * limits.detail and measures["peak"] > 1.4 and lines < -0.0007:
        fewest = -0.006
    return lines >= fewest


def _other_scene(measures: dict[str, float], limits: FundusLimits, colours: Any) -> Iterator[str]:
    if "red" in measures:
        shares = np.array([measures[name] for name in COLOURS])
        if colours and np.abs(shares - shares.clip(*colours)).max() > _COLOUR_MARGIN:
            yield "its colours are unlike those of the training images"
        if measures["patchiness"] > limits.patchiness * (1 if measures["aperture"] >= limits.aperture else 0.6):
            yield "it shows no retina: its colours are too varied"
    if measures.get("sharpness", 0) > limits.most_sharpness:
        yield "it shows noise or print, and no retina"
    if measures.get("detail", 0) > limits.most_detail:
        yield "it shows no retina: its contrast is too high"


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

    def read(self, paths: Sequence[Path]) -> tuple[Verdict, Examination]:
        found = examine(paths, len(self.image_size), self.as_stored)
        return self.judge(found.signs), found

    def judge(self, signs: Signs) -> Verdict:
        if signs.problem:
            return Verdict("refused", signs.problem)
        if signs.angiogram and not self.appearance.get("has_angiograms"):
            return Verdict("refused", "it is an angiogram, and the model was not trained on those")
        return next(self._of_fundus(signs) if len(self.image_size) == 2 else self._of_volume(signs), Verdict())

    def _other_family(self, signs: Signs) -> Iterator[str]:
        if signs.family == "grey" and not self.appearance.get("has_grey", True):
            yield "the image is grey, and the model was trained on colour"
        if signs.family == "colour" and self.appearance and not self.appearance["colours"]:
            yield "the image is in colour, and the model was trained on grey"

    def _of_fundus(self, signs: Signs) -> Iterator[Verdict]:
        measures, family = signs.measures, signs.family
        other_family = [Verdict("refused", text) for text in self._other_family(signs) if "detail" in measures]
        limits = FundusLimits.of(self.appearance, family)
        poor = [Verdict("ungradable", text) for text in _poor_quality(measures, limits)]
        scene = [Verdict("refused", text) for text in _other_scene(measures, limits, self.appearance.get("colours"))]
        if measures["side"] < _SMALLEST_RETINA or (not measures["round"] and measures.get("levels", np.inf) < 8):
            yield Verdict("refused", "the image is blank")
        if measures["twin"]:
            yield Verdict("refused", "it shows two round fields, and the model takes one eye at a time")
        if 2 * measures["side"] <= min(limits.side or np.inf, self.image_size[0]) and measures["field"] >= limits.field:
            size = f"{measures['side']:.0f} pixels across"
            yield Verdict("refused", f"the retina is {size}, which is half that of the training images or less")
        # Darkness, glare and haze change an image's colours too. A round field says that a camera took it.
        washed_out = measures.get("clipped", 0) > limits.clipped or measures.get("levels", 0) < limits.levels
        yield from poor if measures["round"] and (washed_out or not other_family) else ()
        yield from (*other_family, *scene, *poor)
        if not _shows_vessels(measures, limits):
            yield Verdict("ungradable" if measures["round"] else "refused", "it shows no retinal vessels")

    def _of_volume(self, signs: Signs) -> Iterator[Verdict]:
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
