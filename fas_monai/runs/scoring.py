"""From images to results, and from results to a report."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from scipy.special import expit

from fas_monai.admission import Verdict
from fas_monai.audit.single import Audit, audit_predictions
from fas_monai.data.manifest import Manifest
from fas_monai.runs import processes
from fas_monai.runs.backends import full_precision
from fas_monai.tables.status import NOTE_COLUMNS, STATUS_COLUMNS, SYNTHETIC, read_status
from fas_monai.tables.writing import write_csv

logger = logging.getLogger(__name__)

SEEN = Verdict("refused", "the model was trained or tuned on this image")
NOT_FINITE = Verdict("refused", "its score is not finite")


class Result(NamedTuple):
    """One image's. `logit` is NaN unless its verdict is `ok`."""

    verdict: Verdict
    logit: float = np.nan
    content: str = ""


def has_image(manifest: Manifest, place: int) -> bool:
    """A row that names no file is a slip in the manifest, and not an image without a result."""
    return bool(manifest.table.column(manifest.layout.image_column).iloc[place]) and manifest.paths[place].exists()


def score(evaluator: SupervisedEvaluator, title: str) -> list[Result]:
    results: list[Result] = []

    def collect() -> None:
        batch, output = evaluator.state.batch, evaluator.state.output["pred"].detach().as_subclass(torch.Tensor)
        for i, (logit, problem) in enumerate(zip(output.cpu().double()[:, 0].tolist(), batch["problem"], strict=True)):
            verdict = Verdict(batch["status"][i] if "status" in batch else "refused", problem) if problem else Verdict()
            verdict = verdict if problem or np.isfinite(logit) else NOT_FINITE
            content = batch["content"][i] if "content" in batch else ""
            results.append(Result(verdict, np.nan if verdict.reason else logit, content))
        bar.update()

    bar = processes.progress_bar(title, evaluator.state.epoch_length)
    with bar, full_precision(), evaluator.add_event_handler(Events.ITERATION_COMPLETED, collect):
        evaluator.run()
    return processes.gathered(results)


def score_rows(evaluator: SupervisedEvaluator, title: str, manifest: Manifest, places: np.ndarray) -> np.ndarray:
    """The logits of these rows of a manifest, which have been admitted. One that fails now is an error."""
    results = score(evaluator, title)
    for place, result in zip(places, results, strict=True):
        if result.verdict.reason:
            manifest.add_image_problem(place, result.verdict.reason)
    manifest.problems.raise_any()
    return np.array([result.logit for result in results])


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

    columns: dict[str, Any] = {"probability": expit([result.logit for result in results])}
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
