"""`fas-monai explain`: from a table or a run's folder to an explanation."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fas_monai.audit.cases import (
    Cases,
    Predictions,
    distinct_specs,
    open_table,
    read_attributes,
    read_cases,
    rows_of_split,
)
from fas_monai.audit.counting import counted_cases, units_of
from fas_monai.audit.findings import are_decisions
from fas_monai.audit.folder import check_folder
from fas_monai.audit.runs import options_of_one, read_run
from fas_monai.core.errors import InputError, Problems
from fas_monai.runs.record import RunRecord
from fas_monai.stats.bootstrap import decide
from fas_monai.stats.roc import observed
from fas_monai.tables.attributes import CROSS, Attribute, columns_of, compact
from fas_monai.tables.pigment import THIRD
from fas_monai.tables.reading import Table
from fas_monai.workflows.explain.evidence import Evidence
from fas_monai.workflows.explain.factors import factor_by_unit, is_derived_from_score
from fas_monai.workflows.explain.options import ExplainOptions
from fas_monai.workflows.explain.report import EXPLANATION_FILES, Explanation

_SPECIFICITY = 0.9


def _counted_factors(
    table: Table, factors: dict[str, Attribute], cases: Cases, options: ExplainOptions
) -> tuple[dict[str, Attribute], list[str]]:
    """The factors that are not derived from the score, by spec and with a level for each counted case, and notes."""
    rows, cases, kept, notes = cases.usable, cases.take(cases.usable), {}, list[str]()
    units = units_of(cases)
    for spec, factor in factors.items():
        notes += factor.remarks
        factor = compact(factor.codes[rows], factor.names, factor.name)
        if is_derived_from_score(factor, cases.scores[0], cases.label):
            notes.append(
                f"--by {spec} was left out, since the scores all but give it. It is the model's own output or a "
                "shortcut, and one mix of it would close any gap without explaining it."
            )
            continue
        if units:
            in_bands = table.find(spec) is None and CROSS not in factor.name
            factor, more = factor_by_unit(factor, units, in_bands=in_bands)
            notes += more
        kept[spec] = factor
    return kept, notes


def _with_a_threshold(cases: Cases) -> tuple[Cases, str]:
    """The tests move a threshold on the score, so they need one even where the table has the model's decisions."""
    score, (decided,) = cases.scores[0], cases.decided
    curve = observed(score, cases.label, np.flatnonzero(cases.ranked))
    if decided is not None:
        specificity = max(np.mean(decided[cases.ranked & (cases.label == 0)] == 0), 1e-3)
        note = "The model's own decisions hold. The tests that move a threshold start from one of the same specificity."
        return replace(cases, thresholds=[float(curve.threshold_at(specificity)[0])]), note
    threshold, which = float(np.nanmax(score)), "the higher of the two scores"
    if not are_decisions(score):
        threshold = float(curve.threshold_at(_SPECIFICITY)[0])
        which = f"the one at which everyone's specificity is {_SPECIFICITY:.2f}"
    decided = decide(score, threshold)
    if cases.incomplete is not None:
        decided[cases.incomplete & (decided == 0)] = np.nan
    return replace(cases, thresholds=[threshold], decisions=[decided]), f"With no --threshold, it is {which}."


def read_evidence(file: Predictions, options: ExplainOptions) -> tuple[Evidence, np.ndarray | None, list[str]]:
    """The evidence, each case's row in the table (None if cases are eyes or patients), and notes on the reading."""
    table = open_table(file, "The table", options, options.score, *columns_of(options.by))
    table, notes = rows_of_split(table, options.score, options)
    problems = Problems(table.source)
    factors = read_attributes(table, options.model_copy(update={"groups": options.by}), problems)
    cases = read_cases(table, options.score, options, problems)
    by = dict(zip(distinct_specs(table, options.by), factors, strict=True))
    groups = zip(distinct_specs(table, options.groups), cases.attributes, strict=True)
    counted, counting = counted_cases(cases)
    by, remarks = _counted_factors(table, by, cases, options)
    table_rows, specs = np.flatnonzero(cases.usable), {column.name: spec for spec, column in (*by.items(), *groups)}
    cases, notes = counted, [*notes, *cases.notes, *counting, *remarks]
    if cases.thresholds[0] is None:
        cases, note = _with_a_threshold(cases)
        notes.append(note)
    # The audit's order, so that any order of the file gives the same draws.
    keys = [cases.patient, *(value for value in cases.thresholds if isinstance(value, np.ndarray))]
    order = np.lexsort([*keys, *(attribute.codes for attribute in cases.attributes), cases.label, *cases.scores])
    factors = [replace(factor, codes=factor.codes[order]) for factor in by.values()]
    evidence = Evidence(cases.take(order), factors, options.replicates, options.seed, specs=specs)
    is_by_image = options.unit == "image"
    return evidence, table_rows[order] if is_by_image else None, list(dict.fromkeys(notes))


def _refuse_an_export(out: Path) -> None:
    for folder in (out.resolve(), *out.resolve().parents):
        try:
            is_export = (record := RunRecord.read(folder / "run.json")) and record.export
        except (OSError, InputError):
            continue
        if is_export:
            raise InputError(f"{folder} is an exported bundle, which must hold no patient data. Pass another --out.")


def explanation_of(source: Path, out: Path, flags: dict[str, Any]) -> Explanation:
    """Explain a table or a run. This checks that `out` can be written, but does not write it."""
    check_folder(out, EXPLANATION_FILES, [source])
    _refuse_an_export(out)
    if (run := read_run(source)) is None:
        if missing := [f"--{name}" for name in ExplainOptions.found_elsewhere if name not in flags]:
            hint = "A run's folder needs none of them." if source.exists() else f"There is no file or folder {source}."
            raise InputError(f"To explain a table of predictions, pass {', '.join(missing)}. {hint}")
        options = ExplainOptions(**dict[str, Any](title=f"Explanation of {source.name}") | flags)
        evidence, _, notes = read_evidence(source, options)
        return Explanation.of(evidence, options, None, notes)
    if taken := [f"--{name}" for name in ("score", "label", "positive", "negative", "split") if name in flags]:
        raise InputError(f"A run is explained as it was trained. For {taken[0]}, name its predictions.csv instead.")
    # The tests that read images are of single images, whatever the run's own report counts.
    known = options_of_one(run, {"unit": "image", "title": f"Explanation of {run.name}"} | flags)
    options = ExplainOptions(**{name: value for name, value in known.items() if name in ExplainOptions.model_fields})
    if not options.groups:
        pigment = f" Without demographics, `--groups {THIRD}` compares thirds by the colour of the fundus."
        raise InputError(
            "The run was trained with no --attribute. Name the groups to compare with --groups."
            + pigment * (THIRD in run.reported_groups)
        )
    evidence, table_rows, notes = read_evidence(run.predictions, options)
    evidence = replace(evidence, cases=replace(evidence.cases, synthetic=run.synthetic))
    if run.options["unit"] != options.unit:
        notes.append(f"The run chose its threshold by {run.options['unit']}, and this page counts each {options.unit}.")
    if table_rows is None:
        notes.append("The causes that need images are tested only with --unit image.")
        return Explanation.of(evidence, options, run, notes)
    from fas_monai.workflows.explain.runs import explain_run

    return explain_run(run, evidence, table_rows, options, notes)
