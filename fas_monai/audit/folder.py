"""A report's folder, in which we replace or delete only the files that we wrote."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fas_monai.core.errors import InputError, listing
from fas_monai.core.files import write_text
from fas_monai.core.report_files import REPORT
from fas_monai.core.written import WrittenFiles
from fas_monai.tables.writing import write_csv

# Each kind of report has a table of its own.
_KINDS = {"metrics.csv", "comparison.csv", "comparisons.csv", "months.csv", "explanation.csv"}


def check_folder(folder: Path, files: Collection[str], inputs: Iterable[Any], flag: str = "out") -> None:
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
    if foreign := WrittenFiles(folder, "report").foreign(files):
        raise InputError(
            f"The report would replace {listing(foreign)} in {folder}, which fas_monai did not write, or which was "
            f"edited since. Pass another --{flag}."
        )


def write_files(folder: Path, page: str, others: Mapping[str, pd.DataFrame | str | bytes | None]) -> Path:
    """Write all the files or none. One that is None does not apply, and any earlier one of its name is removed."""
    files = {name: content for name, content in {REPORT: page, **others}.items() if content is not None}
    # The old page goes first and the new one comes last, so that a page never stands beside another report's tables.
    removed = [REPORT, *(name for name in others if name not in files)]
    with WrittenFiles(folder, "report").replacing(list(files), removed) as scratch:
        for name, content in files.items():
            if isinstance(content, str):
                write_text(scratch[name], content)
            elif isinstance(content, bytes):
                scratch[name].write_bytes(content)
            else:
                write_csv(content, scratch[name])
    return folder / REPORT
