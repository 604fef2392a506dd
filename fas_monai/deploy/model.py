"""An exported bundle, ready to score."""

from pathlib import Path

import numpy as np
import torch
from scipy.special import expit

from fas_monai.errors import InputError
from fas_monai.files import sha256
from fas_monai.runs import TrainedModel
from fas_monai.runs.backends import full_precision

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
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.network, self.prepare = trained.network().to(self.device), trained.preparation()
        self.threshold = float(self.network.threshold) if threshold is None else threshold
        self.name, self.version = stored["name"], f"{stored['version']}+{stored['weights_sha256'][:12]}"
        self.outcome, self.spatial_dims = trained.outcome, trained.settings["spatial_dims"]
        self.admission = trained.admission
        self.notes = [SYNTHETIC] if trained.record["synthetic"] else []

    def probabilities(self, images: list[torch.Tensor]) -> np.ndarray:
        with torch.no_grad(), full_precision():
            logits = self.network(torch.stack(images).to(self.device))[:, 0].cpu().double().numpy()
        return np.where(np.isfinite(logits), expit(logits), np.nan)
