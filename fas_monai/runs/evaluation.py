"""A trained model's report on labelled images: its own test split, or another site's."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from monai.engines import SupervisedEvaluator

from fas_monai.data.manifest import Layout, Manifest, image_paths
from fas_monai.errors import InputError
from fas_monai.runs.scoring import report, score_rows, write_predictions
from fas_monai.runs.settings import EvaluateSettings
from fas_monai.runs.trained import TrainedModel
from fas_monai.tables.reading import Table, read_table

logger = logging.getLogger(__name__)


class Evaluation:
    def __init__(self, settings: EvaluateSettings, trained: TrainedModel) -> None:
        self.settings, self.trained = settings, trained
        self.items: list[dict[str, Any]] = []
        if not trained.finished:
            return  # `run` refuses.
        self.predictions = (settings.eval_dir or trained.beside("_eval")) / "predictions.csv"
        trained.check_free(self.predictions, "eval_dir", settings.manifest)
        root = settings.dataset_dir or (settings.manifest.parent if settings.manifest else trained.image_root())
        self.manifest = manifest = Manifest(*self._table_and_layout(), root)
        has_test = manifest.split is not None and "test" in manifest.split
        self.split = settings.split or ("test" if has_test else "all")
        self.places = np.flatnonzero(np.full(len(manifest.rows), self.split == "all") | (manifest.split == self.split))
        if not len(self.places):
            raise InputError(f"{manifest.table.source} has no rows in the {self.split} split.")
        logger.info("Scoring %d of %d rows (--split %s).", len(self.places), len(manifest.rows), self.split)
        self.items = trained.items(manifest.paths, manifest.table, self.places)

    def _table_and_layout(self) -> tuple[Table, Layout]:
        """A flag that is not given keeps the run's value. A column keeps the run's name, if the table has it."""
        flags, stored = self.settings.model_dump(), self.trained.settings
        columns = [key for key in Layout.__annotations__ if key.endswith("_column")]
        names = [name for key in columns for name in (flags[key], stored[key], key.removesuffix("_column")) if name]
        encoding = self.settings.encoding if self.settings.manifest else None
        table = read_table(self.settings.manifest or self.trained.folder.split, names, encoding=encoding)
        inherited = {key: stored[key] for key in columns if stored[key] and table.find(stored[key])}
        inherited |= {key: stored[key] for key in ("attribute", "unknown")}
        if table.find(stored["label_column"] or "label") and flags["label_column"] in (None, stored["label_column"]):
            inherited["positive"] = stored["positive"]
        return table, replace(self.settings.layout(), **{k: v for k, v in inherited.items() if not flags[k]})

    def _count_seen(self) -> int:
        """How many of the images the run was trained or tuned on."""
        column = self.trained.settings["image_column"] or "image"
        table = read_table(self.trained.folder.split, [column])
        tested = read_table(self.trained.folder.predictions, [column]).column(column)
        seen = image_paths(table.column(column)[~table.column(column).isin(tested)], self.trained.image_root())
        return len(set(seen) & {self.manifest.paths[place] for place in self.places})

    def run(self, evaluator: SupervisedEvaluator) -> None:
        threshold = self.trained.load(evaluator.network, self.settings.threshold)
        logits = score_rows(evaluator, "Scoring", self.manifest, self.places)
        write_predictions(self.manifest, self.places, logits, self.predictions)
        stored = self.trained.settings
        data = "trained on SYNTHETIC phantoms" if self.trained.record["synthetic"] else stored["finding"]["name"]
        title = f"{stored['bundle']} ({stored['method']}), {data}: "
        title += "all rows" if self.split == "all" else f"{self.split} split"
        title += f" of {self.settings.manifest.name}" if self.settings.manifest else ""
        has_tables = self.trained.folder.split.exists() and self.trained.folder.predictions.exists()
        if has_tables and (seen := self._count_seen()):
            logger.warning("The model was trained or tuned on %d of these images, which flatters it.", seen)
            title += f", with {seen:,} images that the model was trained or tuned on"
        report(self.manifest, self.predictions, threshold, self.settings.replicates, title)
