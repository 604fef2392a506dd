"""The audit of one model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from fas_monai.audit import plots
from fas_monai.audit.account import Account
from fas_monai.audit.cases import (
    Cases,
    Predictions,
    counted_cases,
    crossed_pairs,
    open_table,
    read_cases,
    rows_of_split,
)
from fas_monai.audit.figures import COLUMNS, chance_of, metrics_table
from fas_monai.audit.findings import about_the_rows, audit_findings, cautions, worse_unknowns
from fas_monai.audit.folder import REPORT, Files, check_folder
from fas_monai.audit.gaps import Gap, find_gaps
from fas_monai.audit.options import AuditOptions
from fas_monai.audit.page import write_report
from fas_monai.audit.plots import Line
from fas_monai.audit.subsets import Breakdown, Measured, Subset, measure
from fas_monai.audit.verdict import verdict
from fas_monai.audit.wording import ends, number, p_is
from fas_monai.drawing import plot_style
from fas_monai.errors import Problems
from fas_monai.stats.intervals import Estimate
from fas_monai.stats.metrics import METRICS
from fas_monai.tables.status import SYNTHETIC, marked_synthetic

_PLOTS = ("group_auc.svg", "crossed_auc.svg", "es_auc.svg", "roc.svg", "calibration.svg")
AUDIT_FILES: Files = {REPORT: (), "metrics.csv": COLUMNS} | dict.fromkeys(_PLOTS, ())


def _group_tables(measured: Measured) -> dict[str, list[str]]:
    """The columns of each table of the groups' metrics, by its caption."""
    tables: dict[str, list[str]] = defaultdict(list)
    for name in measured.everyone.figures:
        tables[METRICS[name].table] += METRICS[name].columns
    return tables


def _auc_line(subset: Subset) -> Line:
    auc = subset.figures["auc"].estimate
    text = f"no {subset.lacks} cases" if subset.lacks else f"{number(auc.value)} ({ends(auc.low, auc.high)})"
    return Line(subset.name or "everyone", auc, text, hollow=not subset.judged())


@dataclass(frozen=True)
class Audit:
    """`metrics` has the rows of `metrics.csv`. Printing an audit gives its verdict and the AUC of each group."""

    metrics: pd.DataFrame
    _account: Account = field(repr=False)
    _gaps: list[list[Gap]] = field(repr=False)
    _measured: Measured = field(repr=False)
    _cases: Cases = field(repr=False)
    _options: AuditOptions = field(repr=False)
    _asked: int = field(repr=False)
    _source: Path | None = field(repr=False)

    @property
    def verdict(self) -> list[str]:
        return [str(line) for line in self._account.verdict]

    @property
    def findings(self) -> list[str]:
        return self._account.details

    def with_notes(self, notes: Sequence[str] = (), cautions: Sequence[str] = ()) -> "Audit":
        """The audit with sentences of the caller's, such as a run's account of the rows that it left out.

        Args:
            notes: facts, which stand under "What was counted".
            cautions: reasons to doubt the metrics, which stand under the verdict.
        """
        own = self._account
        return replace(self, _account=replace(own, notes=[*own.notes, *notes], cautions=[*own.cautions, *cautions]))

    def __str__(self) -> str:
        rows = self.metrics[self.metrics["metric"] == "auc"]
        table = rows[["attribute", "group", "n", "positives"]].replace({"group": {"": "everyone"}})
        table["AUC"] = rows["value"].map(number)
        table["95% CI"] = [ends(*pair) for pair in zip(rows["ci_low"], rows["ci_high"], strict=True)]
        parts = (self._account.opening, [table.to_string(index=False)], self._account.notes)
        return "\n\n".join([self._options.title or "", *map("\n".join, parts)])

    def _forest(self, breakdowns: Sequence[Breakdown]) -> str:
        everyone = self._measured.everyone
        lines = [_auc_line(everyone)]
        for breakdown in breakdowns:
            lines += [Line(breakdown.name), *map(_auc_line, breakdown.groups + breakdown.unknown)]
        return plots.forest(lines, "AUC with its 95% interval", everyone.figures["auc"].estimate.value)

    def _chance_plot(self) -> str:
        scaled, chance = (self.metrics[self.metrics["metric"] == name] for name in ("es_auc", "es_auc_chance"))
        lines = []
        for own, noise in zip(scaled.itertuples(), chance.itertuples(), strict=True):
            text = f"{number(own.value)}, {'no chance range' if np.isnan(own.p) else p_is(own.p)}"
            band = Estimate(low=noise.ci_low, high=noise.ci_high)
            lines.append(Line(own.attribute, Estimate(own.value, low=own.ci_low, high=own.ci_high), text, band=band))
        return plots.forest(lines, "ES-AUC", self._measured.everyone.figures["auc"].estimate.value)

    def save(self, folder: str | Path) -> Path:
        """Write `report.html`, `metrics.csv` and the plots. Returns the report's path."""
        folder, measured = Path(folder).expanduser(), self._measured
        check_folder(folder, AUDIT_FILES, [self._source])
        asked, crossed = measured.breakdowns[: self._asked], measured.breakdowns[self._asked :]
        curves = (asked, measured.everyone, measured.model.score, self._cases.label)
        with plot_style():
            drawn = [
                self._forest(asked),
                self._forest(crossed) if crossed else None,
                self._chance_plot() if asked else None,
                plots.roc_curves(*curves),
                plots.calibration_curves(*curves) if measured.model.probabilities else None,
            ]
        return write_report(
            folder,
            "audit/audit.html",
            {"metrics.csv": self.metrics},
            dict(zip(_PLOTS, drawn, strict=True)),
            account=self._account,
            gaps=self._gaps,
            by_patient=self._cases.patients is not None,
            measured=measured,
            options=self._options,
            figures={(row.attribute, row.group, row.metric): row for row in self.metrics.itertuples()},
            group_tables=_group_tables(measured),
            most_curves=plots.MOST_CURVES,
        )


