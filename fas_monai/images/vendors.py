"""The files of OCT devices: Heidelberg's E2E, VOL and XML exports, through eyepy, and Topcon's FDA."""

import io
import re
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from fas_monai.core.errors import InputError, require_extra
from fas_monai.images.pixels import check_size, stack

_NO_RASTER = {2: "a circular scan", 5: "a radial scan"}  # Heidelberg's codes of scan patterns.


def _check_pattern(pattern: int) -> None:
    if pattern in _NO_RASTER:
        raise InputError(f"it is {_NO_RASTER[pattern]}, and only a line or a raster of parallel B-scans is read")


def _check_one_series(count: int) -> None:
    """eyepy would take the first, though the label may be the other eye's."""
    if count != 1:
        raise InputError(f"it holds {count} OCT series: export each eye's scan to a file of its own")


def _vol(path: Path) -> np.ndarray:
    require_extra("eyepy", "A Heidelberg VOL file", "eyepy")
    from eyepy.core.utils import from_vol_intensity
    from eyepy.io.he import HeVolReader

    check_size([path.stat().st_size // 4])
    file = HeVolReader(path).parsed_file
    _check_pattern(file.scan_pattern)
    return from_vol_intensity(stack([bscan.data for bscan in file.bscans]))


def _e2e(path: Path) -> np.ndarray:
    require_extra("eyepy", "A Heidelberg E2E file", "eyepy")
    from eyepy.core.utils import from_e2e_intensity
    from eyepy.io.he import HeE2eReader

    check_size([path.stat().st_size // 2])
    with HeE2eReader(path) as reader:
        oct_series = [series for series in reader.series if series.get_bscan_meta()]
        _check_one_series(len(oct_series))
        first, slices = oct_series[0].get_bscan_meta()[0], oct_series[0].slices
        _check_pattern(first["scan_pattern"])
        if len(slices) < first["n_bscans"]:  # eyepy stops at a cut in silence.
            raise InputError(f"it is cut short: it has {len(slices)} of its {first['n_bscans']} B-scans")
        return from_e2e_intensity(stack([slices[number].get_bscan() for number in sorted(slices)]))


def _seek_fda_chunk(file: BinaryIO, wanted: bytes) -> None:
    """After a header of 15 bytes, each chunk has its name's length, its name, its size and its data."""
    if file.read(15)[:4] != b"FOCT":
        raise InputError("it is not a Topcon FDA file")
    while name := file.read(int.from_bytes(file.read(1))):
        size = int.from_bytes(file.read(4), "little")
        if name == wanted:
            return
        file.seek(size, io.SEEK_CUR)
    raise InputError(f"it has no B-scans (the chunk {wanted.decode()})")


def _fda(path: Path) -> np.ndarray:
    """eyepy leaves this format to OCT-Converter, which fails under NumPy 2.3 and later."""
    with path.open("rb") as file:
        _seek_fda_chunk(file, b"@IMG_JPEG")
        columns, rows, count = struct.unpack("<9x3I4x", file.read(25))
        check_size((count, rows, columns))
        bscans = []
        for _ in range(count):
            coded = io.BytesIO(file.read(int.from_bytes(file.read(4), "little")))
            with Image.open(coded, formats=("JPEG2000", "JPEG")) as picture:
                if picture.size != (columns, rows):
                    raise InputError("its B-scans do not have the size that it states")
                bscans.append(np.asarray(picture))
    return stack(bscans)


# Each gives (B-scans, rows, columns), with the grey levels that the maker's viewer shows.
VENDOR_READERS = {".e2e": _e2e, ".vol": _vol, ".fda": _fda}


def is_heyex_xml(path: Path) -> bool:
    if path.suffix != ".xml" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<HEDX" in file.read(1024)


def heyex_exports(folder: Path) -> list[Path]:
    return sorted(filter(is_heyex_xml, folder.glob("[!.]*.xml")))


def without_heyex_pictures(folder: Path, files: list[Path]) -> list[Path]:
    """A folder's files, but for the B-scans and localizers that its XML exports name."""
    text = "".join(path.read_text(encoding="utf-8", errors="replace") for path in heyex_exports(folder))
    named = {re.split(r"[\\/]", url)[-1].casefold() for url in re.findall("<ExamURL>([^<]*)<", text)}
    return [file for file in files if file.name.casefold() not in named]


def heyex_pictures(path: Path) -> list[Path]:
    """The B-scans of an XML export, in its order. They lie beside it and a localizer, under names without an order."""
    require_extra("eyepy", "A Heidelberg XML export", "eyepy")
    from eyepy.io.he import HeXmlReader

    reader = HeXmlReader(path)
    _check_one_series(len(reader.xml_root.findall(".//Series/Image/ImageType[Type='OCT']/../..")))
    return [path.with_name(Path(bscan["scan_name"]).name) for bscan in reader.bscan_meta]
