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
from fas_monai.audit.advice import next_steps
from fas_monai.audit.calibration import Calibrations, calibrate, net_benefits
from fas_monai.audit.cases import (
    Cases,
    Predictions,
    crossed_pairs,
    open_table,
    read_cases,
    rows_of_split,
)
from fas_monai.audit.cohort import CohortTable, Origin, Stage, amount_of, flow, origin_of_run
from fas_monai.audit.counting import merged_cases
from fas_monai.audit.figures import chance_of, metrics_table
from fas_monai.audit.findings import about_the_rows, audit_findings, cautions, worse_unknowns
from fas_monai.audit.folder import check_folder
from fas_monai.audit.gaps import Gap, find_gaps
from fas_monai.audit.group_plots import chance_forest, groups_forest
from fas_monai.audit.operating import OperatingPoints, operating_points
from fas_monai.audit.options import AuditOptions
from fas_monai.audit.page import render, write_report
from fas_monai.audit.runs import options_of_one, output_columns, read_run, under_the_rule
from fas_monai.audit.subsets import Breakdown, Measured, measure
from fas_monai.audit.verdict import clearest_first, for_whom, how_good, miscalibrated, overall
from fas_monai.audit.wording import NAMES, WHAT_NEXT, ends, number, positive_decision
from fas_monai.core.errors import Problems
from fas_monai.core.plots import plot_style
from fas_monai.core.report_files import AUDIT_FILES, AUDIT_PLOTS
from fas_monai.stats.groups import fold
from fas_monai.stats.metrics import METRICS
from fas_monai.tables.status import SYNTHETIC, marked_synthetic

_TABULATED_RISKS = np.array([0.05, 0.1, 0.2, 0.3, 0.5])


def _group_tables(measured: Measured) -> dict[str, list[str]]:
    """The columns of each table of the groups' metrics, by its caption."""
    tables: dict[str, list[str]] = defaultdict(list)
    for name in measured.everyone.figures:
        tables[METRICS[name].table] += METRICS[name].columns
    return tables


