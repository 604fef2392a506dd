"""From results to a table of predictions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fas_monai.images.admission import SEEN
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.decisions.stacks import stack_columns
from fas_monai.runs.group_thresholds import GROUP_COLUMN
from fas_monai.runs.predictor import Result, logits_of
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.status import NOTE_COLUMNS, STATUS_COLUMNS, SYNTHETIC, read_status
from fas_monai.tables.tasks import decision_column, threshold_column
from fas_monai.tables.tasks.referral import REFERRAL_LABEL
from fas_monai.tables.writing import write_csv


def write_predictions(
    manifest: Manifest, rule: DecisionRule, indices: np.ndarray, results: Sequence[Result], path: Path, synthetic: bool
) -> None:
    """The manifest's rows with the results of a model with this rule, in place of any earlier model's.

    Of the decisions it has only that on a referral, and only where no threshold on `probability` would give it.
    With a threshold for each group, it has them all.
    """
    task, labelled = rule.task, manifest.task
    kept = ["decision"] * task.is_compound
    columns = rule.columns(logits_of(results, task.outputs), rule.groups_in(manifest)[indices])
    if not rule.by:
        columns = {name: column for name, column in columns.items() if name in kept or not name.startswith("decision")}
    columns |= stack_columns(results)
    if labelled.refer:
        columns = {REFERRAL_LABEL: pd.array(labelled.labels(manifest.targets[indices]), "Int8")} | columns
    table, scores = manifest.table, manifest.table.find(task.views[0].score)
    status, note = (next(filter(None, map(table.find, names)), None) for names in (STATUS_COLUMNS, NOTE_COLUMNS))
    old = list(filter(None, map(table.find, columns)))
    if scores and table.find(GROUP_COLUMN):  # An earlier model's thresholds would be taken for this one's.
        of_rule = [name(view) for view in task.views for name in (decision_column, threshold_column)]
        old += filter(None, map(table.find, [*of_rule, GROUP_COLUMN]))
    old += [status] if scores and status and read_status(table, table.column(scores)) is not None else []
    old += [note] if note and (table.column(note) == SYNTHETIC).all() else []
    rows: pd.DataFrame = table.frame.iloc[indices].drop(columns=old)
    for name in ("decision", "threshold", GROUP_COLUMN):
        if not scores and (users_column := table.find(name)) in old:  # It is the user's, and no earlier model's.
            rows[f"manifest_{name}"] = table.column(str(users_column)).iloc[indices]

    def free(names: Sequence[str]) -> str:
        return names[0] if table.find(names[1]) not in (None, *old) else names[1]

    columns[free(STATUS_COLUMNS)] = [str(result.verdict) for result in results]
    write_csv(rows.assign(**columns, **{free(NOTE_COLUMNS): SYNTHETIC} if synthetic else {}), path)


def seen_caution(results: Sequence[Result]) -> list[str]:
    seen = sum(result.verdict == SEEN for result in results)
    return [f"Images that the model was trained or tuned on, which are left out: {seen:,}."] * bool(seen)
