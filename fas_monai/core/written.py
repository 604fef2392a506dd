"""The record of the files that we wrote. No other file is ever replaced or deleted.

A record is a hidden JSON file beside the files. It holds their names and SHA-256 digests, so a file that the user has
edited since is the user's. It is updated before a file takes its place, so a crash never leaves one unrecorded.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from fas_monai.core.errors import InputError
from fas_monai.core.files import replacing, sha256, write_text
from fas_monai.core.written_migration import Writer, earlier_release_wrote


class _Record(BaseModel):
    """The digests that each file may have, by its relative path. None is a reserved name, with any content."""

    format_version: int = 1
    files: dict[str, list[str] | None]


class WrittenFiles:
    """The files in `folder` that one kind of `writer` wrote. One writer never replaces another's files."""

    def __init__(self, folder: Path, writer: Writer, suffix: str = "") -> None:
        self.folder, self.writer = folder, writer
        self.record = folder / f".fas_monai.{writer}{suffix}.json"

    @classmethod
    def of_file(cls, path: Path, writer: Writer) -> Self:
        """For a file that the user names. It has a record to itself, so commands can share a folder at one time."""
        return cls(path.parent, writer, f".{path.name}")

    def _read(self) -> dict[str, list[str] | None] | None:
        if not self.record.is_file():
            return None
        try:
            return _Record.model_validate_json(self.record.read_bytes()).files
        except ValidationError as error:
            raise InputError(f"{self.record} is damaged. Delete it, and repeat the command.") from error

    def _update(self, changes: dict[str, list[str] | None]) -> None:
        files = {name: digests for name, digests in ((self._read() or {}) | changes).items() if digests != []}
        write_text(self.record, json.dumps(_Record(files=files).model_dump(), indent=1, sort_keys=True) + "\n")

    def __contains__(self, name: str) -> bool:
        """Whether the file is there, as we wrote it."""
        path, files = self.folder / name, self._read()
        if not path.exists():
            return False
        if files is None:
            return earlier_release_wrote(self.writer, self.folder, name)
        if (digests := files.get(name, [])) is None:
            return True
        return bool(digests) and path.is_file() and not path.is_symlink() and sha256(path) in digests

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Those of these names under which there is something that we did not write. An empty file is nothing."""
        taken = (name for name in names if (path := self.folder / name).is_dir() or _has_content(path))
        return sorted(name for name in taken if name not in self)

    @contextmanager
    def replacing(self, names: Sequence[str], removing: Sequence[str] = ()) -> Iterator[dict[str, Path]]:
        """Yield a scratch path for each name. If the block fails, nothing changes.

        Then the files in `removing` are deleted, and the new ones are renamed into place, from the last to the first.
        """
        with ExitStack() as renames:
            scratch = {name: renames.enter_context(replacing(self.folder / name)) for name in names}
            yield scratch
            changed = list(dict.fromkeys([*names, *removing]))
            if foreign := self.foreign(changed):  # It came since the command's first check.
                raise InputError(f"fas_monai did not write {self.folder / foreign[0]}. Move it, and try again.")
            digests = {name: set(self._digest(name)) for name in changed}  # A crash may leave the old file.
            for name, path in scratch.items():
                digests[name].add(sha256(path))
            self._update({name: sorted(allowed) for name, allowed in digests.items()})
            for name in removing:
                (self.folder / name).unlink(missing_ok=True)

    def reserve(self, names: Iterable[str]) -> None:
        """Until `seal`, whatever has these names is ours. That suits a run, which rewrites large files every epoch."""
        self._update(dict.fromkeys(names))

    def seal(self, names: Iterable[str]) -> None:
        """Record these files, and the reserved ones, as they are now. A folder stays reserved."""
        reserved = [name for name, digests in (self._read() or {}).items() if digests is None]
        self._update({n: None if (self.folder / n).is_dir() else self._digest(n) for n in {*names, *reserved}})

    def _digest(self, name: str) -> list[str]:
        return [sha256(path)] if (path := self.folder / name).is_file() else []


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
