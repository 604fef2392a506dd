"""From results to a table of predictions, and from that to a report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.admission import SEEN
from fas_monai.audit.single import Audit, audit_predictions
from fas_monai.data.manifest import Manifest
from fas_monai.runs.predictor import Result, logits_of
from fas_monai.tables.status import NOTE_COLUMNS, STATUS_COLUMNS, SYNTHETIC, read_status
from fas_monai.tables.writing import write_csv

logger = logging.getLogger(__name__)


def write_predictions(
    manifest: Manifest, places: np.ndarray, results: Sequence[Result], path: Path, synthetic: bool
) -> None:
    """The manifest's rows with their results. Those of an earlier model go, and the user's own columns stay."""
    table, scores = manifest.table, manifest.table.find("probability")
    status, note = (next(filter(None, map(table.find, names)), None) for names in (STATUS_COLUMNS, NOTE_COLUMNS))
    old = [scores] if scores else []
    old += [status] if scores and status and read_status(table, table.column(scores)) is not None else []
    old += [note] if note and (table.column(note) == SYNTHETIC).all() else []
    rows: pd.DataFrame = table.frame.iloc[places].drop(columns=old)

    def free(names: Sequence[str]) -> str:
        return names[0] if table.find(names[1]) not in (None, *old) else names[1]

    columns = manifest.task.columns(logits_of(results, manifest.task.outputs))
    columns[free(STATUS_COLUMNS)] = [str(result.verdict) for result in results]
    write_csv(rows.assign(**columns, **{free(NOTE_COLUMNS): SYNTHETIC} if synthetic else {}), path)


def audit_of(manifest: Manifest, predictions: Path, **options: Any) -> Audit:
    """The audit of a file that `write_predictions` made from this manifest."""
    return audit_predictions(predictions, score="probability", **manifest.audit_options(), **options)


def report(
    manifest: Manifest,
    predictions: Path,
    results: Sequence[Result],
    notes: Sequence[str],
    cautions: Sequence[str],
    **options: Any,
) -> None:
    """Audit a file of predictions, write the report beside it, and print the AUC of each group."""
    if seen := sum(result.verdict == SEEN for result in results):
        cautions = [*cautions, f"Images that the model was trained or tuned on, which are left out: {seen:,}."]
    audit = audit_of(manifest, predictions, **options)
    audit = audit.with_notes(notes=[*manifest.notes, *notes], cautions=[*manifest.cautions, *cautions])
    logger.info("The report is %s", audit.save(predictions.parent))
    print(f"\n{audit}")
