"""A training run's folder, as the table and the flags of a comparison."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fas_monai.audit.cases import Cases, Predictions
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.migrations.decisions import with_decisions
from fas_monai.runs.record import RunRecord
from fas_monai.stats.bootstrap import decide
from fas_monai.stats.groups import fold
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.pigment import with_thirds
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks import decision_column, threshold_column

RULE_FLAGS = ("threshold", "decision")


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    predictions: Predictions
    options: dict[str, Any]
    name: str
    synthetic: bool
    cautions: list[str]
    can_be_adapted: bool
    compound_rule: DecisionRule | None
    reported_groups: list[str]


def read_run(source: Any) -> StoredRun | None:
    """None unless `source` is a folder."""
    if not isinstance(source, (str, Path)) or not (folder := Path(source).expanduser()).is_dir():
        return None
    if (record := RunRecord.read(folder / "run.json")) is None:
        raise InputError(f"{folder} is not the folder of a training run. Name a file of predictions instead.")
    settings = record.settings
    if not record.finished:
        raise InputError(f"The run in {folder} has not finished: repeat its command to continue it.")
    if record.export:
        raise InputError(f"{folder} is an exported bundle, which holds no predictions. Name its run's folder.")
    predictions, layout = folder / "predictions.csv", record.layout
    rows, layout, cautions = layout.fitted(layout.read(predictions), stored=True)
    task = layout.make_task()
    options: dict[str, Any] = {
        "id": layout.image_column,
        "threshold": threshold_column(task.views[0]) if record.threshold is None else record.threshold,
        "decision": None,
    }
    # The folds of a cross-validation before format 5 have their thresholds alone.
    if task.is_compound and (record.threshold is not None or record.stores_decisions):
        options |= {"threshold": None, "decision": "decision"}
    if attribute := settings.get("threshold_by"):
        options |= {"threshold": None, "decision": decision_column(task.views[0])}
        options["groups"] = list(dict.fromkeys([*layout.attribute, attribute]))
        too_few = record.group_thresholds.too_few if record.group_thresholds else []
        cautions.append(
            f"The run's own decisions use a threshold for each group of {attribute}, which some laws restrict. "
            + f"Groups with too few cases take the pooled threshold: {listing(too_few)}. " * bool(too_few)
            + "A threshold that you pass is everyone's, and replaces them."
        )
    if not task.has_referral:
        cautions.append(f"Of the run's {layout.task}, this is about {layout.levels[0]} alone: see --score and --label.")
    if record.adaptation and record.adaptation.cross_fitted:
        cautions.append("The scores are cross-fitted, on the patients that the model was adapted on.")
    name = f"{folder.resolve().name} ({settings['method']})"
    can_be_adapted = not (record.wraps_network or task.is_exclusive)
    table = with_decisions(predictions, record)
    rule = DecisionRule.of(record) if task.is_compound and record.threshold is not None else None
    options = layout.audit_options() | options
    groups = with_thirds(options["groups"], rows)
    return StoredRun(folder, table, options, name, record.synthetic, cautions, can_be_adapted, rule, groups)


def output_columns(rule: DecisionRule) -> dict[int, str]:
    """The column of predictions that has each output's probability."""
    of_grades = {output: f"probability_{grade}" for output, grade in enumerate(rule.task.scale[1:])}
    return {view.output: view.score for view in rule.task.views} | of_grades


def under_the_rule(cases: Cases, table: Table, rule: DecisionRule) -> Cases:
    """As in deployment, a threshold replaces the main finding's alone, and the other outputs still refer."""
    scored, problems = ~np.isnan(cases.scores[0]), Problems(table.source)
    probabilities = np.full((len(scored), rule.task.outputs), np.nan)
    for output, name in output_columns(rule).items():
        probabilities[scored, output] = read_numbers(table.column(name)[scored], problems)
    problems.raise_any()
    by_others = rule.with_threshold(np.inf).decide(probabilities) == 1
    score, (threshold,) = np.where(by_others, 1.0, probabilities[:, rule.task.main_view.output]), cases.thresholds
    note = (
        f"A threshold here is that of {rule.task.main_view.name}, like --threshold in deployment. "
        "The model's other outputs still refer at their own thresholds."
    )
    decisions: list[np.ndarray | None] = cases.decisions if threshold is None else [decide(score, threshold)]
    return replace(cases, rule_score=score, decisions=decisions, notes=(*cases.notes, note))


def _options_of(a: StoredRun | None, b: StoredRun | None, given: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, and the runs' own for the others."""
    runs = [run.options for run in (a, b) if run]
    stored = {name: value for options in reversed(runs) for name, value in options.items() if name not in RULE_FLAGS}
    if a and b:
        meanings = {(fold(run["label"]), *sorted(map(fold, run["positive"]))) for run in runs}
        if len(meanings) > 1 and not given.get("label"):
            raise InputError("The two runs were trained on different labels. Name one with --label and --positive.")
        for name in ("groups", "negative", "ungradable"):
            stored[name] = list(dict.fromkeys(runs[0][name] + runs[1][name]))
    # A run's threshold holds only for the run's score.
    keeps_rule = all(given.get(name) is None for name in RULE_FLAGS)
    has_own_rule = any(given.get(f"{name}_b") is not None for name in RULE_FLAGS)
    scores = [given.get("score"), None if has_own_rule else given.get("score_b")]
    if a and b and keeps_rule and all(fold(score) == fold(stored["score"]) for score in filter(None, scores)):
        stored |= {name: a.options[name] for name in RULE_FLAGS}
        if not has_own_rule:
            stored |= {f"{name}_b": b.options[name] for name in RULE_FLAGS}
    if given.get("label") or given.get("positive"):  # The runs' classes hold only for their label.
        is_same = not given.get("positive") and fold(given.get("label")) == fold(stored.get("label"))
        stored |= {} if is_same else dict.fromkeys(("positive", "negative", "ungradable", "finding"))
    if given.get("patient") or given.get("patient_pattern"):  # These replace both of the runs' flags for patients.
        stored |= {"patient": stored.get("id") if given.get("patient_pattern") else None, "patient_pattern": None}
    if given.get("worse_eye"):  # It replaces the runs' unit.
        stored |= {"unit": "image", "eye": None, "fields": None}
    return given | {name: value for name, value in stored.items() if given.get(name) is None}


def _require(options: dict[str, Any], *names: str) -> dict[str, Any]:
    if missing := [f"--{name}" for name in names if options.get(name) is None]:
        raise InputError(f"For a table of predictions, pass {', '.join(missing)}. A run's folder needs no flag.")
    return options


def options_of_two(
    a: StoredRun | None, b: StoredRun | None, given: dict[str, Any], *, needs_id: bool
) -> dict[str, Any]:
    return _require(_options_of(a, b, given), *["id"] * needs_id, "score", "label")


def options_of_one(run: StoredRun | None, given: dict[str, Any]) -> dict[str, Any]:
    options = _require(_options_of(run, run, given), "score", "label")
    return {name: value for name, value in options.items() if name not in ("id", "threshold_b", "decision_b")}
