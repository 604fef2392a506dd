"""The one image decoder. MONAI's readers give the same pixels another axis order for each format."""

import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from fas_monai.errors import InputError, listing

PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")
ARRAYS = (".npy", ".npz")
NIFTI = (".nii", ".nii.gz")
DICOM = (".dcm", ".dicom")
MAX_VALUES = 500_000_000
_JPEG_FAMILY = tuple(f"1.2.840.10008.1.2.4.{kind}" for kind in (5, 7, 8, 90, 91))
_NPZ_KEYS = {2: ("slo_fundus", "image"), 3: ("oct_bscans", "image")}


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def is_dicom(path: Path) -> bool:
    """Devices write DICOM files with any name, so look for the marker after the preamble."""
    if has_suffix(path, DICOM):
        return True
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def natural_order(path: Path) -> list[str | int]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path).casefold()))]


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_VALUES:
        raise InputError(f"its shape {tuple(shape)} is over the limit of {MAX_VALUES:,} values")
    if not math.prod(shape):
        raise InputError("the image is empty")


def _unit_range(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "buif":
        raise InputError(f"it holds {values.dtype} values, not real numbers")
    if values.dtype.kind == "u" and values.dtype.itemsize <= 2:
        return values.astype(np.float32) / np.iinfo(values.dtype).max
    values = values.astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError("it holds NaN or infinite values")
    # Other types state no range. The preprocessing does not depend on the scale, so the choice changes no score.
    values -= min(values.min(), 0)
    top = values.max()
    return values / (1 if top <= 1 else max(top, 255))


def _over_black(pixels: np.ndarray) -> np.ndarray:
    return pixels[..., :3] * pixels[..., 3:] if pixels.shape[-1] == 4 else pixels


# Each reader below returns values from 0 to 1 with shape (frames, rows, columns, 1 or 3).


def _picture(path: Path) -> np.ndarray:
    frames = []
    with Image.open(path, formats=("JPEG", "PNG", "TIFF", "BMP")) as file:
        paged = file.format == "TIFF"
        _check_size((getattr(file, "n_frames", 1) if paged else 1, file.height, file.width))
        for frame in ImageSequence.Iterator(file) if paged else [file]:
            image = ImageOps.exif_transpose(frame)
            if image.mode in ("1", "LA"):
                image = image.convert("L" if image.mode == "1" else "RGBA")
            elif image.mode not in ("L", "RGB", "F") and not image.mode.startswith("I"):
                image = image.convert("RGBA")
            frames.append(_over_black(_unit_range(np.atleast_3d(np.asarray(image)))))
    return _stack(frames)


def _stack(frames: list[np.ndarray]) -> np.ndarray:
    if len(shapes := {frame.shape for frame in frames}) > 1:
        raise InputError(f"its frames differ in size: {listing(sorted(shapes))}")
    return np.stack(frames)


def _dicom(path: Path) -> np.ndarray:
    import pydicom

    data = pydicom.dcmread(path, defer_size="1 MB")  # The pixels wait until their size has been checked.
    if "PixelData" not in data:
        raise InputError("the DICOM file holds no image, or is cut short")
    device = f"{data.get('Manufacturer', '')} {data.get('ManufacturerModelName', '')}".casefold()
    if "cirrus" in device and data.file_meta.TransferSyntaxUID in pydicom.uid.JPEG2000TransferSyntaxes:
        raise InputError("Zeiss Cirrus exports scramble their JPEG 2000 stream: export the scan uncompressed")
    shape = (int(data.get("NumberOfFrames") or 1), data.Rows, data.Columns)
    _check_size((*shape, data.SamplesPerPixel))
    if data.file_meta.TransferSyntaxUID.startswith(_JPEG_FAMILY):
        # A decoder fills the rest of a stream that was cut short with grey, and only warns.
        frames = pydicom.encaps.generate_frames(data.PixelData, number_of_frames=shape[0])
        if not all(b"\xff\xd9" in frame.rstrip(b"\0")[-64:] for frame in frames):
            raise InputError("its compressed pixels are cut short")
    pixels = data.pixel_array  # pydicom turns YBR and planar data into interleaved RGB.
    if data.PhotometricInterpretation == "PALETTE COLOR":
        return _over_black(_unit_range(pydicom.pixels.apply_color_lut(pixels, data))).reshape(*shape, -1)
    lowest = -(2 ** (data.BitsStored - 1)) if data.PixelRepresentation else 0
    values = (pixels.astype(np.float32) - lowest) / (2**data.BitsStored - 1)
    return (1 - values if data.PhotometricInterpretation == "MONOCHROME1" else values).reshape(*shape, -1)


def _arranged(values: np.ndarray, spatial_dims: int) -> np.ndarray:
    """Give an array that names no axes the readers' shape."""
    if values.ndim == spatial_dims + 1 and values.shape[-1] not in (1, 3, 4) and values.shape[0] in (1, 3, 4):
        values = np.moveaxis(values, 0, -1)
    if values.ndim == spatial_dims:
        values = values[..., None]
    if values.ndim != spatial_dims + 1 or values.shape[-1] not in (1, 3, 4) or min(values.shape[-3:-1]) <= 4:
        raise InputError(f"its shape {values.shape[:4]} is not that of a {spatial_dims}D image")
    return _over_black(_unit_range(values)).reshape(-1, *values.shape[-3:-1], min(values.shape[-1], 3))


def _npz(path: Path, spatial_dims: int) -> np.ndarray:
    with zipfile.ZipFile(path) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
        keys = [key for key in _NPZ_KEYS[spatial_dims] if key in members][:1]
        shapes = {}
        for key in keys or members:
            with archive.open(members[key]) as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shapes[key] = read_header(file)[0]
        keys = keys or [key for key, shape in shapes.items() if len(shape) >= spatial_dims]
        if len(keys) != 1:
            raise InputError(f"it is unclear which of its arrays ({listing(members)}) to read: name one 'image'")
        _check_size(shapes[keys[0]])
        with archive.open(members[keys[0]]) as file:
            return _arranged(np.lib.format.read_array(file, allow_pickle=False), spatial_dims)


def _npy(path: Path, spatial_dims: int) -> np.ndarray:
    values = np.lib.format.open_memmap(path, mode="r")  # It refuses pickled objects.
    _check_size(values.shape)
    return _arranged(np.asarray(values), spatial_dims)


def _nifti(path: Path, spatial_dims: int) -> np.ndarray:
    import nibabel

    image = nibabel.load(path)
    if not isinstance(image, nibabel.Nifti1Image):
        raise InputError("it is not a NIfTI image")
    _check_size(image.shape)
    values = np.asarray(image.dataobj).squeeze()
    # Converters store (columns, rows, B-scans) and scripts often (B-scans, rows, columns).
    # A scan has fewer B-scans than columns, which tells the two apart.
    if values.ndim == 2 or (values.ndim == 3 == spatial_dims and values.shape[2] <= values.shape[0]):
        values = values.T
    return _arranged(values, spatial_dims)


def _b_scans(folder: Path) -> np.ndarray:
    files = sorted(
        (f for f in folder.iterdir() if f.is_file() and f.name[0] != "." and (has_suffix(f, PICTURES) or is_dicom(f))),
        key=natural_order,
    )
    if not files:
        raise InputError("the folder holds no B-scans")
    if all(is_dicom(file) for file in files):
        import pydicom

        numbers = [pydicom.dcmread(file, stop_before_pixels=True).get("InstanceNumber") for file in files]
        if None not in numbers and len(set(numbers)) == len(files):
            files = [file for _, file in sorted(zip(numbers, files, strict=True))]
    frames: list[np.ndarray] = []
    for file in files:
        frames.extend(_frames(file, 2))
        _check_size((len(files), *frames[0].shape))
    if len(frames) != len(files):
        raise InputError("the folder holds volumes, not single B-scans")
    return _stack(frames)


def _frames(path: Path, spatial_dims: int) -> np.ndarray:
    if not path.exists():
        raise InputError("there is no such file")
    if path.is_dir():
        if spatial_dims == 2:
            raise InputError("it is a folder, and this model takes 2D pictures")
        return _b_scans(path)
    if has_suffix(path, ARRAYS):
        return (_npy if has_suffix(path, (".npy",)) else _npz)(path, spatial_dims)
    if has_suffix(path, NIFTI):
        return _nifti(path, spatial_dims)
    return _dicom(path) if is_dicom(path) else _picture(path)


def decode(path: str | Path, spatial_dims: int) -> np.ndarray:
    """Read an image as float32 from 0 to 1: (1 or 3, rows, columns) in 2D, (1, B-scans, rows, columns) in 3D."""
    try:
        frames = _frames(Path(path), spatial_dims)
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # The decoders raise a dozen types for a damaged file.
        raise InputError(f"it cannot be decoded ({' '.join(str(error).split())[:200]})") from error
    if spatial_dims == 2:
        if len(frames) > 1:
            raise InputError(f"it is a volume of {len(frames)} frames, and this model takes 2D pictures")
        return np.ascontiguousarray(np.moveaxis(frames[0], -1, 0))
    if len(frames) == 1:
        raise InputError("it is a single picture, and this model takes volumes")
    return frames.mean(axis=-1)[None]
