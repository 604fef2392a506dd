"""The comparison of two models on the same cases."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from fas_monai.audit.account import Account
from fas_monai.audit.cases import Predictions, open_table, rows_of_split
from fas_monai.audit.counting import counted_cases
from fas_monai.audit.differences import COLUMNS, comparison_findings, comparison_verdict, difference_table
from fas_monai.audit.findings import about_the_rows, cautions
from fas_monai.audit.folder import check_folder
from fas_monai.audit.options import CompareOptions
from fas_monai.audit.page import write_report
from fas_monai.audit.pairing import pair
from fas_monai.audit.plots import Line, forest
from fas_monai.audit.runs import options_of_two, read_run
from fas_monai.audit.subsets import Measured, measure
from fas_monai.audit.wording import LEVEL, NAMES, ends, number, positive_decision
from fas_monai.core.errors import InputError
from fas_monai.core.plots import plot_style
from fas_monai.core.report_files import REPORT
from fas_monai.stats.intervals import Estimate
from fas_monai.tables.status import SYNTHETIC, marked_synthetic

COMPARISON_FILES = (REPORT, "comparison.csv", "differences.svg")


@dataclass(frozen=True)
class Comparison:
    """`differences` has the rows of `comparison.csv`, and `table` adds `a` and `b`. Printing gives the findings."""

    differences: pd.DataFrame
    table: pd.DataFrame = field(repr=False)
    _account: Account = field(repr=False)
    _measured: list[Measured] = field(repr=False)
    _options: CompareOptions = field(repr=False)
    _sources: list[str] = field(repr=False)

    @property
    def verdict(self) -> list[str]:
        return [str(line) for line in self._account.verdict]

    @property
    def findings(self) -> list[str]:
        return self._account.details

    def __str__(self) -> str:
        parts = (self._account.opening, map(str, self._account.findings), self._account.notes)
        return "\n\n".join([self._options.title or "", *map("\n".join, parts)])

    def _plot(self) -> str:
        lines = []
        shown = self.table[self.table["metric"].isin(["auc", "es_auc", "worst_group_auc"])]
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
        folder, everyone = Path(folder).expanduser(), self._measured[0].everyone
        check_folder(folder, COMPARISON_FILES, self._sources)
        return write_report(
            folder,
            "audit/comparison.html",
            {"comparison.csv": self.differences},
            {"differences.svg": self._plot()},
            account=self._account,
            measured=self._measured[0],
            decisions=[positive_decision(model.threshold, model.decision) for model in self._options.of_each],
            options=self._options,
            sources=self._sources,
            by_patient=everyone.patients < everyone.n or everyone.noun != "row",
            rows=list(self.table.itertuples()),
        )


@CompareOptions.as_keywords
def compare_predictions(a: Predictions, b: Predictions, **given: Any) -> Comparison:
    """Test whether model B differs from model A.

    Args:
        a: The first model's predictions, or its run's folder, which knows its own columns, groups and threshold.
        b: The second model's predictions, for the same cases in any order, or its run's folder.
    """
    runs = read_run(a), read_run(b)
    options = CompareOptions(**options_of_two(*runs, given))
    if len({model.threshold is None and not model.decision for model in options.of_each}) > 1:
        raise InputError("--threshold_b and --decision_b need --threshold or --decision, which is A's.")
    (first, notes), (second, _) = (
        rows_of_split(
            open_table(run.predictions if run else data, name, model, model.id, model.score), model.score, model
        )
        for run, data, name, model in zip(runs, (a, b), ("Table A", "Table B"), options.of_each, strict=True)
    )
    cases, sources = pair((first, second), options), [first.source, second.source]
    del first, second
    cases, counting = counted_cases(cases)
    with tqdm(total=options.replicates, desc="Resampling", mininterval=0.5) as bar:
        measured = measure(cases, options, bar.update)
    table = difference_table(*measured)
    synthetic = cases.synthetic or any(run.synthetic for run in runs if run)
    doubts = [*[f"{SYNTHETIC}."] * synthetic, *(caution for run in runs if run for caution in run.cautions)]
    for of_model, whose in zip(measured, ("A's", "B's"), strict=True):
        doubts += cautions(of_model, options.replicates, whose)
    if np.array_equal(cases.scores[0], cases.scores[1], equal_nan=True):
        doubts.append("A and B have the same scores.")
    notes += [*cases.notes, *counting, *about_the_rows(measured[0])]
    if not np.array_equal(*np.isnan(cases.scores)):
        notes.append(
            "A and B find different images ungradable. Ranking and calibration are compared on those that both graded, "
            "and each model refers its own ungradable images."
        )
    findings = list(comparison_findings(table, measured[0], options.margin))
    account = Account(list(comparison_verdict(findings)), list(dict.fromkeys(doubts)), notes, findings)
    of_runs = f"{runs[0].name} as A against {runs[1].name} as B" if runs[0] and runs[1] else ""
    options.title = options.title or of_runs or "Comparison of two models"
    differences = marked_synthetic(table[COLUMNS]) if synthetic else table[COLUMNS]
    return Comparison(differences, table, account, measured, options, sources)
