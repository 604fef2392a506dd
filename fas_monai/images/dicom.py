"""A DICOM file's header and frames."""

import math
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid

from fas_monai.core.errors import InputError
from fas_monai.images.pixels import check_size, over_black, unit_range, without_gaps

_JPEG_FAMILY = tuple(f"1.2.840.10008.1.2.4.{kind}" for kind in (5, 7, 8, 90, 91))
_STREAM_STARTS = (b"\xff\xd8\xff", b"\xff\x4f\xff", b"\0\0\0\x0cjP")


def is_dicom(path: Path) -> bool:
    """Devices write DICOM with any name. Without the preamble, it starts with an early tag of group 2 or 8."""
    if path.name.lower().endswith((".dcm", ".dicom")):
        return True
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or (start[:2] in (b"\2\0", b"\x08\0") and start[2:4] <= b"\x18\0" and not start[3])


def read_header(path: Path) -> Dataset:
    return pydicom.dcmread(path, stop_before_pixels=True, force=True)


def frame_count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _frame_contents(header: Dataset) -> list[Dataset]:
    groups = header.get("PerFrameFunctionalGroupsSequence") or ()
    return [content for group in groups for content in group.get("FrameContentSequence") or ()]


def stack_positions(header: Dataset) -> list[int]:
    """Each frame's position in its volume, from 1, or nothing if the header does not say."""
    positions = [content.get("InStackPositionNumber") for content in _frame_contents(header)]
    return positions if len(positions) == frame_count(header) and None not in positions else []


def stacks(header: Dataset) -> set[str]:
    return {str(content.get("StackID", "")) for content in _frame_contents(header)}


def _check_count(data: Dataset, found: float) -> None:
    if found != frame_count(data):
        stated = f"is {data.NumberOfFrames}" if data.get("NumberOfFrames") else "is missing"
        raise InputError(f"its frame count (Number of Frames) {stated}, and it holds {found:g} frames")


def _check_stream(data: Dataset) -> None:
    """Decoders pass over frames beyond the count, and fill a stream that was cut short with grey."""
    if not data.file_meta.TransferSyntaxUID.is_compressed:
        frame_bytes = pydicom.pixels.utils.get_expected_length(data) / frame_count(data)
        found = len(data.PixelData) / frame_bytes
        if found >= frame_count(data) + 1 or found.is_integer():
            _check_count(data, math.floor(found))
    elif data.file_meta.TransferSyntaxUID.startswith(_JPEG_FAMILY):
        fragments = pydicom.encaps.generate_fragments(data.PixelData)
        if found := sum(fragment.startswith(_STREAM_STARTS) for fragment in fragments):
            _check_count(data, found)
        frames = pydicom.encaps.generate_frames(data.PixelData, number_of_frames=frame_count(data))
        if not all(b"\xff\xd9" in frame.rstrip(b"\0")[-64:] for frame in frames):
            raise InputError("its compressed pixels are cut short")
    if groups := data.get("PerFrameFunctionalGroupsSequence"):
        _check_count(data, len(groups))


def read_stored(path: Path) -> tuple[np.ndarray, Dataset]:
    """The stored values, once they agree with the header, and the data set."""
    data = pydicom.dcmread(path, defer_size="1 MB", force=True)  # The pixels wait until their size has been checked.
    if "PixelData" not in data:
        raise InputError("the DICOM file holds no image, or is cut short")
    if "TransferSyntaxUID" not in data.file_meta:
        implicit = data.original_encoding[0]
        data.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    device = f"{data.get('Manufacturer', '')} {data.get('ManufacturerModelName', '')}".casefold()
    if "cirrus" in device and data.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes:
        raise InputError("Zeiss Cirrus exports scramble their JPEG 2000 stream: export the scan uncompressed")
    check_size((frame_count(data), data.Rows, data.Columns, data.SamplesPerPixel))
    _check_stream(data)
    if len(stacks(data)) > 1:
        raise InputError(f"it holds {len(stacks(data))} stacks of frames, not one volume")
    pixels = data.pixel_array  # pydicom turns YBR and planar data into interleaved RGB.
    _check_count(data, pixels.size / (data.Rows * data.Columns * data.SamplesPerPixel))
    return pixels, data


def read_frames(path: Path) -> np.ndarray:
    """Values from 0 to 1 with shape (frames, rows, columns, 1 or 3), in the order of their stack."""
    pixels, data = read_stored(path)
    shape = (frame_count(data), data.Rows, data.Columns)
    if data.PhotometricInterpretation == "PALETTE COLOR":
        values = over_black(unit_range(pydicom.pixels.apply_color_lut(pixels, data)))
    else:
        if shape[0] > 1 and (padding := data.get("PixelPaddingValue")):
            pixels = without_gaps(pixels, pixels == padding)
        lowest = -(2 ** (data.BitsStored - 1)) if data.PixelRepresentation else 0
        values = pixels.astype(np.float32)
        values -= lowest  # In place, since a volume may take hundreds of megabytes.
        values /= 2**data.BitsStored - 1
        values = 1 - values if data.PhotometricInterpretation == "MONOCHROME1" else values
    values, positions = values.reshape(*shape, -1), stack_positions(data)
    return values if positions == sorted(positions) else values[np.argsort(positions, kind="stable")]
