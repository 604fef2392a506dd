"""An exported bundle, ready to score."""

from pathlib import Path

import numpy as np
import torch

from fas_monai.errors import InputError
from fas_monai.files import sha256
from fas_monai.runs import TrainedModel

SYNTHETIC = "The model was trained on SYNTHETIC phantoms, and this result says nothing about a patient."


class ExportedModel:
    """Loads the bundle's weights once. It reads `run.json` and `model.pt`, and runs no config.

    Args:
        bundle: the folder that `fas-monai export` wrote.
        threshold: in place of the stored one.
        device: by default CUDA where there is one.
    """

    def __init__(self, bundle: str | Path, threshold: float | None = None, device: str | None = None) -> None:
        trained = TrainedModel(bundle)
        if "export" not in trained.record:
            raise InputError(f"{bundle} is not an exported bundle. Make one with: fas-monai export RUN_DIR --out DIR")
        stored = trained.record["export"]
        if not trained.folder.model.is_file() or sha256(trained.folder.model) != stored["weights_sha256"]:
            raise InputError(f"{trained.folder.model} is missing, or is not the file that was exported.")
        self.predictor = trained.predictor(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.task, self.thresholds = trained.task, trained.thresholds(threshold)
        self.threshold = self.thresholds[self.task.views[0].output]
        self.name, self.version = stored["name"], f"{stored['version']}+{stored['weights_sha256'][:12]}"
        self.outcome, self.spatial_dims = trained.outcome, trained.settings["spatial_dims"]
        self.admission = trained.admission
        self.reference = trained.record.get("reference")
        self.notes = [SYNTHETIC] if trained.record["synthetic"] else []

    def first_probability(self, logits: np.ndarray) -> float:
        """That of the referral, or else of the first class or finding."""
        return float(self.task.probabilities(logits)[self.task.views[0].output])
