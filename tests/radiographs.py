"""Synthetic radiographs as DICOM: 12 bits, a rescale, a window, and MONOCHROME1."""

import numpy as np
from dicom_files import code, ophthalmic
from pydicom import uid


def grey(stored, photometric="MONOCHROME2", bits=12, **changes):
    """A DX image with these stored values."""
    header = {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX", "ImageLaterality": "L"}
    header |= {"AnatomicRegionSequence": code("72696002", "SCT", "Knee")}
    data = ophthalmic(np.zeros((2, 2), np.uint8), **header | changes)
    data.set_pixel_data(np.asarray(stored), photometric, bits, generate_instance_uid=False)
    return data


def radiograph(picture, **changes):
    """One that a viewer shows as this 8-bit picture."""
    window = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": 2920.5, "WindowWidth": 2041}
    return grey(1000 + 4 * (255 - picture.astype(np.uint16)), "MONOCHROME1", **window | changes)
