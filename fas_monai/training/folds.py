"""Cross-validation by patient: an ordinary run for each fold, and one report on all the rows that they tested."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ignite.distributed as idist
import pandas as pd

from fas_monai.audit.cohort import origin_in
from fas_monai.audit.run_report import report, title_of
from fas_monai.audit.wording import by_source
from fas_monai.core import processes
from fas_monai.core.errors import InputError
from fas_monai.runs import RunFolder, TrainedModel
from fas_monai.runs.record import RunRecord
from fas_monai.tables.reading import NONE
from fas_monai.tables.tasks import threshold_column
from fas_monai.tables.writing import write_csv
from fas_monai.training.inspection import check_leakage, show_data
from fas_monai.training.job import Training, first_record
from fas_monai.training.resuming import run_to_continue
from fas_monai.training.settings import TrainSettings

logger = logging.getLogger(__name__)

# From a fold's flags to its job, and to the function that trains it.
FoldStarter = Callable[[dict[str, Any]], tuple[Training, Callable[[], object]]]


def cross_validate(settings: TrainSettings, config: dict[str, Any], start_fold: FoldStarter) -> None:
    """Train the folds that are still to do. `config` is the running one, which each fold's starts from."""
    assert settings.folds
    folder, record = RunFolder(settings.output_dir), first_record(settings, config)
    with folder.locked():
        folder.check_free(settings.manifest, settings.weights, phantoms=False)
        earlier = None if settings.overwrite else run_to_continue(folder, record)
        record.rows_fingerprint = earlier.rows_fingerprint if earlier else ""
        record.leakage = earlier.leakage if earlier else None
        given = {flag: None if value == [] else value for flag, value in record.settings.items()}
        unlabelled = None  # A fold stores only the rows that have a label.
        for fold in range(1, settings.folds + 1):
            fold_folder = folder.fold(fold)
            if earlier and fold_folder.finished:
                _check_same_groups(fold_folder, settings)
                continue
            logger.info("Fold %d of %d.", fold, settings.folds)
            flags = {"fold": fold, "output_dir": str(fold_folder.path), "report": False, "overwrite": not earlier}
            flags["cache_dir"] = str(settings.cache_dir or folder.cache.parent)
            job, train = start_fold(given | flags)
            _claim(folder, record, job)
            unlabelled = job.cohort.manifest.unlabelled
            if fold == 1 and processes.leads():
                record.leakage = check_leakage(job.cohort, folder, settings.report)
                folder.begin(record)
                show_data(job.cohort, folder, record)
            train()
            idist.barrier()
        if processes.leads():
            _pool(settings, folder, record, unlabelled)


def _check_same_groups(finished: RunFolder, settings: TrainSettings) -> None:
    """One table of predictions cannot hold folds whose thresholds are by different attributes."""
    if (record := finished.read_record()) and (then := record.settings.get("threshold_by")) != settings.threshold_by:
        raise InputError(
            f"{finished.path} has finished with --threshold_by {then or NONE}, which every fold must share. "
            "Pass that, another --output_dir, or --overwrite true to start again."
        )


def _claim(folder: RunFolder, record: RunRecord, job: Training) -> None:
    """Nothing of an earlier run is removed until the first fold has passed its checks."""
    fingerprint = job.cohort.rows_fingerprint
    if not record.rows_fingerprint:
        record.rows_fingerprint = fingerprint
        idist.barrier()
        if processes.leads():
            folder.clear(job.inputs)
            folder.begin(record)
    elif record.rows_fingerprint != fingerprint:
        raise InputError(
            f"{folder.path} holds folds that were trained on other images, labels, groups or patients. "
            "Restore those, pass another --output_dir, or pass --overwrite true to start again."
        )


def _pool(settings: TrainSettings, folder: RunFolder, record: RunRecord, unlabelled: int | None) -> None:
    folds = [TrainedModel(folder.fold(fold).path) for fold in range(1, (settings.folds or 0) + 1)]
    first, parts = folds[0], []
    manifest, task = first.manifest(), first.task
    for number, fold in enumerate(folds, 1):
        rule, added = fold.rule(), dict[str, float](fold=number)
        if not rule.by:  # Otherwise each row names its own.
            added |= {threshold_column(view): rule.thresholds[view.output] for view in task.views}
        table = manifest.layout.read(fold.folder.predictions)
        theirs = {name: f"manifest_{name}" for name in filter(None, map(table.find, added))}
        parts.append(table.frame.rename(columns=theirs).assign(**added))
    images = manifest.table.column(manifest.layout.image_column)
    rows = pd.concat(parts).set_index(images.name, drop=False).loc[images]
    write_csv(rows, folder.predictions)
    record.settings["levels"] = first.settings["levels"]
    record.update(label=first.record.label, val_auc=sum(fold.record.val_auc or 0 for fold in folds) / len(folds))
    if settings.report:
        notes = [
            first.outcome.sentence,
            f"Every row was scored once, by the one of {len(folds)} models that was neither trained nor tuned on its "
            "patient. Each model chose its epoch, calibration and decision rule on validation patients of its own.",
            "Evaluation, inference and export take the model of fold 1.",
        ]
        notes += [f"Fold {n}: {rule.sentence}" for n, fold in enumerate(folds, 1) if (rule := fold.rule()).by]
        cautions = by_source({f"Fold {n}": fold.record.cautions for n, fold in enumerate(folds, 1)})
        title = title_of(manifest, record, f"{len(folds)}-fold cross-validation")
        origin = origin_in(manifest.table, manifest.layout, None, "all", (), unlabelled)
        origin = replace(origin, run=folder.path, leakage=record.leakage)
        options = {"in_folds": True, "replicates": settings.replicates, "title": title}
        report(manifest, folder.predictions, first.rule(), notes, cautions, origin=origin, **options)
    folder.finish(record)
    logger.info("Evaluation, inference and export take the model of fold 1, in %s.", first.folder.path)
