"""What can be said of one image without knowing the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fas_monai.core.errors import InputError
from fas_monai.core.files import digest
from fas_monai.images.decode import AsStored, b_scan_files, decoding, is_dicom_file
from fas_monai.images.dicom import read_header

if TYPE_CHECKING:
    from fas_monai.images.kinds.base import ImageKind

# Part of the key of cached measurements. Raise it with any change to measuring, or to what is read from a header.
VERSION = 4


@dataclass(frozen=True)
class ImageMeasurements:
    """`problem` is why no model could take the image. `unreadable` says that the fault lies with the file.

    `content` is the same for copies of an image, in any lossless format. `wide_field` is None unless a header tells.
    `modality` is the DICOM header's, for a kind that leaves it to each model.
    """

    problem: str = ""
    unreadable: bool = False
    shape: list[int] = field(default_factory=list)
    angiogram: bool = False
    measures: dict[str, float] = field(default_factory=dict)
    content: str = ""
    reframed: bool = False
    wide_field: bool | None = None
    modality: str = ""

    @property
    def family(self) -> str:
        return "colour" if "red" in self.measures else "grey"


class Examination(NamedTuple):
    """`retina` is the mask of the part that was measured, for a kind of image that has one."""

    measurements: ImageMeasurements
    pixels: np.ndarray | None = None
    retina: np.ndarray | None = None


BLANK = Examination(ImageMeasurements("the image is blank"))


def content_digest(pixels: np.ndarray) -> str:
    """The same for copies of an image in any lossless format."""
    sample = pixels[(slice(None), *(slice(None, None, length // 128 + 1) for length in pixels.shape[1:]))]
    # The odd factor keeps a level from falling halfway between two integers, where rounding differs by format.
    return digest(np.rint(sample * (1021.37 / (sample.max() or 1))).astype(np.uint16).tobytes())[:32]


def examine(paths: Sequence[Path], kind: "ImageKind", as_stored: AsStored | None = None) -> Examination:
    """Decode and measure an image. `paths` is its file or folder, or the DICOM files of one volume."""
    header, unreadable = None, True
    try:
        with decoding():
            first = next(iter(b_scan_files(paths[0])), paths[0]) if paths[0].is_dir() else paths[0]
            if is_dicom_file(first):
                header, unreadable = read_header(first), False
                kind.check_header(header)
        unreadable = True
        found = kind.examine(kind.decode(paths, as_stored))
        if header is not None:
            unreadable = False
            with decoding():  # pydicom parses a value only when it is used.
                found = found._replace(measurements=kind.with_header(found.measurements, header))
    except InputError as error:
        return Examination(ImageMeasurements(str(error), unreadable))
    return found
