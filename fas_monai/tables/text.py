"""A text file's lines, within the limits of a table."""

import gzip
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from bs4 import UnicodeDammit

from fas_monai.core.errors import InputError

logger = logging.getLogger(__name__)

MAX_ROWS = 10_000_000
MAX_BYTES = 2**32
HEADER_WITHIN = 50
_READ = ("utf-8", "utf-16le", "utf-16be", "windows-1252")


def _blocks(path: Path) -> Iterator[bytes]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while block := file.read(1 << 22):
                yield block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}.") from error


def _check_size(path: Path) -> None:
    """Only counts, and stores nothing."""
    lines = size = 0
    for block in _blocks(path):
        lines, size = lines + max(block.count(b"\n"), block.count(b"\r")), size + len(block)
        if lines > MAX_ROWS + HEADER_WITHIN or size > MAX_BYTES:
            limit = "4 GiB" if size > MAX_BYTES else f"{MAX_ROWS:,} rows"
            raise InputError(f"{path} is over the limit of {limit}. Split it, or use a sample.")


def read_text(path: Path, encoding: str | None) -> str:
    _check_size(path)
    data = b"".join(_blocks(path))
    advice = "Name its encoding, such as --encoding cp1252 or --encoding shift_jis, or save it as 'CSV UTF-8' or .xlsx."
    if encoding:
        try:
            return data.decode(encoding).removeprefix("\ufeff")
        except LookupError as error:
            raise InputError(f"--encoding is {encoding!r}, which names no text encoding. Try cp1252.") from error
        except UnicodeError as error:
            raise InputError(f"{path} is not {encoding} text. {advice}") from error
    if len(data) <= len("\ufeff".encode()):
        return ""
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    if text.original_encoding not in _READ or text.contains_replacement_characters:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. {advice}")
    if text.original_encoding != "utf-8":
        logger.info("%s was read as %s.", path, text.original_encoding)
    return text.unicode_markup or ""


def lines_of(text: str) -> Iterator[str]:
    """Lines with their ends. `str.splitlines` also breaks at a form feed, and `StringIO` takes 4 bytes a letter."""
    return (line[0] for line in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))
