"""Files that name or show patients. They are their owner's alone, unless the user has shared them."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fas_monai.core.files import replacing


@contextmanager
def replacing_privately(path: Path, like: Path | None = None) -> Iterator[Path]:
    """As `replacing`. The file keeps its mode and group, and a new one takes those of `like`."""
    with replacing(path) as scratch:
        scratch.touch(0o600)
        yield scratch
        if source := next((file for file in (path, like) if file and file.is_file()), None):
            with suppress(PermissionError):  # Under another group, the mode would let other people read it.
                os.chown(scratch, -1, source.stat().st_gid)
                shutil.copymode(source, scratch)
