"""What can be said of one image without knowing the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fas_monai.core.errors import InputError
from fas_monai.core.files import digest
from fas_monai.images.admission.fundus import measure_fundus
from fas_monai.images.admission.volume import measure_volume
from fas_monai.images.decode import AsStored, b_scan_files, decode, decoding, is_dicom_file
from fas_monai.images.dicom import read_header
from fas_monai.images.headers import check_kind, is_angiogram, is_wide_field, names_angiography
from fas_monai.images.retina import bounds, find_retina

# Cached signs are known by this. Raise it with any change to measuring, or to what is read from a header.
VERSION = 4


@dataclass(frozen=True)
class ImageMeasurements:
    """`problem` is why no model could take the image. `unreadable` says that the fault lies with the file.

    `content` is the same for copies of an image, in any lossless format. `wide_field` is None unless a header tells.
    """

    problem: str = ""
    unreadable: bool = False
    shape: list[int] = field(default_factory=list)
    angiogram: bool = False
    measures: dict[str, float] = field(default_factory=dict)
    content: str = ""
    reframed: bool = False
    wide_field: bool | None = None

    @property
    def family(self) -> str:
        return "colour" if "red" in self.measures else "grey"


class Examination(NamedTuple):
    signs: ImageMeasurements
    pixels: np.ndarray | None = None
    retina: np.ndarray | None = None


def _content(pixels: np.ndarray) -> str:
    sample = pixels[(slice(None), *(slice(None, None, length // 128 + 1) for length in pixels.shape[1:]))]
    # The odd factor keeps a level from falling halfway between two integers, where rounding differs by format.
    return digest(np.rint(sample * (1021.37 / (sample.max() or 1))).astype(np.uint16).tobytes())[:32]


def examine_pixels(pixels: np.ndarray) -> Examination:
    retina = find_retina(pixels) if pixels.ndim == 3 else None
    if not (retina.mask.any() if retina else np.ptp(pixels)):
        return Examination(ImageMeasurements("the image is blank"))
    measures = measure_fundus(pixels, retina) if retina else measure_volume(pixels)
    content = _content(pixels[:, *bounds(retina.mask)] if retina else pixels)
    signs = ImageMeasurements(
        "", False, list(pixels.shape[1:]), False, measures, content, bool(retina and retina.reframed)
    )
    return Examination(signs, pixels, retina.mask if retina else None)


def examine(paths: Sequence[Path], spatial_dims: int, as_stored: AsStored | None = None) -> Examination:
    """Decode and measure an image. `paths` is its file or folder, or the DICOM files of one volume."""
    told: dict[str, Any] = {}
    named, unreadable = False, True
    try:
        with decoding():
            first = next(iter(b_scan_files(paths[0])), paths[0]) if paths[0].is_dir() else paths[0]
            if is_dicom_file(first):
                header, unreadable = read_header(first), False
                check_kind(header, spatial_dims)
                told = {"angiogram": is_angiogram(header)}
                if spatial_dims == 2:
                    told["wide_field"], named = is_wide_field(header), names_angiography(header)
                unreadable = True
        pixels = decode(paths, spatial_dims, as_stored)
    except InputError as error:
        return Examination(ImageMeasurements(str(error), unreadable))
    found = examine_pixels(pixels)
    # A protocol such as "Colour + FA" takes colour photographs too, and an angiogram is always grey.
    if named and found.signs.family == "grey":
        told["angiogram"] = True
    return found._replace(signs=replace(found.signs, **told))
