"""Writes a report's folder: the page, its table and its plots."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from fas_monai import __version__
from fas_monai.audit import wording
from fas_monai.audit.folder import write_files
from fas_monai.audit.subsets import WIDEST_INTERVAL
from fas_monai.stats.intervals import FEWEST_PATIENTS

FORMAT_VERSION = 1


def _with_code(text: str) -> Markup:
    """The text, escaped, with what stands between backticks set as code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def render(template: str, **content: Any) -> str:
    """With a `prefix` for its ids, the page is only a section of another."""
    pages = Environment(
        loader=PackageLoader("fas_monai", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["with_code"] = _with_code
    pages.globals.update(words=wording, version=__version__, format_version=FORMAT_VERSION)
    pages.globals.update(fewest_patients=FEWEST_PATIENTS, widest_interval=WIDEST_INTERVAL)
    return pages.get_template(template).render({"prefix": "", "preface": ""} | content)


def write_report(
    folder: Path,
    template: str,
    tables: Mapping[str, pd.DataFrame | None],
    plots: Mapping[str, str | None],
    **content: Any,
) -> Path:
    """A plot that is None does not apply. Its file is removed, so that none is left from an earlier report."""
    return write_files(folder, render(template, plots=plots, **content), {**tables, **plots})
