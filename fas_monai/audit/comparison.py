"""The comparison of two models, or of a model and a reader, on the same cases."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from fas_monai.audit import differences as words_of_differences
from fas_monai.audit.account import Account
from fas_monai.audit.advice import advised_command
from fas_monai.audit.cases import Cases, Predictions, open_table, rows_of_split
from fas_monai.audit.cohort import Origin
from fas_monai.audit.comparison_plot import forest_of_differences
from fas_monai.audit.comparison_verdict import comparison_findings, comparison_verdict, findings_of_groups
from fas_monai.audit.counting import counted_cases
from fas_monai.audit.differences import COLUMNS, Differences, as_text, difference_table
from fas_monai.audit.findings import about_the_rows, are_decisions, cautions
from fas_monai.audit.folder import check_folder
from fas_monai.audit.options import CompareOptions
from fas_monai.audit.page import write_report
from fas_monai.audit.pairing import pair
from fas_monai.audit.reader import Reader, find_reader, with_reader
from fas_monai.audit.reader_verdict import ENDPOINTS, outcome_of, reader_verdict
from fas_monai.audit.runs import StoredRun, options_of_two, read_run
from fas_monai.audit.subsets import Measured, measure
from fas_monai.audit.wording import MARGIN, positive_decision
from fas_monai.core.errors import InputError
from fas_monai.core.report_files import REPORT
from fas_monai.tables.status import SYNTHETIC, marked_synthetic

COMPARISON_FILES = (REPORT, "comparison.csv", "differences.svg")


@dataclass(frozen=True)
class Comparison:
    """`differences` has the rows of `comparison.csv`, and `table` adds `a` and `b`. Printing gives the verdict.

    A difference is `b` minus `a`: the second model minus the first, or the model minus the reader.
    """

    differences: pd.DataFrame
    results: Differences = field(repr=False)
    account: Account = field(repr=False)
    _options: CompareOptions = field(repr=False)
    _sources: list[Path] = field(repr=False)
    _decisions: list[str] = field(repr=False)

    @property
    def table(self) -> pd.DataFrame:
        return self.results.table

    @property
    def verdict(self) -> list[str]:
        return [str(line) for line in self.account.verdict]

    @property
    def findings(self) -> list[str]:
        return self.account.details

    def __str__(self) -> str:
        return as_text(self.results, self.account, f"Both were tested on the same {self.results.cohort}.")

    def save(self, folder: str | Path) -> Path:
        """Write `report.html`, `comparison.csv` and the plot. Returns the report's path."""
        folder, everyone, options = Path(folder).expanduser(), self.results.everyone, self._options
        check_folder(folder, COMPARISON_FILES, self._sources)
        return write_report(
            folder,
            "audit/comparison.html",
            {"comparison.csv": self.differences},
            {"differences.svg": forest_of_differences(self.results, options.margin if options.reader else None)},
            lead=self.account.verdict[0],
            account=replace(self.account, verdict=self.account.verdict[1:]),
            results=self.results,
            say=words_of_differences,
            measured=self.results.measured[0],
            decisions=self._decisions,
            options=options,
            margin=options.margin or MARGIN,
            by_patient=everyone.patients < everyone.n or options.unit != "image",
        )


@dataclass(frozen=True)
class _Source:
    """A table or a run's folder, as the user gave it."""

    given: Predictions
    run: StoredRun | None

    @property
    def predictions(self) -> Predictions:
        return self.run.predictions if self.run else self.given

    @property
    def path(self) -> Path | None:
        return None if isinstance(self.given, pd.DataFrame) else Path(os.path.abspath(Path(self.given).expanduser()))

    @property
    def name(self) -> str:
        return "" if self.path is None else self.path.name if self.run else self.path.stem

    def is_same_as(self, other: "_Source") -> bool:
        return self.given is other.given or (self.path is not None and self.path == other.path)


