"""A finished run, read and never changed."""

import logging
from pathlib import Path
from typing import Any

import torch

from fas_monai.errors import InputError
from fas_monai.runs.folder import RunFolder, load_tensors

logger = logging.getLogger(__name__)


class TrainedModel:
    """The run in `output_dir`. It may be absent until `load`, since MONAI's checks build every component."""

    def __init__(self, output_dir: Any, spatial_dims: int) -> None:
        self.folder = RunFolder(Path(str(output_dir)).expanduser().resolve())
        self.record = self.folder.read_record() or {}
        self.settings: dict[str, Any] = self.record.get("settings", {})
        self.finished = bool(self.record.get("finished"))
        if self.settings.get("spatial_dims", spatial_dims) != spatial_dims:
            raise InputError(f"{self.folder.path} holds a model of {self.settings['bundle']}: use that bundle.")

    def _require_finished(self) -> None:
        if not self.record:
            raise InputError(f"There is no trained model in {self.folder.path}: pass the run's --output_dir.")
        if not self.finished:
            raise InputError(f"The run in {self.folder.path} has not finished: repeat its command to continue it.")
        if self.record["synthetic"]:
            logger.warning("This model was trained on SYNTHETIC phantoms. Its scores say nothing about patients.")

    def load(self, network: torch.nn.Module, threshold: float | None) -> float:
        """Put the weights into the network. Returns the threshold: the one given, or else the model's."""
        self._require_finished()
        weights = load_tensors(self.folder.model)
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"{self.folder.model} does not fit the run's {self.settings['backbone']}.") from error
        return float(weights["threshold"]) if threshold is None else threshold

    def beside(self, suffix: str) -> Path:
        return self.folder.path.with_name(self.folder.path.name + suffix)

    def image_root(self) -> Path:
        """Where the paths of the run's own tables start."""
        if self.record["synthetic"]:
            return self.folder.phantoms
        return Path(self.settings["dataset_dir"] or Path(self.settings["manifest"]).parent)

    def check_free(self, path: Path, flag: str, *inputs: Path | None) -> None:
        """Refuse to write over an input, or over a file of this run or another."""
        own = {*self.folder.outputs(), self.folder.phantoms / "manifest.csv", *inputs}
        neighbour = RunFolder(path.parent)
        if path in own or (neighbour.record.exists() and path in neighbour.outputs()):
            raise InputError(f"Writing {path} would replace an input or a file of a training run: change --{flag}.")
