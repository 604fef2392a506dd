"""Any 2D image, such as dermoscopy or a radiograph. Nothing is assumed of what it shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from scipy import ndimage

from fas_monai.core.errors import InputError, listing
from fas_monai.images.admission import Admission, Examination, ImageMeasurements, Verdict
from fas_monai.images.admission.appearance import COLOURS
from fas_monai.images.admission.examination import BLANK, content_digest
from fas_monai.images.decode import AsStored, decoding, is_dicom_file
from fas_monai.images.dicom import frame_count, read_header, read_stored
from fas_monai.images.display import as_displayed
from fas_monai.images.headers import sop_class_of
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.phantoms import phantom_lesions

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLE = 64
# A detector's raw output has the Modality of the finished picture, and other values.
_RAW = "For Processing"


def _storage_classes() -> tuple[uid.UID, ...]:
    classes = {value for value in vars(uid).values() if isinstance(value, uid.UID)}
    return tuple(sorted(name for name in classes if "Image Storage" in name.name and _RAW not in name.name))


def _is_one_grey_frame(header: Dataset) -> bool:
    return frame_count(header) == 1 and str(header.get("PhotometricInterpretation")).startswith("MONOCHROME")


class GeneralImage(ImageKind):
    name = "general"
    spatial_dims = 2
    channels = 3
    has_eyes = False
    preprocess_options = ("colour",)
    quality_measure = "contrast"
    template_bundle = "general_resnet_fas"
    plural = "2D images"
    anatomy = Code("123037004", "SCT", "Body structure")
    dicom_name = "images for presentation"
    sop_classes = _storage_classes()
    modalities = ()

    def check_header(self, header: Dataset) -> None:
        """The modality is the model's, so `faults` judges it."""
        if (sop_class := sop_class_of(header)) and sop_class not in self.sop_classes:
            raise InputError(f"wrong modality: it is {sop_class.name}, and the model takes {self.dicom_name}")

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
        measures = {"contrast": float(sample.mean(axis=0).std())}
        if np.ptp(sample, axis=0).any():
            means = sample.mean(axis=(1, 2))
            measures |= dict(zip(COLOURS, (means / means.sum()).tolist(), strict=True))
        shape, content = list(pixels.shape[1:]), content_digest(pixels)
        return Examination(ImageMeasurements(shape=shape, measures=measures, content=content), pixels)

    def with_header(self, image: ImageMeasurements, header: Dataset) -> ImageMeasurements:
        return replace(image, modality=str(header.get("Modality") or "OT"))

    def faults(self, image: ImageMeasurements, admission: Admission) -> Iterator[Verdict]:
        """A model that learned from no DICOM file knows no modality, and leaves all to its outlier detector."""
        if image.modality and (known := admission.appearance.get("modalities")) and image.modality not in known:
            reason = f"wrong modality: it is {image.modality}, and the model was trained on {listing(known)}"
            yield Verdict("refused", reason)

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
