"""Fundus photographs, in colour or grey."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydicom import Dataset, uid
from scipy import ndimage

from fas_monai.images import headers
from fas_monai.images.admission import Admission, Examination, ImageMeasurements, Verdict
from fas_monai.images.admission.appearance import FundusLimits, has_scene_tests
from fas_monai.images.admission.examination import BLANK, content_digest
from fas_monai.images.admission.fundus import measure_fundus
from fas_monai.images.admission.scene import SceneLimits
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.phantoms import phantom_lesions
from fas_monai.images.pigment import pigment_score
from fas_monai.images.retina import bounds, find_retina

if TYPE_CHECKING:
    from torch import Tensor

_SMALLEST_RETINA = 16
# Shares of the retina on long dark lines. A clear photograph has about 0.01.
_ANY_VESSELS, _CLEAR_VESSELS = 0.0007, 0.003
_VISIBLE_DETAIL = 0.7  # in grey levels of an 8-bit file
_NO_VESSELS = "it shows no retinal vessels"
_COVERED = "most of the retina is covered or in shadow"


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


def _other_family(image: ImageMeasurements, admission: Admission) -> Iterator[str]:
    if image.family == "grey" and not admission.appearance.get("has_grey", True):
        yield "the image is grey, and the model was trained on colour"
    if image.family == "colour" and admission.appearance and not admission.appearance["colours"]:
        yield "the image is in colour, and the model was trained on grey"


def _by_quality(
    image: ImageMeasurements, admission: Admission, limits: FundusLimits, poor: list[Verdict]
) -> Iterator[Verdict]:
    """An image that passes is left to the outlier detector, which cannot tell a poor image from another kind."""
    measures = image.measures
    poor = poor or [Verdict("ungradable", text) for text in _hidden_retina(measures, limits)]
    # A field that is mostly covered has lost its outline.
    if bool(measures["round"]) in admission.appearance["round_field"] or measures["field"] < limits.field:
        yield from poor
    elif poor or (limits.needs_vessels and measures["dark_lines"] < _CLEAR_VESSELS):
        shape = "a round field" if measures["round"] else "no round field"
        yield Verdict("refused", f"it has {shape}, unlike the images that the model was trained on")


def _by_scene(
    image: ImageMeasurements, admission: Admission, limits: FundusLimits, poor: list[Verdict]
) -> Iterator[Verdict]:
    measures, scene = image.measures, SceneLimits.of(admission.appearance, image.family, limits)
    if measures["round"]:
        yield from poor
        if measures["sharpness"] > scene.most_sharpness:
            yield Verdict("ungradable", "it shows little but noise")
    for text in scene.other_scene(measures, limits, admission.appearance.get("colours")):
        yield Verdict("refused", text)
    yield from poor
    if not scene.shows_vessels(measures, limits):
        yield Verdict("ungradable" if measures["round"] else "refused", _NO_VESSELS)


class Fundus(ImageKind):
    name = "fundus"
    spatial_dims = 2
    channels = 3
    has_eyes = True
    can_rotate = True
    preprocess_options = ("contrast", "colour")
    quality_measure = "detail"
    template_bundle = "fundus_resnet_fas"
    plural = "fundus images"
    anatomy = headers.RETINA
    dicom_name = "ophthalmic photographs"
    sop_classes = (*headers.OPHTHALMIC_PHOTOGRAPHS, *headers.SECONDARY_CAPTURES, uid.VLPhotographicImageStorage)
    modalities = ("OP", "XC", "OT", "SC")

    def check_header(self, header: Dataset) -> None:
        super().check_header(header)
        headers.check_shows_retina(header)

    def examine(self, pixels: np.ndarray) -> Examination:
        retina = find_retina(pixels)
        if not retina.mask.any():
            return BLANK
        measurements = ImageMeasurements(
            shape=list(pixels.shape[1:]),
            measures=measure_fundus(pixels, retina),
            content=content_digest(pixels[:, *bounds(retina.mask)]),
            reframed=bool(retina.reframed),
        )
        return Examination(measurements, pixels, retina.mask)

    def with_header(self, image: ImageMeasurements, header: Dataset) -> ImageMeasurements:
        # A protocol such as "Colour + FA" takes colour photographs too, and an angiogram is always grey.
        angiogram = headers.is_angiogram(header) or (headers.names_angiography(header) and image.family == "grey")
        return replace(image, angiogram=angiogram, wide_field=headers.is_wide_field(header))

    def pigment(self, image: ImageMeasurements) -> float:
        if image.family == "grey":
            return np.nan
        return pigment_score([image.measures[colour] for colour in ("red", "green", "blue")])

    def faults(self, image: ImageMeasurements, admission: Admission) -> Iterator[Verdict]:
        if image.wide_field not in (None, *admission.appearance.get("wide_field", [False, True])):
            has, lack = ("", "do not") if image.wide_field else ("not ", "do")
            yield Verdict("refused", f"its header says it is {has}a wide-field image, and the training images' {lack}")
        measures, family = image.measures, image.family
        other_family = [Verdict("refused", text) for text in _other_family(image, admission) if "detail" in measures]
        limits = FundusLimits.of(admission.appearance, family)
        poor = [Verdict("ungradable", text) for text in _poor_quality(measures, limits)]
        if measures["side"] < _SMALLEST_RETINA or (not measures["round"] and measures.get("levels", np.inf) < 8):
            yield Verdict("refused", "the image is blank")
        if measures["twin"]:
            yield Verdict("refused", "it shows two round fields, and the model takes one eye at a time")
        expected_side = min(limits.side or np.inf, admission.image_size[0])
        if 2 * measures["side"] <= expected_side and measures["field"] >= limits.field:
            size = f"{measures['side']:.0f} pixels across"
            yield Verdict("refused", f"the retina is {size}, which is half that of the training images or less")
        # Darkness and glare can take an image's colours away. A round field says that a fundus camera took it.
        washed_out = measures.get("clipped", 0) > limits.clipped or measures.get("levels", 0) < limits.levels
        if other_family and not (measures["round"] and washed_out and poor):
            yield from other_family
        yield from (_by_scene if has_scene_tests(admission.appearance) else _by_quality)(image, admission, limits, poor)

    def prepare(self, image: "Tensor", size: Sequence[int], preprocess: str, mask: np.ndarray | None) -> "Tensor":
        from fas_monai.images.transforms.fundus import natural_fundus, prepare_fundus

        return {"contrast": prepare_fundus, "colour": natural_fundus}[preprocess](image, size, mask)

    def preparation_text(self, size: str, preprocess: str) -> str:
        steps = {
            "contrast": "A blur is subtracted, the rim is masked and the contrast is scaled.",
            "colour": "Its exposure is evened out and its colours are kept.",
        }
        return f"An image is cropped to its retina and resized to {size}.\n{steps[preprocess]}"

    def phantom(self, rng: np.random.Generator, label: int, minority: bool) -> tuple[np.ndarray, np.ndarray]:
        grid = np.mgrid[-1:1:64j, -1:1:64j]
        radius = np.hypot(*grid)
        disc = np.exp(-(grid[0] ** 2 + (grid[1] - rng.choice([-0.7, 0.7])) ** 2) / 0.02)
        texture = 0.15 * ndimage.gaussian_filter(rng.normal(size=radius.shape), 1.2)
        lesions = phantom_lesions(rng, grid, label, minority, 0.045)
        grey = 0.6 - 0.15 * radius**2 + 0.25 * disc + texture + lesions
        return (grey.clip(0.15) * (radius < 0.97))[..., None] * np.array([1.0, 0.6, 0.3]) * rng.uniform(
            0.8, 1.1
        ), lesions
