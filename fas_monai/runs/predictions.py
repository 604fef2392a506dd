"""From results to a table of predictions, and from that to a report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.admission import SEEN
from fas_monai.audit.cases import Predictions
from fas_monai.audit.classes import ClassColumns
from fas_monai.audit.single import Audit
from fas_monai.audit.views import View as AuditView
from fas_monai.audit.views import ViewsAudit, audit_views
from fas_monai.data.manifest import Manifest
from fas_monai.decisions import DecisionRule
from fas_monai.runs.predictor import Result, logits_of
from fas_monai.tables.reading import column_key
from fas_monai.tables.status import NOTE_COLUMNS, STATUS_COLUMNS, SYNTHETIC, read_status
from fas_monai.tables.writing import write_csv
from fas_monai.tasks import threshold_column
from fas_monai.tasks.referral import REFERRAL_LABEL

logger = logging.getLogger(__name__)

_OF_A_VIEW = ("score", "label", "positive", "negative")


def write_predictions(
    manifest: Manifest, rule: DecisionRule, places: np.ndarray, results: Sequence[Result], path: Path, synthetic: bool
) -> None:
    """The manifest's rows with the results of a model with this rule, in place of any earlier model's.

    Of the decisions it has only that on a referral, and only where no threshold on `probability` would give it.
    """
    task, labelled = rule.task, manifest.task
    kept = ["decision"] * task.is_compound
    columns = rule.columns(logits_of(results, task.outputs))
    columns = {name: column for name, column in columns.items() if name in kept or not name.startswith("decision")}
    if labelled.refer:
        columns = {REFERRAL_LABEL: pd.array(labelled.labels(manifest.targets[places]), "Int8")} | columns
    table, scores = manifest.table, manifest.table.find(task.views[0].score)
    status, note = (next(filter(None, map(table.find, names)), None) for names in (STATUS_COLUMNS, NOTE_COLUMNS))
    old = list(filter(None, map(table.find, columns)))
    old += [status] if scores and status and read_status(table, table.column(scores)) is not None else []
    old += [note] if note and (table.column(note) == SYNTHETIC).all() else []
    rows: pd.DataFrame = table.frame.iloc[places].drop(columns=old)
    if not scores and (theirs := table.find("decision")) in old:  # It is the user's, and no earlier model's.
        rows["manifest_decision"] = table.column(str(theirs)).iloc[places]

    def free(names: Sequence[str]) -> str:
        return names[0] if table.find(names[1]) not in (None, *old) else names[1]

    columns[free(STATUS_COLUMNS)] = [str(result.verdict) for result in results]
    write_csv(rows.assign(**columns, **{free(NOTE_COLUMNS): SYNTHETIC} if synthetic else {}), path)


def audit_of_views(
    manifest: Manifest, predictions: Predictions, rule: DecisionRule, *, in_folds: bool = False, **options: Any
) -> Audit | ViewsAudit:
    """The audit of a file that `write_predictions` made. With `in_folds`, it has each row's thresholds in columns."""
    asked: dict[str, dict[str, Any]] = {
        column_key(view.score): {"threshold": threshold_column(view) if in_folds else rule.thresholds[view.output]}
        for view in rule.task.views
    }
    if rule.task.is_compound:
        asked["probability"] = {"decision": "decision"}
    views = [
        AuditView(
            view.name,
            view.name,
            view.score,
            view.label,
            view.classes.positive,
            view.classes.negative,
            **asked[column_key(view.score)],
        )
        for view in manifest.task.views
    ]
    shared = {key: value for key, value in manifest.audit_options().items() if key not in _OF_A_VIEW}
    agreement = manifest.task.agreement
    audit = audit_views(predictions, views, agreement and ClassColumns(*agreement), **shared, **options)
    return audit.with_notes([*[rule.sentence] * (rule.task.is_compound and not in_folds), *manifest.task.notes])


def seen_caution(results: Sequence[Result]) -> list[str]:
    seen = sum(result.verdict == SEEN for result in results)
    return [f"Images that the model was trained or tuned on, which are left out: {seen:,}."] * bool(seen)


def report(
    manifest: Manifest,
    predictions: Path,
    rule: DecisionRule,
    notes: Sequence[str],
    cautions: Sequence[str],
    **options: Any,
) -> None:
    """Audit a file of predictions, write the report beside it, and print its verdict."""
    audit = audit_of_views(manifest, predictions, rule, **options)
    audit = audit.with_notes(notes=[*manifest.notes, *notes], cautions=[*manifest.cautions, *cautions])
    logger.info("The report is %s", audit.save(predictions.parent))
    print(f"\n{audit}")
