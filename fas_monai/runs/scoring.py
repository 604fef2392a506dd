"""From images to probabilities, and from probabilities to a report."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from scipy.special import expit

from fas_monai.audit.single import Audit, audit_predictions
from fas_monai.data.manifest import Manifest
from fas_monai.runs import processes
from fas_monai.tables.writing import write_csv

logger = logging.getLogger(__name__)


def score(evaluator: SupervisedEvaluator, title: str) -> tuple[np.ndarray, list[str]]:
    """Each image's logit in float64, and what kept it from being scored or an empty string."""
    logits: list[np.ndarray] = []
    problems: list[str] = []

    def collect() -> None:
        output = evaluator.state.output["pred"].detach().as_subclass(torch.Tensor)
        logits.append(output.cpu().double().numpy()[:, 0])
        problems.extend(evaluator.state.batch["problem"])
        bar.update()

    bar = processes.progress_bar(title, evaluator.state.epoch_length)
    with bar, evaluator.add_event_handler(Events.ITERATION_COMPLETED, collect):
        evaluator.run()
    result, problems = np.array(processes.gathered(np.concatenate(logits))), processes.gathered(problems)
    finite = np.isfinite(result)
    return result, [p or ("" if ok else "its score is not finite") for p, ok in zip(problems, finite, strict=True)]


def score_rows(evaluator: SupervisedEvaluator, title: str, manifest: Manifest, places: np.ndarray) -> np.ndarray:
    """The logits of these rows of a manifest. Any row that fails is an error: a figure never omits one."""
    logits, problems = score(evaluator, title)
    for place, problem in zip(places, problems, strict=True):
        if problem:
            manifest.add_image_problem(place, problem)
    manifest.problems.raise_any()
    return logits


def write_predictions(manifest: Manifest, places: np.ndarray, logits: np.ndarray, path: Path) -> None:
    rows = manifest.table.frame.iloc[places]
    old = manifest.table.find("probability")
    write_csv(rows.drop(columns=[old] if old else []).assign(probability=expit(logits)), path)


def audit_of(manifest: Manifest, predictions: Path, **options: Any) -> Audit:
    """The audit of a file that `write_predictions` made from this manifest."""
    layout, patient = manifest.layout, None if manifest.patients is None else str(manifest.patients.name)
    options |= {"score": "probability", "label": layout.label_column, "groups": layout.attribute, "patient": patient}
    return audit_predictions(predictions, positive=layout.positive, unknown=layout.unknown, **options)


def report(manifest: Manifest, predictions: Path, threshold: float, replicates: int, title: str) -> None:
    """Audit a file of predictions, write the report beside it, and print the AUC of each group."""
    audit = audit_of(manifest, predictions, threshold=threshold, replicates=replicates, title=title)
    logger.info("The report is %s", audit.save(predictions.parent))
    print(f"\n{audit}")
