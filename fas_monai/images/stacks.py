"""An OCT volume read as a stack of B-scans, one at a time, for a model that was trained on single ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydicom import Dataset

from fas_monai.core.errors import InputError
from fas_monai.images.admission import Examination, ImageMeasurements
from fas_monai.images.decode import PICTURES, b_scan_files, decode_b_scans, decoding, has_suffix, is_dicom_file, pages
from fas_monai.images.dicom import frame_count, read_frames, read_header, stack_positions
from fas_monai.images.kinds.base import ImageKind
from fas_monai.images.series import Part, check_names, check_one_volume, check_whole, frame_order
from fas_monai.images.vendors import heyex_exports


class BScan(NamedTuple):
    """One B-scan of a volume. It has `pixels`, channel first, or else the `problem` for which it has none.

    `number` is its place in the volume, and `frame` its stored place in a DICOM file of several. Both start at 1.
    """

    number: int
    file: Path
    frame: int | None = None
    pixels: np.ndarray | None = None
    header: Dataset | None = None
    problem: str = ""

    def examine(self, kind: ImageKind) -> Examination:
        """As `admission.examine` does a file."""
        try:
            if self.pixels is None:
                raise InputError(self.problem)
            found = kind.examine(self.pixels)
            if self.header is None:
                return found
            with decoding():
                kind.check_header(self.header)
                return found._replace(measurements=kind.with_header(found.measurements, self.header))
        except InputError as error:
            return Examination(ImageMeasurements(str(error), self.pixels is None))


class Volume(NamedTuple):
    """`b_scans` decodes one file at a time. `gap` says why some are missing or in doubt, if the headers show that."""

    b_scans: Iterator[BScan]
    gap: str = ""


def _of_single_images(files: Sequence[Path], kind: ImageKind, fixed_scale: bool) -> Iterator[BScan]:
    for number, file in enumerate(files, 1):
        try:
            yield BScan(number, file, pixels=kind.decode(file, fixed_scale=fixed_scale))
        except InputError as error:
            yield BScan(number, file, problem=str(error))


def _of_instances(headers: dict[Path, Dataset], numbers: Iterator[int]) -> Iterator[BScan]:
    for file, header in headers.items():
        frames, problem, count = None, "", frame_count(header)
        try:
            with decoding():
                frames = read_frames(file)
        except InputError as error:
            if len(headers) == 1:
                raise
            problem = str(error)
        stored = np.argsort(stack_positions(header) or range(count), kind="stable") + 1
        for index, frame in enumerate(stored.tolist()):
            pixels = None if frames is None else np.moveaxis(frames[index], -1, 0).copy()
            yield BScan(next(numbers), file, frame if count > 1 else None, pixels, header, problem)


def _dicom_volume(files: Sequence[Path], kind: ImageKind) -> Volume:
    """A part of a volume is read too, since one of its B-scans may refer."""
    headers, gap = {file: read_header(file) for file in files}, ""
    kind.check_header(headers[files[0]])
    parts = [Part.of(*pair) for pair in headers.items()]
    if len({part.path.parent for part in parts}) == 1:
        check_one_volume(parts)
    try:
        check_whole(headers)
        paths, order = frame_order(parts)
    except InputError as error:
        distinct = {(part.instance, part.number): part for part in parts}.values()
        ordered = sorted(distinct, key=lambda part: (min(part.positions, default=0), part.number or 0))
        paths, order, gap = [part.path for part in ordered], np.arange(sum(p.frames for p in ordered)), str(error)
    numbers = iter((np.argsort(order) + 1).tolist())
    return Volume(_of_instances({path: headers[path] for path in paths}, numbers), gap)


def is_single_picture(path: Path) -> bool:
    if not has_suffix(path, (".tif", ".tiff", ".webp")):
        return has_suffix(path, PICTURES)
    with Image.open(path) as file:
        return len(pages(file)) == 1


def _whole_file(path: Path, kind: ImageKind, fixed_scale: bool) -> Volume | None:
    """Only its shape tells an array of B-scans from one B-scan, so both readings are tried."""
    try:
        scans = decode_b_scans(path, fixed_scale)
    except InputError as as_volume:
        try:
            kind.decode(path)
        except InputError:
            raise as_volume from None
        return None
    if len(scans) == 1:
        return None
    return Volume(BScan(number, path, pixels=pixels.copy()) for number, pixels in enumerate(scans, 1))


def open_volume(paths: Sequence[Path], kind: ImageKind, fixed_scale: bool = False) -> Volume | None:
    """A file, a folder or the DICOM files of one volume. None for a file that holds a single image."""
    path = paths[0]
    with decoding():
        if path.is_dir() and not heyex_exports(path):
            if not (files := b_scan_files(path)):
                raise InputError("the folder holds no B-scans")
            if all(map(is_dicom_file, files)):
                return _dicom_volume(files, kind)
            check_names(files)
            return Volume(_of_single_images(files, kind, fixed_scale))
        if len(paths) > 1 or is_dicom_file(path):
            return _dicom_volume(paths, kind) if len(paths) > 1 or frame_count(read_header(path)) > 1 else None
        return None if not path.exists() or is_single_picture(path) else _whole_file(path, kind, fixed_scale)
