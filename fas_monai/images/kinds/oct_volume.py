"""OCT volumes, with the axes B-scans, rows and columns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydicom import Dataset, uid
from scipy import ndimage

from fas_monai.core.errors import InputError
from fas_monai.images import headers
from fas_monai.images.admission import Admission, Examination, ImageMeasurements, Verdict
from fas_monai.images.admission.examination import BLANK, content_digest
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.phantoms import phantom_lesions
from fas_monai.images.series import FEWEST_B_SCANS

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE = 64


def _measures(volume: np.ndarray) -> dict[str, float]:
    """The measures of a volume, of which two are taken along each axis.

    signal: the share of the variance that smoothing leaves.
    layering: the share of the variance that the mean profile along the axis explains.
    empty: the share of lines along the axis that hold no signal.
    """
    sample = volume[0][tuple(slice(None, None, -(-length // _SAMPLE)) for length in volume.shape[1:])].astype(float)
    sample -= sample.mean()
    variance = sample.var() + 1e-30
    smooth = ndimage.uniform_filter(sample, 3)
    # The mean of 27 voxels keeps a 27th of the variance of noise.
    measures = {"signal": float((smooth.var() / variance - 1 / 27) / (1 - 1 / 27))}
    for axis in range(3):
        others = tuple({0, 1, 2} - {axis})
        measures[f"layering_{axis}"] = float(sample.mean(axis=others).var() / variance)
    # A blink or a lost signal empties whole lines of sight. Which axis those run along is for the model to say.
    smoother = ndimage.uniform_filter(smooth, 3)
    for axis in range(3):
        lines = smoother.std(axis=axis)
        measures[f"empty_{axis}"] = float((lines <= 0.25 * np.quantile(lines, 0.95)).mean())
    return measures


def _times(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


class OCTVolume(ImageKind):
    name = "oct_volume"
    spatial_dims = 3
    channels = 1
    has_eyes = True
    preprocess_options = ("contrast", "retina")
    quality_measure = "signal"
    template_bundle = "oct_resnet_fas"
    plural = "OCT volumes"
    anatomy = headers.RETINA
    dicom_name = "ophthalmic tomography"
    sop_classes = (uid.OphthalmicTomographyImageStorage, *headers.SECONDARY_CAPTURES)
    modalities = ("OPT", "OCT", "OT", "SC")
    phantom_counts: ClassVar = {"train": 240, "val": 60, "test": 160}

    def check_header(self, header: Dataset) -> None:
        super().check_header(header)
        headers.check_shows_retina(header)

    def examine(self, pixels: np.ndarray) -> Examination:
        if not np.ptp(pixels):
            return BLANK
        shape, content = list(pixels.shape[1:]), content_digest(pixels)
        return Examination(ImageMeasurements(shape=shape, measures=_measures(pixels), content=content), pixels)

    def with_header(self, image: ImageMeasurements, header: Dataset) -> ImageMeasurements:
        return replace(image, angiogram=headers.is_angiogram(header))

    def faults(self, image: ImageMeasurements, admission: Admission) -> Iterator[Verdict]:
        measures, shape = image.measures, np.array(image.shape)
        quartiles = admission.appearance.get("quartiles", {}).get("grey", {})
        smallest = admission.appearance.get("smallest")
        if len(admission.image_size) == 2:  # The model takes any number of B-scans.
            if (2 * shape[1:] <= np.minimum(admission.image_size, smallest[1:] if smallest else np.inf)).any():
                yield Verdict(
                    "refused", f"its B-scans, of {_times(image.shape[1:])}, are half the model's size or less"
                )
            if smallest and shape[0] < min(FEWEST_B_SCANS, smallest[0]):
                few = f"it has only {shape[0]} B-scans, and the training volumes have {smallest[0]} or more"
                yield Verdict("refused", f"{few}: it may be a cross, repeats of a line, or part of a volume")
        elif smallest:
            usual, largest = f"the training volumes are {_times(smallest)}", admission.appearance["largest"]
            misfits = [np.abs(np.log(axes / np.clip(axes, smallest, largest))).sum() for axes in permutations(shape)]
            if misfits[0] > 0.5 and min(misfits) < 0.25 * misfits[0]:
                yield Verdict("refused", f"its axes are in another order: it is {_times(image.shape)}, and {usual}")
            # B-scans of the training volumes' own size, in another number, are a part of a volume or two together.
            is_fixed = smallest == largest and image.shape[1:] == smallest[1:]
            if is_fixed and not 0.8 * smallest[0] <= shape[0] <= 1.5 * smallest[0]:
                yield Verdict(
                    "refused", f"it has {shape[0]} B-scans, and {usual}: it may be part of a volume, or several"
                )
            if (2 * shape <= np.minimum(smallest, admission.image_size)).any():
                yield Verdict("refused", f"its size, {_times(image.shape)}, is half or less on some axis: {usual}")
        elif (4 * shape <= admission.image_size).any():
            yield Verdict(
                "refused", f"its size, {_times(image.shape)}, is too small for {_times(admission.image_size)}"
            )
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

    def prepare(self, image: "Tensor", size: Sequence[int], preprocess: str, mask: np.ndarray | None) -> "Tensor":
        from fas_monai.images.bscans import prepare_bscans
        from fas_monai.images.volumes import retinal_band, standardised

        if image.min() == image.max():
            raise InputError("the volume is blank")
        if len(size) == 2:
            return prepare_bscans(image[0], size)[None]
        return standardised(retinal_band(image[0]) if preprocess == "retina" else image[0], size)

    def preparation_text(self, size: str, preprocess: str) -> str:
        crop = "cleared of white wedges, cropped to the retina's band, " * (preprocess == "retina")
        if size.count(" x ") == 1:
            return (
                f"Each B-scan is {crop}resized to {size} and scaled to one range of brightness. The network pools the "
                "features of any number of B-scans by their mean and their maximum."
            )
        return f"A volume is {crop}resized to {size} and scaled to mean 0 and variance 1."

    def phantom(self, rng: np.random.Generator, label: int, minority: bool) -> tuple[np.ndarray, np.ndarray]:
        grid = np.mgrid[-1:1:32j, -1:1:32j, -1:1:32j]
        depth = grid[1] + rng.uniform(-0.1, 0.1) * grid[0] + rng.uniform(-0.1, 0.1) * grid[2]
        layers = (np.abs(depth) < 0.75) * (0.35 + 0.05 * np.cos(12 * depth)) + 0.08
        lesions = 1.3 * phantom_lesions(rng, grid, label, minority, 0.13)
        return layers + lesions + rng.normal(0, 0.04, depth.shape), lesions
