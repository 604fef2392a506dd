"""The one image decoder. MONAI's readers give the same pixels another axis order for each format."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fas_monai.core.errors import InputError, listing
from fas_monai.images.dicom import is_dicom, read_frames, read_header
from fas_monai.images.nifti import NIFTI, read_nifti
from fas_monai.images.pixels import check_size, over_black, stack, unit_range, without_gaps
from fas_monai.images.series import (
    Part,
    check_ends,
    check_names,
    check_one_volume,
    check_whole,
    frame_order,
    natural_order,
)
from fas_monai.images.vendors import VENDOR_READERS, heyex_exports, heyex_pictures, is_heyex_xml

PICTURES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".jp2", ".j2k", ".jpx", ".jpf", ".j2c")
ARRAYS = (".npy", ".npz")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "JPEG2000")
_NPZ_KEYS = {2: ("slo_fundus", "image"), 3: ("oct_bscans", "image")}
_NEW_SUBFILE_TYPE = 254


# For a model that learned from NIfTI files without regard to their affine. They are read so again, and images of
# other formats get the axes in "flips" reversed to match.
AsStored: TypeAlias = dict[str, list[bool]]


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def is_dicom_file(path: Path) -> bool:
    return path.is_file() and not has_suffix(path, ARRAYS + NIFTI) and is_dicom(path)


def pages(file: Any) -> list[int]:
    """The pages of an open image file, without its thumbnails. A second page of a JPEG is always a preview."""
    sizes = {}
    for page in range(getattr(file, "n_frames", 1) if file.format in ("TIFF", "WEBP") else 1):
        file.seek(page)
        if not (file.format == "TIFF" and file.tag_v2.get(_NEW_SUBFILE_TYPE, 0) & 1):
            sizes[page] = file.width * file.height
    return [page for page, size in sizes.items() if 2 * size > max(sizes.values())] or [0]


def _picture(path: Path) -> np.ndarray:
    frames = []
    with Image.open(path, formats=_FORMATS) as file:
        for page in (kept := pages(file)):
            file.seek(page)
            check_size((len(kept), file.height, file.width, 3 if file.mode == "P" else len(file.getbands())))
            image = ImageOps.exif_transpose(file)
            if image.mode in ("1", "LA"):
                image = image.convert("L" if image.mode == "1" else "RGBA")
            elif image.mode not in ("L", "RGB", "F") and not image.mode.startswith("I"):
                image = image.convert("RGBA")
            frames.append(np.atleast_3d(np.asarray(image)))
    if len({frame.shape[-1] for frame in frames}) > 1:
        raise InputError("some of its pages are in colour and some are grey")
    return stack(frames)


def _scaled(frames: np.ndarray, spatial_dims: int, fixed_scale: bool) -> np.ndarray:
    """All frames share one scale, which a type without a range takes from its values."""
    return over_black(unit_range(without_gaps(frames) if spatial_dims == 3 else frames, fixed_scale))


def _arranged(values: np.ndarray, spatial_dims: int, fixed_scale: bool) -> np.ndarray:
    """Give an array that names no axes the readers' shape."""
    if values.ndim == spatial_dims + 1 and values.shape[-1] not in (1, 3, 4) and values.shape[0] in (1, 3, 4):
        values = np.moveaxis(values, 0, -1)
    if values.ndim == spatial_dims:
        values = values[..., None]
    if values.ndim != spatial_dims + 1 or values.shape[-1] not in (1, 3, 4) or min(values.shape[-3:-1]) <= 4:
        raise InputError(f"its shape {values.shape[:4]} is not that of a {spatial_dims}D image")
    return _scaled(values, spatial_dims, fixed_scale).reshape(-1, *values.shape[-3:-1], min(values.shape[-1], 3))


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
        check_size(shapes[keys[0]])
        with archive.open(members[keys[0]]) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def _npy(path: Path) -> np.ndarray:
    values = np.lib.format.open_memmap(path, mode="r")  # It refuses pickled objects.
    check_size(values.shape)
    return np.asarray(values)


def b_scan_files(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if file.is_file() and file.name[0] != "." and file.name != "DICOMDIR")
    return sorted((file for file in files if has_suffix(file, PICTURES) or is_dicom_file(file)), key=natural_order)


def _dicom_volume(files: Sequence[Path]) -> np.ndarray:
    headers = {file: read_header(file) for file in files}
    check_whole(headers)
    paths, order = frame_order([Part.of(*pair) for pair in headers.items()])
    if len(paths) == 1:
        return read_frames(paths[0])
    check_size((len(order), headers[paths[0]].Rows, headers[paths[0]].Columns))
    return np.concatenate([read_frames(path) for path in paths])[order]


