"""Synthetic ophthalmic DICOM files."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset


def code(value, scheme, meaning):
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, scheme, meaning
    return [item]


def ophthalmic(pixels, volume=False, **changes):
    """A change to None removes that attribute."""
    data = Dataset()
    data.file_meta = FileMetaDataset()
    data.SpecificCharacterSet = "ISO_IR 100"
    data.SOPClassUID = uid.OphthalmicTomographyImageStorage if volume else uid.OphthalmicPhotography8BitImageStorage
    data.Modality, data.ImageLaterality, data.InstanceNumber = "OPT" if volume else "OP", "R", 1
    data.PatientName, data.PatientID, data.PatientSex, data.PatientBirthDate = (
        "Synthétic^Phantom",
        "S1",
        "O",
        "19700101",
    )
    data.StudyInstanceUID, data.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    data.StudyDate, data.StudyTime, data.StudyID, data.AccessionNumber = "20240101", "120000", "1", "A1"
    data.set_pixel_data(np.asarray(pixels), "RGB" if pixels.ndim == 3 and not volume else "MONOCHROME2", 8)
    for keyword, value in changes.items():
        if value is None:
            delattr(data, keyword)
        else:
            setattr(data, keyword, value)
    return data


def _item(**values):
    item = Dataset()
    item.update(values)
    return [item]


def in_stack(data, positions, orientation=None):
    """Number the frames of a volume, and place them in the patient if `orientation` is given."""
    frames = [_item(FrameContentSequence=_item(StackID="1", InStackPositionNumber=int(n)))[0] for n in positions]
    data.PerFrameFunctionalGroupsSequence = frames
    if orientation:
        data.SharedFunctionalGroupsSequence = _item(
            PlaneOrientationSequence=_item(ImageOrientationPatient=orientation),
            PixelMeasuresSequence=_item(PixelSpacing=[0.004, 0.012], SliceThickness=1),
        )
        for frame, number in zip(frames, positions, strict=True):
            place = np.cross(orientation[:3], orientation[3:]) * number
            frame.PlanePositionSequence = _item(ImagePositionPatient=place.tolist())
    return data


def save(data, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    return path
