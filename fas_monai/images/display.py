"""A grey DICOM image as a viewer shows it: the Modality LUT, then the VOI LUT or window, then the polarity.

The steps are those of DICOM PS3.3, C.11.1 and C.11.2, and pydicom applies them. It leaves the result on a scale that
depends on the header, so this module's job is to bring that to 0 to 1.
"""

from copy import deepcopy

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut, apply_voi, apply_windowing

# The 12-bit scale of CT. It does not depend on how a scanner stores its values.
_HOUNSFIELD_RANGE = (-1024, 3071)
_WINDOW = ("WindowCenter", "WindowWidth", "VOILUTFunction")


def _macro(data: Dataset, keyword: str) -> Dataset:
    """An enhanced image has these attributes in a functional group, and any other at its top level."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if data.get(groups) and (items := data[groups][0].get(keyword)):
            return items[0]
    return data


def _modality_lut(data: Dataset) -> Dataset:
    stated, lut = _macro(data, "PixelValueTransformationSequence"), Dataset()
    lut.file_meta, lut.ModalityLUTSequence = data.file_meta, stated.get("ModalityLUTSequence") or []
    lut.RescaleSlope, lut.RescaleIntercept = stated.get("RescaleSlope") or 1, stated.get("RescaleIntercept") or 0
    # CT leaves the type out where it is HU.
    lut.RescaleType = stated.get("RescaleType") or ("HU" if data.get("Modality") == "CT" else "US")
    return lut


def _value_range(data: Dataset, lut: Dataset) -> tuple[float, float]:
    """All that the Modality LUT can give. An image without a window is shown over this range."""
    if lut.ModalityLUTSequence:
        return 0, 2 ** lut.ModalityLUTSequence[0].LUTDescriptor[2] - 1
    if lut.RescaleType == "HU":
        return _HOUNSFIELD_RANGE
    lowest = -(2 ** (data.BitsStored - 1)) if data.PixelRepresentation else 0
    ends = apply_modality_lut(np.array([lowest, lowest + 2**data.BitsStored - 1]), lut)
    return ends.min(), ends.max()


def _through_table(values: np.ndarray, table: Dataset, data: Dataset) -> np.ndarray:
    count, first, bits = table.LUTDescriptor
    # pydicom keeps an index in the type of the entries, where it would wrap around.
    lut = Dataset()
    lut.file_meta, lut.VOILUTSequence = data.file_meta, [deepcopy(table)]
    lut.VOILUTSequence[0].LUTDescriptor = [count, 0, 16]
    indices = (np.rint(values) - first).clip(0, (count or 2**16) - 1).astype(np.int64)
    return apply_voi(indices, lut) / (2**bits - 1)


def _through_window(values: np.ndarray, stated: Dataset) -> np.ndarray:
    """pydicom's output has the range of the stored values, which for one unsigned bit is 0 to 1."""
    window = Dataset()
    for keyword in _WINDOW:
        if stated.get(keyword) not in (None, ""):
            setattr(window, keyword, stated.get(keyword))
    window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 1, 0
    return apply_windowing(values, window)


def as_displayed(stored: np.ndarray, data: Dataset) -> np.ndarray:
    """From 0 for black to 1 for white. Of several windows the first is taken, and a table before a window."""
    lut, voi = _modality_lut(data), _macro(data, "FrameVOILUTSequence")
    values = apply_modality_lut(stored.astype(np.int64), lut).astype(np.float64, copy=False)
    if tables := voi.get("VOILUTSequence"):
        values = _through_table(values, tables[0], data)
    elif voi.get("WindowCenter") is not None and voi.get("WindowWidth"):
        values = _through_window(values, voi)
    else:
        low, high = _value_range(data, lut)
        values = (values - low) / (high - low)
    values = values.clip(0, 1).astype(np.float32)
    return 1 - values if data.PhotometricInterpretation == "MONOCHROME1" else values
