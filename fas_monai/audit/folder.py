"""A report's folder. We replace or delete only the files that we wrote, which we know by their content."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from fas_monai.core.errors import InputError, listing
from fas_monai.core.files import replacing, write_text
from fas_monai.core.plots import PDF_CREATOR, SIGNATURE
from fas_monai.tables.writing import has_header, write_csv

REPORT = "report.html"
# Each kind of report has a table of its own.
_KINDS = {"metrics.csv", "comparison.csv", "comparisons.csv", "months.csv", "explanation.csv"}

# Each file's name, with its columns if it is a table.
Files: TypeAlias = Mapping[str, Sequence[str]]


def _is_ours(path: Path, columns: Sequence[str]) -> bool:
    if not path.is_file() or path.is_symlink():
        return False
    if columns:
        return any(has_header(path, form) for form in (columns, [*columns, "note"], ["view", *columns]))
    content, page = path.read_bytes(), path.with_name(REPORT)
    if path == page:
        return b'<meta name="format-version"' in content and b"The analysis used fas_monai" in content
    if path.suffix == ".pdf":  # An editor that keeps our name adds its changes after our end.
        return f"/Creator ({PDF_CREATOR})".encode() in content and content.count(b"%%EOF") == 1
    # A plot from before they were signed is part of the page beside it.
    is_whole = content.startswith(b"<svg") and content.rstrip().endswith(b"</svg>")
    return is_whole and (SIGNATURE.encode() in content or (_is_ours(page, ()) and content in page.read_bytes()))


def own_files(folder: Path, files: Files) -> list[Path]:
    """Those of these files that are in the folder, and that we wrote."""
    return [folder / name for name, columns in files.items() if _is_ours(folder / name, columns)]


def check_folder(folder: Path, files: Files, inputs: Iterable[Any], flag: str = "out") -> None:
    """Refuse a folder in which these files would replace an input, or anything that we did not write."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--{flag} {folder} is a file, not a folder.")
    there = [folder / name for name in files if (folder / name).exists()]
    for path in (Path(path).expanduser() for path in inputs if isinstance(path, (str, Path))):
        if path.exists() and any(map(path.samefile, there)):
            raise InputError(f"The report would replace its own input, {path}: pass another --{flag}.")
    if folder / REPORT in there and (
        others := sorted(name for name in _KINDS - set(files) if (folder / name).exists())
    ):
        raise InputError(f"{folder} holds a report of another kind, with {others[0]}. Pass another --{flag}.")
    if foreign := sorted(path.name for path in set(there) - set(own_files(folder, files))):
        raise InputError(
            f"The report would replace {listing(foreign)} in {folder}, which fas_monai did not write. "
            f"Pass another --{flag}."
        )


def write_files(folder: Path, page: str, others: Mapping[str, pd.DataFrame | str | bytes | None]) -> Path:
    """Write all the files or none. One that is None does not apply, and any earlier one of its name is removed."""
    with ExitStack() as renames:
        # No file takes its place until all are on the disk. The old page goes first, and the new one comes last.
        for name, content in {REPORT: page, **others}.items():
            if isinstance(content, str):
                write_text(renames.enter_context(replacing(folder / name)), content)
            elif isinstance(content, bytes):
                renames.enter_context(replacing(folder / name)).write_bytes(content)
            elif content is not None:
                write_csv(content, renames.enter_context(replacing(folder / name)))
        for name in (*(name for name, content in others.items() if content is None), REPORT):
            (folder / name).unlink(missing_ok=True)
    return folder / REPORT
