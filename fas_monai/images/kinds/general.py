"""Any 2D image, such as dermoscopy or a radiograph. Nothing is assumed of what it shows."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydicom import Dataset, uid
from scipy import ndimage

from fas_monai.images.admission import Admission, Examination, ImageMeasurements, Verdict
from fas_monai.images.admission.appearance import COLOURS
from fas_monai.images.admission.examination import BLANK, content_digest
from fas_monai.images.decode import AsStored, decoding, is_dicom_file
from fas_monai.images.dicom import frame_count, read_header, read_stored
from fas_monai.images.display import as_displayed
from fas_monai.images.headers import modality_of
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.phantoms import phantom_lesions

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE = 64
# A detector's raw output has the Modality of the finished picture, and other values. The last two are not medical.
_NOT_TAKEN = re.compile("For Processing|Video|DICOS|Eddy Current")


def _storage_classes() -> tuple[uid.UID, ...]:
    classes = {value for value in vars(uid).values() if isinstance(value, uid.UID)}
    return tuple(sorted(name for name in classes if "Image Storage" in name.name and not _NOT_TAKEN.search(name.name)))


def _is_one_grey_frame(header: Dataset) -> bool:
    return frame_count(header) == 1 and str(header.get("PhotometricInterpretation")).startswith("MONOCHROME")


class GeneralImage(ImageKind):
    name = "general"
    spatial_dims = 2
    channels = 3
    has_eyes = False
    is_square = False
    preprocess_options = ("colour",)
    quality_measure = None
    template_bundle = "general_resnet_fas"
    plural = "2D images"
    anatomy = None
    dicom_name = "still images for presentation"
    sop_classes = _storage_classes()
    modalities = ()
    applies_window = True

    def decode(
        self, source: str | Path | Sequence[Path], as_stored: AsStored | None = None, fixed_scale: bool = False
    ) -> np.ndarray:
        first, *others = [Path(source)] if isinstance(source, (str, Path)) else source
        with decoding():
            if not others and is_dicom_file(first) and _is_one_grey_frame(read_header(first)):
                return as_displayed(*read_stored(first))[None]
        return super().decode(source, as_stored, fixed_scale)

    def examine(self, pixels: np.ndarray) -> Examination:
        if not np.ptp(pixels, axis=(1, 2)).any():
            return BLANK
        sample = pixels[(slice(None), *(slice(None, None, -(-length // _SAMPLE)) for length in pixels.shape[1:]))]
        measures = {"brightest": float(pixels.max())}
        if np.ptp(sample, axis=0).any():
            means = sample.mean(axis=(1, 2))
            measures |= dict(zip(COLOURS, (means / means.sum()).tolist(), strict=True))
        shape, content = list(pixels.shape[1:]), content_digest(pixels)
        return Examination(ImageMeasurements(shape=shape, measures=measures, content=content), pixels)

    def with_header(self, image: ImageMeasurements, header: Dataset) -> ImageMeasurements:
        return replace(image, modality=modality_of(header))

    def faults(self, image: ImageMeasurements, admission: Admission) -> Iterator[Verdict]:
        """There is no hand-set test. All is left to the outlier detector."""
        return iter(())

    def white_level(self, appearance: dict[str, Any]) -> float:
        """A 16-bit file often holds 10 or 12 bits, and does not say so. One level serves all of a model's images."""
        upper = (family.get("brightest", [1])[-1] for family in appearance.get("quartiles", {}).values())
        return min(2.0 ** math.ceil(math.log2(max(upper, default=1) or 1)), 1.0)

    def prepare(self, image: "Tensor", size: Sequence[int], preprocess: str, mask: np.ndarray | None) -> "Tensor":
        from torch.nn import functional as F

        resized = F.interpolate(image[None], size=tuple(size), mode="bilinear", antialias=True)[0]
        return resized.clamp(0, 1).expand(3, -1, -1)

    def preparation_text(self, size: str, preprocess: str) -> str:
        return (
            f"The whole image is resized to {size}, and its colours are kept.\n"
            "A grey DICOM image first gets its rescale, its window or VOI LUT, and its polarity."
        )

    def phantom(self, rng: np.random.Generator, label: int, minority: bool) -> tuple[np.ndarray, np.ndarray]:
        grid = np.mgrid[-1:1:64j, -1:1:64j]
        texture = 0.15 * ndimage.gaussian_filter(rng.normal(size=grid.shape[1:]), 1.2)
        lesions = phantom_lesions(rng, grid, label, minority, 0.045)
        grey = rng.uniform(0.45, 0.6) + rng.uniform(-0.05, 0.05) * grid[0] + texture + lesions
        return grey[..., None] * np.array([1.0, 0.8, 0.7]), lesions