def _heyex_export(path: Path, fixed_scale: bool) -> np.ndarray:
    frames: list[np.ndarray] = []
    for file in (files := heyex_pictures(path)):
        if not file.is_file():
            raise InputError(f"its B-scan {file.name} is missing")
        frames.extend(_picture(file))
        check_size((len(files), *frames[0].shape))
    return _scaled(stack(frames), 3, fixed_scale)


def _folder(folder: Path, fixed_scale: bool) -> np.ndarray:
    if exports := heyex_exports(folder):
        if len(exports) > 1:
            raise InputError(f"the folder holds {len(exports)} Heidelberg exports: name the XML file of one")
        return _heyex_export(exports[0], fixed_scale)
    if not (files := b_scan_files(folder)):
        raise InputError("the folder holds no B-scans")
    if all(map(is_dicom_file, files)):
        check_one_volume([Part.of(file, read_header(file)) for file in files])
        return _dicom_volume(files)
    check_names(files)
    frames: list[np.ndarray] = []
    for file in files:
        frames.extend(read_frames(file) if is_dicom(file) else _picture(file))
        check_size((len(files), *frames[0].shape))
    if len(frames) != len(files):
        raise InputError("the folder holds volumes, not single B-scans")
    if len({(frame.dtype, frame.shape[-1]) for frame in frames}) > 1:
        frames = [_scaled(frame, 3, fixed_scale).mean(axis=-1, keepdims=True) for frame in frames]
    check_ends(volume := _scaled(stack(frames), 3, fixed_scale), [file.name for file in files])
    return volume


def _frames(path: Path, spatial_dims: int, by_affine: bool, fixed_scale: bool) -> np.ndarray:
    """The values, with shape (frames, rows, columns, 1 or 3)."""
    if not path.exists():
        raise InputError("there is no such file")
    if path.is_dir():
        if spatial_dims == 2 and not heyex_exports(path):
            raise InputError("it is a folder, and this model takes 2D images")
        return _folder(path, fixed_scale)
    if not path.is_file():
        raise InputError("it cannot be opened as a file")
    if has_suffix(path, ARRAYS):
        values = _npy(path) if has_suffix(path, (".npy",)) else _npz(path, spatial_dims)
        return _arranged(values, spatial_dims, fixed_scale)
    if has_suffix(path, NIFTI):
        return _arranged(read_nifti(path, spatial_dims, by_affine), spatial_dims, fixed_scale)
    if read := VENDOR_READERS.get(path.suffix.lower()):
        return unit_range(read(path))[..., None]
    if is_heyex_xml(path):
        return _heyex_export(path, fixed_scale)
    if is_dicom(path):
        return _dicom_volume([path]) if spatial_dims == 3 else read_frames(path)
    frames = _scaled(_picture(path), spatial_dims, fixed_scale)
    check_ends(frames, ["its first page", "its last page"])
    return frames


@contextmanager
def decoding() -> Iterator[None]:
    """The decoders raise a dozen types for a damaged file, and warn of values that break a standard."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (InputError, ImportError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise InputError("it cannot be decoded: it is damaged, or in no supported image format") from error
    except Exception as error:
        raise InputError(f"it cannot be decoded ({' '.join(str(error).split())[:200]})") from error


def decode_b_scans(path: Path, fixed_scale: bool = False) -> np.ndarray:
    """As (B-scans, 1 or 3, rows, columns). They keep their colours, by which a line that was drawn on them is known."""
    with decoding():
        return np.moveaxis(_frames(path, 3, True, fixed_scale), -1, 1)


def decode(
    source: str | Path | Sequence[Path], spatial_dims: int, as_stored: AsStored | None = None, fixed_scale: bool = False
) -> np.ndarray:
    """Read an image as float32 from 0 to 1: (1 or 3, rows, columns) in 2D, (1, B-scans, rows, columns) in 3D.

    `source` is a file, a folder of B-scans, or the DICOM files of one volume. `fixed_scale` is that of `unit_range`.
    """
    paths = [Path(source)] if isinstance(source, (str, Path)) else source
    with decoding():
        by_affine = as_stored is None
        frames = _dicom_volume(paths) if len(paths) > 1 else _frames(paths[0], spatial_dims, by_affine, fixed_scale)
    if spatial_dims == 2 and len(frames) > 1:
        raise InputError(f"it is a volume of {len(frames)} frames, and this model takes 2D images")
    if spatial_dims == 3 and len(frames) == 1:
        raise InputError("it is a single image, and this model takes volumes")
    image = np.moveaxis(frames[0], -1, 0) if spatial_dims == 2 else frames.mean(axis=-1)[None]
    if as_stored and not has_suffix(paths[0], NIFTI):
        image = np.flip(image, tuple(np.flatnonzero(as_stored["flips"]) + 1))
    return np.ascontiguousarray(image)