def _names_of_models(sources: list[_Source], options: CompareOptions) -> list[str]:
    """The first that tells them apart: their files, the folders that those are in, or their columns."""
    paths = [source.path.parts for source in sources if source.path]
    choices = [options.names, [source.name for source in sources]]
    if len(paths) == 2:
        choices += [list(parts) for parts in zip(*map(reversed, paths), strict=False)]
    choices.append([model.score for model in options.of_each])
    if sources[0].is_same_as(sources[1]):
        choices.append([model.decision or f"threshold {model.threshold}" for model in options.of_each])
    return next((names for names in choices if len(set(filter(None, names))) == 2), ["first model", "second model"])


def _measured(cases: Cases, options: CompareOptions, notes: list[str]) -> tuple[Cases, list[Measured], list[str]]:
    cases, counting = counted_cases(cases)
    with tqdm(total=options.replicates, desc="Resampling", mininterval=0.5) as bar:
        return cases, measure(cases, options, bar.update), [*notes, *cases.notes, *counting]


def _finished(
    rows: pd.DataFrame,
    results: Differences,
    account: Account,
    options: CompareOptions,
    sources: list[_Source],
    cases: Cases,
) -> Comparison:
    runs = [source.run for source in sources if source.run]
    synthetic = cases.synthetic or any(run.synthetic for run in runs)
    doubts = [*[f"{SYNTHETIC}."] * synthetic, *(caution for run in runs for caution in run.cautions), *account.cautions]
    options.title = options.title or f"Comparison of {results.names[1]} with {results.names[0]}"
    decisions = [positive_decision(model.threshold, model.decision) for model in options.of_each]
    return Comparison(
        marked_synthetic(rows) if synthetic else rows,
        results,
        replace(account, cautions=list(dict.fromkeys(doubts))),
        options,
        [source.path for source in sources if source.path],
        [positive_decision(None, options.reader), decisions[1]] if options.reader else decisions,
    )


def _audit_command(source: _Source, options: CompareOptions, given: dict[str, Any]) -> str:
    """Of a run, on the cases and by the groups of this comparison."""
    if not source.run:
        return ""
    names = [name.removesuffix("_b") for name, value in given.items() if value is not None]
    names += ["groups"] * (options.groups != source.run.options["groups"])
    overrides = {name: value for name in names if (value := getattr(options, name)) is not None}
    return advised_command("audit", Origin(run=source.run.folder, overrides=overrides), "audit")


def _two_models(sources: list[_Source], given: dict[str, Any]) -> Comparison:
    a, b = sources
    options = CompareOptions(**options_of_two(a.run, b.run, given, needs_id=not a.is_same_as(b)))
    if len({model.threshold is None and not model.decision for model in options.of_each}) > 1:
        raise InputError("--threshold_b and --decision_b need the first model's --threshold or --decision.")
    (first, notes), (second, _) = (
        rows_of_split(open_table(source.predictions, name, model, model.id or "", model.score), model.score, model)
        for source, name, model in zip(sources, ("Table A", "Table B"), options.of_each, strict=True)
    )
    names, cases = _names_of_models(sources, options), pair((first, second), options)
    for name, source, model, table in zip(names, sources, options.of_each, (first, second), strict=True):
        origin = f"the run in {source.given}" if source.run else f"the column '{model.score}' of {table.source}"
        notes += [f"'{name}' is {origin}."] * bool(source.path)
    del first, second, table
    cases, measured, notes = _measured(cases, options, notes)
    doubts = [
        caution
        for of_model, name in zip(measured, names, strict=True)
        for caution in cautions(of_model, options.replicates, f"For '{name}', the")
    ]
    if np.array_equal(cases.scores[0], cases.scores[1], equal_nan=True):
        doubts.append("The two models have the same scores.")
    notes += about_the_rows(measured[0])
    if not np.array_equal(*np.isnan(cases.scores)):
        notes.append(
            "The models find different images ungradable. Ranking and calibration are compared on those that both "
            "graded, and each model refers its own ungradable images."
        )
    table = difference_table(measured[0], measured[1], cases)
    results = Differences(table, measured, names, str(options.finding), options.margin, ("auc",))
    audits = [_audit_command(source, model, given) for source, model in zip(sources, options.of_each, strict=True)]
    verdict = comparison_verdict(results, audits)
    account = Account(list(verdict), doubts, notes, list(comparison_findings(results)))
    return _finished(table[COLUMNS], results, account, options, sources, cases)