@AuditOptions.as_keywords
def audit_predictions(data: Predictions, **keywords: Any) -> Audit:
    """Measure one model for everyone and for each group, with 95% intervals.

    Args:
        data: A DataFrame, or the path of a CSV or .xlsx file, with a row for each prediction.
    """
    options = AuditOptions(**keywords)
    table = open_table(data, "The table", options, options.score)
    table, notes = rows_of_split(table, options.score, options)
    cases = read_cases(table, options.score, options, Problems(table.source))
    del table  # Its text takes more memory than all that follows.
    cases, uncounted = counted_cases(cases, options.worse_eye)
    # One order for any order of the file, so that the same seed gives the same draws.
    cases = cases.take(np.lexsort([cases.patient, *(a.codes for a in cases.attributes), cases.label, *cases.scores]))
    asked = len(cases.attributes)
    crosses, left_out = crossed_pairs(cases.attributes if options.cross else [])
    cases = replace(cases, attributes=cases.attributes + crosses)
    replicates = options.replicates
    with tqdm(total=replicates * (1 + len(cases.attributes)), desc="Resampling", mininterval=0.5) as bar:
        (measured,) = measure(cases, [options.threshold], options, bar.update)
        chances = [
            chance_of(cases, *pair, replicates, options.seed, bar.update) for pair in enumerate(measured.breakdowns)
        ]
    gaps = find_gaps(measured, options.margin)
    account = Account(
        list(verdict(measured, gaps, options.margin, cases.synthetic)),
        [
            *[f"{SYNTHETIC}."] * cases.synthetic,
            *cautions(measured, replicates),
            *worse_unknowns(measured, options.margin),
        ],
        [*notes, *cases.notes, *about_the_rows(measured, uncounted), *left_out],
        list(audit_findings(measured, gaps, chances, options.margin)),
    )
    metrics = metrics_table(measured, chances, options.margin)
    source = None if isinstance(data, pd.DataFrame) else Path(data)
    options.title = options.title or (f"Fairness audit of {source.name}" if source else "Fairness audit")
    return Audit(
        marked_synthetic(metrics) if cases.synthetic else metrics,
        account,
        gaps,
        measured,
        cases,
        options,
        asked,
        source,
    )
