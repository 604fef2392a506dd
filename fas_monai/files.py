"""Writing that never leaves half a file, and noticing that a file has changed."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from fas_monai.errors import InputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block has ended without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid4().hex}{path.suffix}")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder whose content is in `path` once the block has ended without an error."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} is already there, and not an empty folder. Pass another --out.")
    scratch = path.with_name(f".{uuid4().hex}")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if path.exists():  # It may be the working directory, so it stays.
            for part in scratch.iterdir():
                shutil.move(part, path)
        else:
            scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> list[tuple[str, int, int]]:
    """What changes when a file, or a file of a folder, is written again."""
    files = sorted(path.iterdir()) if path.is_dir() else [path] if path.exists() else []
    return [(str(file), (facts := file.stat()).st_mtime_ns, facts.st_size) for file in files if file.exists()]