@dataclass(frozen=True)
class Audit:
    """`metrics` has the rows of `metrics.csv`. Printing an audit gives its verdict and the AUC of each group."""

    metrics: pd.DataFrame
    account: Account = field(repr=False)
    gaps: list[list[Gap]] = field(repr=False)
    measured: Measured = field(repr=False)
    floor: OperatingPoints | None = field(repr=False)
    _cases: Cases = field(repr=False)
    _options: AuditOptions = field(repr=False)
    _asked: int = field(repr=False)
    _source: Path | None = field(repr=False)
    _origin: Origin = field(repr=False)
    _flow: list[Stage] = field(repr=False)
    _calibrations: Calibrations = field(repr=False)

    @property
    def verdict(self) -> list[str]:
        return [str(line) for line in self.account.verdict]

    @property
    def findings(self) -> list[str]:
        return [*self.account.details, *map(str, self._flow)]

    def with_notes(self, notes: Sequence[str] = (), cautions: Sequence[str] = ()) -> "Audit":
        """The audit with sentences of the caller's, such as a run's account of the rows that it left out.

        Args:
            notes: facts, which stand under "What was counted".
            cautions: reasons to doubt the metrics, which stand above the verdict.
        """
        return replace(self, account=self.account.extended(notes, cautions))

    @property
    def synthetic(self) -> bool:
        return self._cases.synthetic

    @property
    def by_patient(self) -> bool:
        return self._cases.patients is not None

    @property
    def auc_table(self) -> str:
        """The AUC of everyone and of each group, as text."""
        rows = self.metrics[self.metrics["metric"] == "auc"]
        table = rows[["attribute", "group", "n", "positives"]].replace({"group": {"": "everyone"}})
        table["AUC"] = rows["value"].map(number)
        table["95% CI"] = [ends(*pair) for pair in zip(rows["ci_low"], rows["ci_high"], strict=True)]
        return table.to_string(index=False)

    def __str__(self) -> str:
        rules = map(str, self.floor.findings() if self.floor else [])
        parts = ([*self.account.opening, *rules], [self.auc_table], [*map(str, self._flow), *self.account.notes])
        return "\n\n".join([self._options.title or "", *map("\n".join, parts)])

    @property
    def size(self) -> str:
        """Such as "240 images of 120 patients"."""
        return amount_of(self._cases)

    @property
    def asked(self) -> list[Breakdown]:
        """The attributes that the user named, without their crosses."""
        return self.measured.breakdowns[: self._asked]

    def _plots(self) -> dict[str, str | None]:
        measured, cases, everyone = self.measured, self._cases, self.measured.everyone
        gaps, crossed = [gap for row in self.gaps for gap in row], measured.breakdowns[self._asked :]
        prevalence = everyone.positives / everyone.n
        # Far above the prevalence, hardly anyone is referred and every curve is flat.
        risk = np.arange(0.5, np.clip(500 * prevalence, 30, 90), 0.5) / 100
        with plot_style():
            drawn = [
                groups_forest(measured, self.asked, gaps) if self.asked else None,
                groups_forest(measured, crossed, gaps) if crossed else None,
                chance_forest(self.metrics, everyone.figures["auc"].estimate.value) if self.asked else None,
                plots.roc_curves(self.asked, everyone, measured.model.score, cases.label),
                plots.calibration_curves(self._calibrations, measured.model.score),
                plots.decision_curves(risk, net_benefits(cases, measured, risk), prevalence, cases.noun)
                if measured.model.probabilities
                else None,
            ]
        return dict(zip(AUDIT_PLOTS, drawn, strict=True))

    def overview(self) -> dict[str, Any]:
        """What a page needs to say who was counted."""
        cases, everyone = self._cases, self.measured.everyone
        analysed = {"analysed": np.ones(everyone.n, bool)}
        cohort = CohortTable.of(cases.noun, analysed, cases.label, cases.patient, cases.attributes[: self._asked])
        return {
            "measured": self.measured,
            "by_patient": self.by_patient,
            "size": self.size,
            "flow": self._flow,
            "cohort": self._origin.cohort or cohort,
            "floor": self.floor,
            "leakage": self._origin.leakage,
        }

    def _content(self) -> dict[str, Any]:
        """What the page's template takes."""
        measured, given = self.measured, self._options.threshold
        or_others = " for the main finding, or a referral by another output," * (
            given is not None and self._cases.rule_score is not None
        )
        notes = self.metrics["note"].str.removesuffix(SYNTHETIC).str.removesuffix("; ")  # The page says so once.
        return self.overview() | {
            "plots": self._plots(),
            "account": self.account.for_a_page(),
            "gaps": self.gaps,
            "forest_rows": 1 + sum(1 + len(b.groups + b.unknown) for b in self.asked) if self.asked else None,
            "options": self._options,
            "figures": {row[1:4]: row for row in self.metrics.assign(note=notes).itertuples() if row.metric in NAMES},
            "group_tables": _group_tables(measured),
            "most_curves": plots.MOST_CURVES,
            "calibrations": {
                key: one for key, one in self._calibrations.items() if key[0] in ("", *(b.name for b in self.asked))
            },
            "risks": _TABULATED_RISKS,
            "benefits": net_benefits(self._cases, measured, _TABULATED_RISKS),
            "decision": positive_decision(given, self._options.decision) + or_others,
        }

    def section(self, prefix: str) -> str:
        """The report as a part of another page, with this prefix for its ids. That page says what to do next."""
        content = self._content()
        verdict = [line for line in content["account"].verdict if line.heading != WHAT_NEXT]
        content["account"] = replace(content["account"], verdict=verdict + ([self.floor.verdict] if self.floor else []))
        return render("audit/audit.html", prefix=prefix, **content)

    def save(self, folder: str | Path, preface: str = "") -> Path:
        """Write `report.html`, `metrics.csv` and the plots. Returns the report's path.

        Args:
            folder: where to write them.
            preface: HTML that stands before the report. It is not escaped.
        """
        folder = Path(folder).expanduser()
        check_folder(folder, AUDIT_FILES, [self._source])
        return write_report(
            folder, "audit/audit.html", {"metrics.csv": self.metrics}, preface=preface, **self._content()
        )


def source_of(data: Predictions) -> Path | None:
    return None if isinstance(data, pd.DataFrame) else Path(data)


def title_of(options: AuditOptions, source: Path | None) -> str:
    return options.title or (f"Fairness audit of {source.name}" if source else "Fairness audit")


