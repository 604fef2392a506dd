"""The comparison of two models on the same cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from fas_monai.audit.cases import Options, Predictions, counted_cases, open_table, patient_caution
from fas_monai.audit.differences import COLUMNS, comparison_findings, difference_table
from fas_monai.audit.findings import about_the_rows, cautions
from fas_monai.audit.page import REPORT, check_folder, write_report
from fas_monai.audit.pairing import pair
from fas_monai.audit.plots import Line, forest
from fas_monai.audit.subsets import Measured, measure
from fas_monai.audit.wording import LEVEL, NAMES, Finding, ends, number
from fas_monai.drawing import plot_style
from fas_monai.errors import InputError
from fas_monai.stats.intervals import Estimate
from fas_monai.tables.status import marked_synthetic

COMPARISON_FILES = (REPORT, "comparison.csv", "differences.svg")


class _CompareOptions(Options):
    id: str
    score_b: str | None
    threshold_b: float | None


@dataclass(frozen=True)
class Comparison:
    """`differences` has the rows of `comparison.csv`. Printing a comparison gives its findings."""

    differences: pd.DataFrame
    _table: pd.DataFrame = field(repr=False)
    _findings: list[Finding] = field(repr=False)
    _measured: list[Measured] = field(repr=False)
    _options: _CompareOptions = field(repr=False)
    _sources: list[str] = field(repr=False)

    @property
    def findings(self) -> list[str]:
        return [str(finding) for finding in self._findings]

    def __str__(self) -> str:
        return "\n".join([self._options.title or "", *self.findings])

    def _plot(self) -> str:
        lines = []
        shown = self._table[self._table["metric"].isin(["auc", "es_auc", "worst_group_auc"])]
        for attribute, rows in shown.groupby("attribute", sort=False):
            lines += [Line(attribute)] if attribute else []
            for row in rows.itertuples():
                text = number(row.difference, "+")
                text += "" if np.isnan(row.difference) else f" ({ends(row.ci_low, row.ci_high, '+')})"
                label = f"AUC, {row.group or 'everyone'}" if row.metric == "auc" else NAMES[row.metric]
                estimate = Estimate(row.difference, low=row.ci_low, high=row.ci_high)
                lines.append(Line(label, estimate, text, hollow=not row.p_holm < LEVEL))
        with plot_style():
            return forest(lines, "B minus A, with its 95% interval", 0)

    def save(self, folder: str | Path) -> Path:
        """Write `report.html`, `comparison.csv` and the plot. Returns the report's path."""
        folder = Path(folder).expanduser()
        check_folder(folder, COMPARISON_FILES, self._sources)
        return write_report(
            folder,
            "audit/comparison.html",
            {"comparison.csv": self.differences},
            {"differences.svg": self._plot()},
            findings=self._findings,
            measured=self._measured[0],
            thresholds=[own.model.threshold for own in self._measured],
            options=self._options,
            sources=self._sources,
            rows=list(self._table.itertuples()),
        )


def compare_predictions(
    a: Predictions,
    b: Predictions,
    *,
    id: str,
    score: str,
    label: str,
    groups: str | Sequence[str],
    patient: str | None = None,
    threshold: float | None = None,
    score_b: str | None = None,
    threshold_b: float | None = None,
    positive: Any = None,
    unknown: Any = None,
    worse_eye: bool = False,
    replicates: int = 2000,
    seed: int = 0,
    title: str | None = None,
    encoding: str | None = None,
) -> Comparison:
    """Test whether model B differs from model A. The other arguments are those of `audit_predictions`.

    Args:
        a: the first model's predictions.
        b: the second's, for the same cases in any order.
        id: the column that names each row in both tables.
        score_b: B's column of scores, if it has another name.
        threshold_b: B's threshold, if it has its own.
    """
    options = _CompareOptions(**{name: value for name, value in locals().items() if name not in ("a", "b")})
    if options.threshold is None and options.threshold_b is not None:
        raise InputError("--threshold_b needs --threshold, which is A's.")
    scores = options.score, options.score_b or options.score
    tables = (
        open_table(a, "Table A", options, options.id, scores[0]),
        open_table(b, "Table B", options, options.id, scores[1]),
    )
    cases = pair(tables, options.id, scores, options)
    notes, sources = patient_caution(tables[0], options, options.id), [table.source for table in tables]
    del tables
    cases, uncounted = counted_cases(cases, options.worse_eye)
    thresholds = options.threshold, options.threshold if options.threshold_b is None else options.threshold_b
    with tqdm(total=options.replicates, desc="Resampling", mininterval=0.5) as bar:
        measured = measure(cases, thresholds, options, bar.update)
    table = difference_table(*measured)
    for own, whose in zip(measured, ("A's", "B's"), strict=True):
        notes += cautions(own, options.replicates, whose)
    if not np.array_equal(*np.isnan(cases.scores)):
        notes.append(
            "A and B find different images ungradable. Ranking and calibration are compared on those that both graded, "
            "and each model refers its own ungradable images."
        )
    if np.array_equal(cases.scores[0], cases.scores[1], equal_nan=True):
        notes.append("A and B have the same scores.")
    findings = [Finding("caution", "Caution:", note) for note in dict.fromkeys(notes)]
    findings += [*about_the_rows(measured[0], uncounted, cases.synthetic), *comparison_findings(table, measured[0])]
    options.title = options.title or "Comparison of two models"
    differences = marked_synthetic(table[COLUMNS]) if cases.synthetic else table[COLUMNS]
    return Comparison(differences, table, findings, measured, options, sources)
