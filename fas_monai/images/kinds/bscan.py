"""Single OCT B-scans, with depth down the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydicom import Dataset

from fas_monai.core.errors import InputError
from fas_monai.images import headers
from fas_monai.images.admission import Admission, Examination, ImageMeasurements, Verdict
from fas_monai.images.admission.bscan import measure_bscan
from fas_monai.images.admission.examination import BLANK, content_digest
from fas_monai.images.bscans import as_grey, prepare_bscan
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.kinds.oct_volume import OCTVolume
from fas_monai.images.phantoms import phantom_lesions

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_SIGNAL = 0.25
_MOST_LOST = 0.5  # of the scan's width


class BScan(ImageKind):
    name = "bscan"
    spatial_dims = 2
    channels = 1
    has_eyes = True
    is_square = False
    quality_measure = "signal"
    template_bundle = "oct_resnet_fas"
    plural = "OCT B-scans"
    anatomy = headers.RETINA
    dicom_name = OCTVolume.dicom_name
    sop_classes = OCTVolume.sop_classes
    modalities = OCTVolume.modalities
    phantom_counts: ClassVar = OCTVolume.phantom_counts

    def check_header(self, header: Dataset) -> None:
        super().check_header(header)
        headers.check_shows_retina(header)

    def examine(self, pixels: np.ndarray) -> Examination:
        if not np.ptp(scan := as_grey(pixels)):
            return BLANK
        shape, content = list(scan.shape), content_digest(scan[None])
        return Examination(ImageMeasurements(shape=shape, measures=measure_bscan(scan), content=content), pixels)

    def with_header(self, image: ImageMeasurements, header: Dataset) -> ImageMeasurements:
        return replace(image, angiogram=headers.is_angiogram(header))

    def faults(self, image: ImageMeasurements, admission: Admission) -> Iterator[Verdict]:
        """An image that passes is left to the outlier detector, which refuses what is no B-scan."""
        measures = image.measures
        if (
            2 * np.array(image.shape) <= np.minimum(admission.appearance.get("smallest", 0), admission.image_size)
        ).any():
            size = " x ".join(map(str, image.shape))
            yield Verdict("refused", f"its size, {size}, is half that of the training scans or less")
        if measures["signal"] < _LEAST_SIGNAL:
            yield Verdict("ungradable", "it holds noise and almost no signal")
        if measures["cut_off"] + measures["empty"] > _MOST_LOST:
            is_cut = measures["cut_off"] > measures["empty"]
            yield Verdict("ungradable", "the frame cuts the retina off" if is_cut else "most of it holds no signal")

    def prepare(self, image: "Tensor", size: Sequence[int], preprocess: str, mask: np.ndarray | None) -> "Tensor":
        import torch

        if image.min() == image.max():
            raise InputError("the image is blank")
        return torch.from_numpy(prepare_bscan(as_grey(image.numpy()), size))[None]

    def preparation_text(self, size: str, preprocess: str) -> str:
        return (
            f"A B-scan is cleared of white wedges and print, cropped to the retina's band and resized to {size}.\n"
            "Its brightness is stretched between its 10th and 99.5th percentiles."
        )

    def phantom(self, rng: np.random.Generator, label: int, minority: bool) -> tuple[np.ndarray, np.ndarray]:
        grid = np.mgrid[-2:2:96j, -1:1:128j]
        depth = grid[0] + rng.uniform(-0.15, 0.15) * grid[1] + rng.uniform(0, 0.2) * grid[1] ** 2
        layers = (np.abs(depth) < 0.9) * (0.4 + 0.08 * np.cos(12 * depth)) + 0.4 * (np.abs(depth - 0.8) < 0.1) + 0.08
        lesions = 1.3 * phantom_lesions(rng, grid, label, minority, 0.08)
        return layers + lesions + rng.normal(0, 0.04, depth.shape), lesions
