"""Synthetic files in the layouts of OCT devices, written byte by byte and without their readers."""

import io
import struct

import numpy as np
from PIL import Image


def reflectance(grey):
    """Heidelberg stores linear values, which eyepy shows on this logarithmic scale."""
    return (np.exp(grey / 255 * 8.285 - 8.3) - 2.44e-4).astype("<f4")


def write_vol(path, values, pattern=3):
    count, rows, columns = values.shape
    header = struct.pack("<12s3I3d2I2d", b"HSF-OCT-103", columns, count, rows, 0.01, 0.1, 0.004, 8, 8, 0.01, 0.01)
    header += struct.pack("<Id4sQiI", 30, 0, b"OD", 130 * 10**15, pattern, 256 + 4 * columns)
    bscan_header = struct.pack("<12sI4d2I", b"HSF-BS-103", 256 + 4 * columns, 0, 0, 6, 0, 1, 256)
    bscans = (bscan_header.ljust(256 + 4 * columns, b"\0") + bscan.tobytes() for bscan in values)
    path.write_bytes(header.ljust(2048, b"\0") + bytes(64) + b"".join(bscans))
    return path


def _e2e_floats(values):
    """Six bits of exponent over ten of mantissa, in the bit order in which eyepy reads them."""
    fraction, exponent = np.frexp(values)
    mantissa = ((2 * fraction - 1) * 1024).astype(int)
    reverse = sum(((mantissa >> bit) & 1) << (9 - bit) for bit in range(10))
    return ((exponent + 62) << 10 | reverse).astype("<u2").tobytes()


def write_e2e(path, *series, pattern=3, kept=None):
    """The B-scans are stored from the last to the first. `kept` leaves out all after so many."""
    entries = []
    for number, values in enumerate(series, 1):
        count, rows, columns = values.shape
        for index, bscan in reversed(list(enumerate(values[:kept]))):
            meta = struct.pack("<4x2I52x3I", rows, columns, count, index, pattern).ljust(256, b"\0")
            image = struct.pack("<5I", 2 * bscan.size, 35652097, bscan.size, rows, columns) + _e2e_floats(bscan)
            entries += [(number, 2 * index, 10004, meta), (number, 2 * index, 2**30, image)]
    directory, data, start = b"", b"", 36 + 52 + 52 + 44 * len(entries)
    for number, slice_id, kind, item in entries:
        ids = struct.pack("<4i2H2I", 1, 1, number, slice_id, 1, 0, kind, 0)
        directory += struct.pack("<4I", 0, start + len(data), len(item), 0) + ids
        data += struct.pack("<12s5I", b"MDbData", 0, 0, 0, len(item), 0) + ids + item
    headers = (struct.pack("<12sI20x4I", name, 100, len(entries), 88, 0, 0) for name in (b"MDbMDir", b"MDbDir"))
    path.write_bytes(struct.pack("<12sI20x", b"CMDb", 100) + b"".join(headers) + directory + data)
    return path


def write_xml(folder, *series, name="export.xml"):
    """The pictures get names in no order, and each series has a localizer."""
    folder.mkdir(exist_ok=True)
    rng, text = np.random.default_rng(list(name.encode())), ""
    for grey in series:
        text += "<Series><ID>1</ID><Laterality>R</Laterality>"
        for kind, pixels in [("LOCALIZER", np.full((9, 9), 99, np.uint8)), *(("OCT", bscan) for bscan in grey)]:
            Image.fromarray(pixels).convert("RGB").save(folder / (file := f"{rng.integers(2**32):08X}.tif"))
            text += f"<Image><ImageType><Type>{kind}</Type></ImageType>"
            text += f"<ImageData><ExamURL>file:///C:\\export\\{file}</ExamURL></ImageData></Image>"
        text += "</Series>"
    text = f'<?xml version="1.0"?><HEDX><BODY><Patient><Study>{text}</Study></Patient></BODY></HEDX>'
    (folder / name).write_text(text)
    return folder / name


def write_fda(path, grey):
    count, rows, columns = grey.shape
    pictures = struct.pack("<B6I", 2, 0, 0, columns, rows, count, 0)
    for bscan in grey:
        Image.fromarray(bscan).save(coded := io.BytesIO(), "JPEG2000", no_jp2=True)
        pictures += struct.pack("<I", coded.tell()) + coded.getvalue()
    chunks = {b"@FDA_FILE_INFO": bytes(40), b"@IMG_JPEG": pictures}
    body = b"".join(bytes([len(name)]) + name + struct.pack("<I", len(data)) + data for name, data in chunks.items())
    path.write_bytes(struct.pack("<7s2I", b"FOCTFDA", 2, 1000) + body + b"\0")
    return path
