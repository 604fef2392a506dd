"""Writes `results.csv` and `referrals.csv` from the ledger. No row is ever read back from them."""

import json
import logging
import os
import zlib
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from fas_monai.core.files import sync_folder
from fas_monai.core.private import replacing_privately
from fas_monai.deploy.ledger import LEDGER, Ledger
from fas_monai.deploy.schema import TableState
from fas_monai.tables.writing import csv_line

logger = logging.getLogger(__name__)

RESULTS, REFERRALS = "results.csv", "referrals.csv"


def _encoded(lines: Iterable[tuple[int, int, str]], columns: int) -> bytes:
    """A row from before a column was added has an empty cell for it."""
    return "".join(f"{line}{',' * (columns - width)}\n" for _, width, line in lines).encode()


def _is_untouched(path: Path, state: TableState) -> bool:
    return path.is_file() and ((facts := path.stat()).st_size, facts.st_mtime_ns) == (state.size, state.modified)


def _is_ours(path: Path, state: TableState, new: bytes) -> bool:
    """Whether the file holds what we last wrote or are about to write.

    Its time cannot tell, since the folder may be a copy, or a kill may have come before the ledger noted a write.
    """
    if not path.is_file():
        return False
    content = path.read_bytes()
    return content == new or (len(content), zlib.crc32(content)) == (state.size, state.checksum)


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.edited-{number}.csv") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    logger.warning("%s was changed, so it is kept as %s, and a new one is written.", path.name, kept.name)
    return kept


def _append(path: Path, content: bytes, size: int) -> None:
    with path.open("ab", buffering=0) as file:
        if file.write(content) != len(content):
            file.truncate(size)
            raise OSError(f"There is no space left for {path}.")
        os.fsync(file)


def write_table(ledger: Ledger, path: Path) -> None:
    """New rows are appended. The file is written whole only if an earlier row, a column or the file has changed."""
    state = ledger.table(path.name)
    if not (columns := json.loads(state.columns)):
        return
    if not state.is_stale and _is_untouched(path, state):
        if not (lines := ledger.lines(path.name, state.last_row)):
            return
        _append(path, content := _encoded(lines, len(columns)), state.size)
        size, checksum, facts = state.size + len(content), zlib.crc32(content, state.checksum), path.stat()
    else:
        lines = ledger.lines(path.name)
        content = f"{csv_line(columns)}\n".encode() + _encoded(lines, len(columns))
        is_edited = path.exists() and not _is_untouched(path, state) and not _is_ours(path, state, content)
        with replacing_privately(path, _set_aside(path) if is_edited else path.with_name(LEDGER)) as scratch:
            scratch.write_bytes(content)
            size, checksum, facts = len(content), zlib.crc32(content), scratch.stat()
        sync_folder(path.parent)
    ledger.set_table(TableState(path.name, state.columns, lines[-1][0], False, size, facts.st_mtime_ns, checksum))
