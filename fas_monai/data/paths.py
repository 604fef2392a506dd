"""The files that a table's cells name."""

import functools
from collections import defaultdict
from pathlib import Path

import pandas as pd

# Files that lie beside an image under its name.
_SIDECARS = {".json", ".xml", ".txt", ".csv", ".md5", ".yaml", ".log"}


def _by_stem(folder: Path) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        if path.suffix and path.suffix.lower() not in _SIDECARS:
            files[Path(path.name.removesuffix(".gz")).stem].append(path)
    return files


def matching_files(column: pd.Series, root: Path) -> list[list[Path]]:
    """For each cell, the files that it could mean, or the path as typed if there is none.

    A path may be typed as on Windows, start with a separator and still be relative, or lack its extension.
    """
    by_stem = functools.cache(_by_stem)

    def matches(cell: str) -> list[Path]:
        typed = cell.replace("\\", "/")
        places = [root / typed, root / typed.lstrip("/")]
        if cell.startswith("\\"):
            places.reverse()
        try:
            for path in places:
                if found := [path] if path.exists() else by_stem(path.parent).get(path.name):
                    return [own.resolve() for own in found]
            return [places[0].resolve()]
        except (OSError, ValueError):
            return places[:1]  # Reading the file will say why, in the row's own message.

    return [matches(cell) for cell in column]


def image_paths(column: pd.Series, root: Path) -> list[Path]:
    """A cell that could mean several files gets the path without an extension, which names none of them."""
    return [one_of(found) for found in matching_files(column, root)]


def one_of(found: list[Path]) -> Path:
    return found[0] if len(found) == 1 else found[0].with_name(Path(found[0].name.removesuffix(".gz")).stem)