@AuditOptions.as_keywords
def audit_predictions(data: Predictions, **keywords: Any) -> Audit:
    """Measure one model for everyone and for each group, with 95% intervals.

    Args:
        data: A DataFrame, or the path of a CSV or .xlsx file, with a row for each prediction. It may be a run's
            folder, which knows its own columns, groups and decisions.
    """
    run, given = read_run(data), [name for name, value in keywords.items() if value is not None]
    if run and keywords.get("groups") is None:
        keywords["groups"] = run.reported_groups
    options = AuditOptions(**options_of_one(run, keywords))
    moves_a_threshold = options.threshold is not None or options.sensitivity is not None
    rule = (
        run.compound_rule if run and moves_a_threshold and fold(options.score) == fold(run.options["score"]) else None
    )
    columns = [options.score, *(output_columns(rule).values() if rule else ())]
    table = open_table(run.predictions if run else data, "The table", options, *columns)
    rows = len(table.frame)
    table, notes = rows_of_split(table, options.score, options)
    origin = (origin_of_run(run.folder, options) if run else Origin()).narrowed(rows, len(table.frame))
    origin = replace(origin, overrides={name: getattr(options, name) for name in given})
    cases = read_cases(table, options.score, options, Problems(table.source))
    cases = under_the_rule(cases, table, rule) if rule else cases
    del table  # Its text takes more memory than all that follows.
    options.title = title_of(options, source := source_of(data))
    return audit_cases(cases, options, notes, source, origin).with_notes(cautions=run.cautions if run else ())


def audit_cases(
    cases: Cases, options: AuditOptions, notes: Sequence[str], source: Path | None, origin: Origin
) -> Audit:
    """The audit of a table that has been read, with `notes` on how its rows were chosen."""
    read, finding = cases, str(options.finding)
    cases, counting = merged_cases(read)
    stages = list(flow(origin, read, cases, finding, cases.decided[0] is not None))
    # Sort the rows, so that the bootstrap does not depend on the order of the file.
    columns = [cases.patient, *(threshold for threshold in cases.thresholds if isinstance(threshold, np.ndarray))]
    columns += [decided for decided in (*cases.decisions, cases.rule_score) if decided is not None]
    columns += [*(attribute.codes for attribute in cases.attributes), cases.label, *cases.scores]
    cases = cases.take(np.lexsort(columns))
    asked = len(cases.attributes)
    crosses, left_out = crossed_pairs(cases.attributes if options.cross else [])
    cases = replace(cases, attributes=cases.attributes + crosses)
    replicates = options.replicates
    with tqdm(total=replicates * (1 + len(cases.attributes)), desc="Resampling", mininterval=0.5) as bar:
        (measured,) = measure(cases, options, bar.update)
        chances = [
            chance_of(cases, *pair, replicates, options.seed, bar.update) for pair in enumerate(measured.breakdowns)
        ]
    gaps = find_gaps(measured, options.margin)
    floor = None
    if options.sensitivity is not None:
        floor = operating_points(cases, measured.everyone, measured.breakdowns[:asked], options.sensitivity, options)
    if floor and isinstance(options.threshold, str):
        left_out.append("If several models gave the scores, as in cross-validation, the floor is promised for none.")
    names, every_gap = [attribute.name for attribute in cases.attributes[:asked]], [gap for row in gaps for gap in row]
    calibrations = calibrate(cases, measured, asked)
    is_open = any(gap.kind == "open" for gap in every_gap)
    account = Account(
        [
            overall(measured, amount_of(cases) + ", all SYNTHETIC" * cases.synthetic),
            *how_good(measured, finding),
            *miscalibrated(calibrations.get(("", ""))),
            *for_whom(gaps, names, options.margin),
            *next_steps(measured, clearest_first(every_gap, names), is_open, options, origin),
            *([floor.verdict] if floor else []),
        ],
        [
            *[f"{SYNTHETIC}."] * cases.synthetic,
            *(origin.leakage.cautions if origin.leakage else ()),
            *cautions(measured, replicates),
            *worse_unknowns(measured, options.margin),
        ],
        [*notes, *cases.notes, *counting, *about_the_rows(measured), *left_out],
        [*audit_findings(measured, gaps, chances, options.margin), *(floor.findings() if floor else [])],
    )
    metrics = metrics_table(measured, chances, calibrations, options.margin)
    if floor and floor.points:
        metrics = pd.concat([metrics, floor.metrics], ignore_index=True)
    return Audit(
        marked_synthetic(metrics) if cases.synthetic else metrics,
        account,
        gaps,
        measured,
        floor,
        cases,
        options,
        asked,
        source,
        origin,
        stages,
        calibrations,
    )
