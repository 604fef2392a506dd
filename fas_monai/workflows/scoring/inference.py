"""A trained model's probability and decision for images without labels."""

import logging
from collections import Counter

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError
from fas_monai.core.written import WrittenFiles
from fas_monai.images.admission import Verdict
from fas_monai.images.discovery import find_images
from fas_monai.images.stack_discovery import find_scans
from fas_monai.runs.decisions.stacks import decided, stack_columns, threshold_cautions
from fas_monai.runs.group_thresholds import NO_GROUP
from fas_monai.runs.predictor import ImageFiles, Result, logits_of
from fas_monai.runs.trained import TrainedModel
from fas_monai.tables.eye_columns import image_rows
from fas_monai.tables.manifest import image_paths
from fas_monai.tables.reading import Table, read_table
from fas_monai.tables.status import marked_synthetic
from fas_monai.tables.writing import write_csv
from fas_monai.training.settings import InferenceSettings

logger = logging.getLogger(__name__)


class Inference:
    """Finds the images when it is made. `run` takes the results of its `images`."""

    def __init__(self, settings: InferenceSettings, trained: TrainedModel) -> None:
        self.settings, self.trained = settings, trained
        self.predictions = path = settings.predictions or trained.beside("_inference.csv")
        if path.is_dir():
            raise InputError(f"--predictions is the folder {path}: name a CSV file.")
        trained.check_free(path, "predictions", settings.manifest)
        self.written = WrittenFiles.of_file(path, "inference")
        if self.written.foreign([path.name]):
            raise InputError(f"{path} is there, and inference did not write it as it is: pass another --predictions.")
        self.images: list[ImageFiles] = []  # `run` refuses if there is no model or no source of images.
        table: Table | None = None
        if trained.finished and settings.manifest:
            name = settings.image_column or trained.settings["image_column"] or "image"
            table = read_table(settings.manifest, [name, *name.split(","), "image"], encoding=settings.encoding)
            has_named_column = settings.image_column or table.find(name) or table.find(name.split(",")[0])
            table, name = image_rows(table, name if has_named_column else "image")
            column = table.column(name)
            self.names, paths = column.tolist(), image_paths(column, settings.dataset_dir or settings.manifest.parent)
            self.images = trained.images([[path] for path in paths], table)
        elif trained.finished and settings.dataset_dir:
            if trained.scores_stacks:
                found = find_scans(settings.dataset_dir, trained.kind)
            else:
                found = find_images(settings.dataset_dir, trained.kind, trained.admission.b_scans)
            found = [source for source in found if source.name != path]
            self.names = [source.name.relative_to(settings.dataset_dir).as_posix() for source in found]
            self.images = trained.images([source.paths for source in found], None)
        if self.images:
            self.rule = trained.rule(settings.threshold)
            self.groups = self.rule.by.names_of(table) if self.rule.by else np.full(len(self.images), NO_GROUP)

    def run(self, results: list[Result]) -> None:
        self.trained.require_finished()
        if not self.images:
            raise InputError("Name the images to score with --dataset_dir or --manifest.")
        nameless = Result(Verdict("refused", "the row names no image"))
        results = [scored_image if name else nameless for scored_image, name in zip(results, self.names, strict=True)]
        rule = self.rule
        results = [decided(result, rule.of_group(name)) for result, name in zip(results, self.groups, strict=True)]
        rows = pd.DataFrame({"image": [name.encode(errors="backslashreplace").decode() for name in self.names]})
        rows = rows.assign(**rule.columns(logits_of(results, rule.task.outputs), self.groups), **stack_columns(results))
        rows["status"] = [str(result.verdict) for result in results]
        if rule.chosen_on:
            rows["threshold_chosen_on"] = rule.chosen_on.text
        for caution in threshold_cautions(results, rule):
            logger.warning(caution)
        with self.written.replacing([self.predictions.name]) as scratch:
            write_csv(marked_synthetic(rows) if self.trained.record.synthetic else rows, scratch[self.predictions.name])
        count = Counter(result.verdict.status for result in results)
        if count["refused"] == len(results):
            raise InputError(f"No image could be scored. The reasons are in {self.predictions}.")
        at = f" at threshold {rule.threshold:.4f}" * rule.has_referral
        if rule.by:
            at = f" at a threshold for each group of {rule.by.grouping.title}"
            for caution in rule.by.caution(self.groups):
                logger.warning(caution)
        scored = f"Scored {count['ok']:,} images{at}"
        text = f"{scored}, found {count['ungradable']:,} ungradable and refused {count['refused']:,}"
        logger.log(logging.INFO if count["ok"] == len(results) else logging.WARNING, "%s: %s", text, self.predictions)
