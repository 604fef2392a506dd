"""The report on the predictions that a run, an evaluation or an adaptation has written."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fas_monai.audit.cases import Predictions
from fas_monai.audit.classes import ClassColumns
from fas_monai.audit.cohort import Origin, origin_in
from fas_monai.audit.single import Audit
from fas_monai.audit.views import View, ViewsAudit, audit_from
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.record import RunRecord
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.pigment import with_thirds
from fas_monai.tables.reading import column_key
from fas_monai.tables.tasks import decision_column, threshold_column

logger = logging.getLogger(__name__)

_OF_A_VIEW = ("score", "label", "positive", "negative", "finding")


def audit_of_views(
    manifest: Manifest,
    predictions: Predictions,
    rule: DecisionRule,
    *,
    in_folds: bool = False,
    groups: Sequence[str] = (),
    origin: Origin | None = None,
    **options: Any,
) -> Audit | ViewsAudit:
    """The audit of a file that `write_predictions` made. With `in_folds`, it has each row's thresholds in columns.

    `groups` take the place of the manifest's attributes.
    """
    asked: dict[str, dict[str, Any]] = {
        column_key(view.score): {"threshold": threshold_column(view) if in_folds else rule.thresholds[view.output]}
        for view in rule.task.views
    }
    if rule.by:
        asked = {column_key(view.score): {"decision": decision_column(view)} for view in rule.task.views}
    if rule.task.is_compound:
        asked["probability"] = {"decision": "decision"}
    views = [
        View(
            view.name,
            manifest.layout.finding_of(view),
            view.score,
            view.label,
            view.classes.positive,
            view.classes.negative,
            **asked[column_key(view.score)],
        )
        for view in manifest.task.views
    ]
    shared = {key: value for key, value in manifest.audit_options().items() if key not in _OF_A_VIEW}
    shared["groups"] = with_thirds(groups or shared["groups"], manifest.table)
    classes = manifest.task.agreement and ClassColumns(*manifest.task.agreement)
    audit = audit_from(origin or Origin(), predictions, views, classes, manifest.task.has_referral, shared | options)
    basis = [rule.chosen_on.sentence] if rule.chosen_on else []
    states_rule = bool(rule.task.is_compound or rule.by) and not in_folds
    notes = [*[rule.sentence] * states_rule, *basis, *manifest.task.notes]
    return audit.with_notes(notes, cautions=[rule.by.notice] if rule.by else [])


def groups_to_audit(manifest: Manifest, rule: DecisionRule) -> list[str]:
    """The run's attributes, and that of its thresholds."""
    return list(dict.fromkeys([*manifest.layout.attribute, *([rule.by.grouping.attribute] if rule.by else [])]))


def origin_of(manifest: Manifest, rule: DecisionRule, split: np.ndarray | None, reported: str) -> Origin:
    """Of the predictions for the manifest's rows whose `split` is `reported`."""
    groups = with_thirds(groups_to_audit(manifest, rule), manifest.table)
    return origin_in(manifest.table, manifest.layout, split, reported, groups, manifest.unlabelled)


def finding_of(manifest: Manifest) -> str:
    """What the model as a whole detects, such as "glaucoma" or "7 classes"."""
    task = manifest.task
    return manifest.layout.finding_of(task.views[0]) if task.has_referral else f"{len(task.views)} {task.name}"


def title_of(manifest: Manifest, record: RunRecord, which: str) -> str:
    """Such as "Model for glaucoma: test split (fundus_resnet_fas, fas)"."""
    finding, settings = finding_of(manifest), record.settings
    model = "Model trained on SYNTHETIC phantoms" if record.synthetic else f"Model for {finding}"
    return f"{model}: {which} ({settings['bundle']}, {settings['method']})"


def report(
    manifest: Manifest,
    predictions: Path,
    rule: DecisionRule,
    notes: Sequence[str],
    cautions: Sequence[str],
    **options: Any,
) -> None:
    """Audit a file of predictions, write the report beside it, and print its verdict."""
    audit = audit_of_views(manifest, predictions, rule, groups=groups_to_audit(manifest, rule), **options)
    audit = audit.with_notes(notes=[*manifest.notes, *notes], cautions=[*manifest.cautions, *cautions])
    logger.info("The report is %s", audit.save(predictions.parent))
    print(f"\n{audit}")
