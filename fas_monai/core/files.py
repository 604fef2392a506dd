"""Writing that never leaves half a file, and noticing that a file has changed."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from filelock import FileLock, Timeout

from fas_monai.core.errors import InputError

_SCRATCH = ".partial-"
_SWEEP = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has ended without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{_SCRATCH}{uuid4().hex}{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file)  # Otherwise a power cut could leave the new name on an empty file.
        scratch.replace(path)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save wraps it in a RuntimeError.
        if not isinstance(cause, OSError):
            raise
        # NumPy reports a short write with no reason.
        raise OSError(cause.errno or errno.ENOSPC, cause.strerror or "No space left on device", str(path)) from error
    finally:
        scratch.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make the folder's new names outlast a loss of power. This is for Linux."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _json_lines(value: Any, indent: int, taken: int) -> str:
    line = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, (dict, list)) or (indent and taken + len(line) < 120):
        return line
    keys = [f"{json.dumps(key)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    parts, inner = value.values() if isinstance(value, dict) else value, indent + 2
    rows = [
        " " * inner + key + _json_lines(part, inner, inner + len(key)) for key, part in zip(keys, parts, strict=True)
    ]
    return line[0] + "\n" + ",\n".join(rows) + "\n" + " " * indent + line[-1]


def json_text(value: Any) -> str:
    """JSON as a person would lay out a config: a list or a mapping stays on one line where it fits."""
    return _json_lines(value, 0, 0) + "\n"


def remove_partial(folder: Path) -> None:
    """Remove what a killed process was writing. No other process may be writing in this folder."""
    for path in filter(Path.is_file, folder.glob(f"{_SCRATCH}*")):
        path.unlink()


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder whose content is in `path` once the block has ended without an error."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} is already there, and not an empty folder. Pass another --out.")
    scratch = path.with_name(f"{_SCRATCH}{uuid4().hex}")
    # The sweeper waits for this process to close its pipe, which a kill does too.
    sweeper = [sys.executable, "-I", "-S", "-c", _SWEEP, str(scratch)]
    with subprocess.Popen(sweeper, stdin=subprocess.PIPE, start_new_session=True):
        scratch.mkdir(parents=True)
        yield scratch
        if path.exists():  # It may be the working directory, so it stays.
            for part in scratch.iterdir():
                shutil.move(part, path)
        else:
            scratch.rename(path)


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Hold a folder against other processes. The system lets go of it if this one is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(refusal) from error
    with lock:
        remove_partial(folder)
        yield


def digest(content: object) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else ascii(content).encode()).hexdigest()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> list[tuple[str, int, int]]:
    """The path, modification time and size of a file, or of each file in a folder."""
    files = sorted(path.iterdir()) if path.is_dir() else [path] if path.exists() else []
    return [(str(file), (facts := file.stat()).st_mtime_ns, facts.st_size) for file in files if file.exists()]
