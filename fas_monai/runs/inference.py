"""A trained model's probability and decision for images without labels."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from monai.engines import SupervisedEvaluator
from scipy.special import expit

from fas_monai.data.discovery import find_images
from fas_monai.data.manifest import image_paths
from fas_monai.errors import InputError
from fas_monai.runs.scoring import score
from fas_monai.runs.settings import InferenceSettings
from fas_monai.runs.trained import TrainedModel
from fas_monai.tables.reading import read_table
from fas_monai.tables.writing import write_csv

logger = logging.getLogger(__name__)


class Inference:
    def __init__(self, settings: InferenceSettings, trained: TrainedModel) -> None:
        self.settings, self.trained = settings, trained
        self.predictions = settings.predictions or trained.beside("_inference.csv")
        if self.predictions.is_dir():
            raise InputError(f"--predictions is the folder {self.predictions}: name a CSV file.")
        trained.check_free(self.predictions, "predictions", settings.manifest)
        self.items: list[dict[str, Any]] = []  # `run` refuses if there is no model or no source of images.
        if trained.finished and settings.manifest:
            name = settings.image_column or trained.settings["image_column"] or "image"
            table = read_table(settings.manifest, [name, "image"], encoding=settings.encoding)
            column = table.column(name if settings.image_column or table.find(name) else "image")
            self.names, paths = column.tolist(), image_paths(column, settings.dataset_dir or settings.manifest.parent)
            self.items = trained.items(paths, table)
        elif trained.finished and settings.dataset_dir:
            paths = find_images(settings.dataset_dir, trained.settings["spatial_dims"])
            self.names = [path.relative_to(settings.dataset_dir).as_posix() for path in paths]
            self.items = trained.items(paths, None)

    def run(self, evaluator: SupervisedEvaluator) -> None:
        threshold = self.trained.load(evaluator.network, self.settings.threshold)
        if not self.items:
            raise InputError("Name the images to score with --dataset_dir or --manifest.")
        logits, problems = score(evaluator, "Scoring")
        problems = [p if name else "the row names no image" for p, name in zip(problems, self.names, strict=True)]
        refused = np.array(problems, bool)
        probability = pd.Series(expit(logits)).mask(refused)
        rows = {
            "image": self.names,
            "probability": probability,
            "decision": (probability >= threshold).astype("Int8").mask(refused),
            "status": [f"refused: {problem}" if problem else "ok" for problem in problems],
        }
        write_csv(pd.DataFrame(rows), self.predictions)
        if refused.all():
            raise InputError(f"No image could be scored. The reasons are in {self.predictions}.")
        counts = f"Scored {(~refused).sum():,} images at threshold {threshold:.4f} and refused {refused.sum():,}"
        logger.log(logging.WARNING if refused.any() else logging.INFO, "%s: %s", counts, self.predictions)