def _origin_of_threshold(options: CompareOptions, *, is_the_runs: bool) -> str:
    rule = "decision rule" if options.threshold is None else "threshold"
    rule += f", {options.threshold:.4g}," if isinstance(options.threshold, float) else ""
    if is_the_runs:
        return f"The model's {rule} was chosen on its run's validation split."
    return f"The model's {rule} was taken as given. If it was chosen on these patients, the results flatter the model."


def _against_a_reader(sources: list[_Source], reader: Reader) -> Comparison:
    model, readings = sources[1 - reader.side], sources[reader.side]
    one_table, given = model.is_same_as(readings), reader.flags
    model = sources[0] if one_table else model
    flags = options_of_two(model.run, model.run, given, needs_id=not one_table)
    options = CompareOptions(**{name: flags[name] for name in flags if name not in CompareOptions.of_the_second})
    cases, notes, doubts = with_reader(
        model.predictions, None if one_table else readings.predictions, options, of_run=bool(model.run)
    )
    # A column's name may say what was asked and not who answered, so a file of the reader's own gives the name.
    names = [readings.name if readings.name not in ("", model.name) else reader.column, model.name or options.score]
    if options.names:
        names = options.names[::-1] if reader.side else options.names
    cases, measured, notes = _measured(cases, options, notes)
    if not are_decisions(cases.scores[1]):
        doubts += cautions(measured[1], options.replicates, "The model's")
    elif reader.is_guessed:
        doubts.append(f"Both give only yes or no, and '{names[0]}' was taken for the reader. Name it with --reader.")
    table = difference_table(measured[0], measured[1], cases, decisions_only=True)
    results = Differences(table, measured, names, str(options.finding), options.margin, ENDPOINTS)
    is_the_runs = bool(model.run) and given["threshold"] is None and not given["decision"]
    verdict = reader_verdict(results, _origin_of_threshold(options, is_the_runs=is_the_runs))
    findings = [line for by in measured[0].breakdowns for line in findings_of_groups(results, by.name)]
    rows = table[COLUMNS].assign(model=table["b"], reader=table["a"], margin=np.nan, non_inferiority="")
    for row in results.overall.values() if options.margin else ():
        rows.loc[row.Index, ["margin", "non_inferiority"]] = options.margin, outcome_of(row, options.margin or 0)
    return _finished(rows, results, Account(list(verdict), doubts, notes, findings), options, [model, readings], cases)


@CompareOptions.as_keywords
def compare_predictions(a: Predictions, b: Predictions | None = None, **given: Any) -> Comparison:
    """Compare two models, or a model and a reader, on the same cases.

    Args:
        a: The first model's predictions, or its run's folder, which knows its own columns, groups and threshold.
        b: The second model's predictions or a reader's answers, in any order. Leave it out if `a` has both.
    """
    first = _Source(a, read_run(a))
    sources = [first, _Source(a, first.run) if b is None else _Source(b, read_run(b))]
    one_table = first.is_same_as(sources[1])
    if b is None and not any(given.get(name) is not None for name in ("reader", *CompareOptions.of_the_second)):
        raise InputError("Name a second table, or the column to compare with: a reader's --reader, or --score_b.")
    scores = [source.run.options["score"] if source.run else None for source in sources]
    if reader := find_reader([source.predictions for source in sources], scores, given, one_table=one_table):
        return _against_a_reader(sources, reader)
    return _two_models(sources, given)
