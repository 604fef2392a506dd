"""Writes a report's folder: the page, its table and its plots."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from fas_monai import __version__
from fas_monai.audit import wording
from fas_monai.audit.subsets import WIDEST_INTERVAL
from fas_monai.errors import InputError
from fas_monai.files import write_text
from fas_monai.stats.intervals import FEWEST_PATIENTS
from fas_monai.tables.writing import write_csv

FORMAT_VERSION = 1
REPORT = "report.html"


def check_folder(folder: Path, names: Iterable[str], inputs: Iterable[Any]) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder.")
    written = {(folder / name).resolve() for name in names}
    for path in inputs:
        if isinstance(path, (str, Path)) and Path(path).expanduser().resolve() in written:
            raise InputError(f"The report would replace its own input, {path}: pass another --out.")


def write_report(
    folder: Path, template: str, tables: Mapping[str, pd.DataFrame], plots: Mapping[str, str | None], **content: Any
) -> Path:
    """A plot that is None does not apply. Its file is removed, so that none is left from an earlier report."""
    pages = Environment(
        loader=PackageLoader("fas_monai", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(words=wording, version=__version__, format_version=FORMAT_VERSION)
    pages.globals.update(fewest_patients=FEWEST_PATIENTS, widest_interval=WIDEST_INTERVAL)
    page = pages.get_template(template).render(plots=plots, **content)
    for name, table in tables.items():
        write_csv(table, folder / name)
    for name, text in {**plots, REPORT: page}.items():
        if text is None:
            (folder / name).unlink(missing_ok=True)
        else:
            write_text(folder / name, text)
    return folder / REPORT
