"""The files that a table's cells name."""

import functools
import os
from collections import defaultdict
from pathlib import Path

import pandas as pd

# Files that lie beside an image under its name.
_SIDECARS = {".json", ".xml", ".txt", ".csv", ".md5", ".yaml", ".log"}


def _stem(path: Path) -> str | None:
    """The name by which a table may know an image without its extension."""
    return Path(path.name.removesuffix(".gz")).stem if path.suffix and path.suffix.lower() not in _SIDECARS else None


def _by_stem(folder: Path) -> dict[str | None, list[Path]]:
    files = defaultdict(list)
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        files[_stem(path)].append(path)
    return files


def _in_subfolders(root: Path) -> dict[str | None, list[Path]]:
    """The files and folders at any depth, under their names with and without the extension."""
    found, visited = defaultdict[str | None, list[Path]](list), set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # A link has led back to it.
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in (*subfolders, *sorted(files))):
            found[path.name].append(path)
            found[_stem(path)].append(path)
    return found


def matching_files(column: pd.Series, root: Path) -> list[list[Path]]:
    """For each cell, the files that it could mean, or the path as typed if there is none.

    A path may be typed as on Windows, start with a separator and still be relative, or lack its extension. A name
    without a folder that is not in `root` is looked for in its subfolders.
    """
    by_stem, in_subfolders = functools.cache(_by_stem), functools.cache(_in_subfolders)

    def matches(cell: str) -> list[Path]:
        typed = cell.replace("\\", "/")
        paths = [root / typed, root / typed.lstrip("/")]
        if cell.startswith("\\"):
            paths.reverse()
        try:
            for path in paths:
                if found := [path] if path.exists() else by_stem(path.parent).get(path.name):
                    return [file.resolve() for file in found]
            found = None if "/" in typed else in_subfolders(root).get(typed)
            return list(dict.fromkeys(file.resolve() for file in found or paths[:1]))
        except (OSError, ValueError):
            return paths[:1]  # Reading the file will say why, in the row's own message.

    return [matches(cell) for cell in column]


def image_paths(column: pd.Series, root: Path) -> list[Path]:
    return [one_of(found) for found in matching_files(column, root)]


def one_of(found: list[Path]) -> Path:
    """The single match. If a name is ambiguous, a path that does not exist, so that no image is picked by chance."""
    return found[0] if len(found) == 1 else found[0].with_name(f"{found[0].name} (one of {len(found)} such files)")
