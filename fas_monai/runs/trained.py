"""A finished run, read and never changed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fas_monai.data.manifest import Layout, Manifest
from fas_monai.errors import InputError, Problems, listing
from fas_monai.networks import Classifier, Design, GroupClassifier
from fas_monai.runs.folder import RunFolder, load_tensors
from fas_monai.stats.groups import UNKNOWN, fold
from fas_monai.tables.attributes import cross, read_attribute
from fas_monai.tables.reading import Table
from fas_monai.transforms import Prepared

logger = logging.getLogger(__name__)


class TrainedModel:
    """The run in `output_dir`. It may be absent until `load`, since MONAI's checks build every component."""

    def __init__(self, output_dir: Any, spatial_dims: int | None = None) -> None:
        self.folder = RunFolder(Path(str(output_dir)).expanduser().resolve())
        self.record = self.folder.read_record() or {}
        self.settings: dict[str, Any] = self.record.get("settings", {})
        self.finished = bool(self.record.get("finished"))
        self.design = Design(**self.record.get("design", {"image_size": self.settings.get("image_size")}))
        self.needs_group = self.settings.get("method") == "transfer"
        if spatial_dims and self.settings.get("spatial_dims", spatial_dims) != spatial_dims:
            raise InputError(f"{self.folder.path} holds a model of {self.settings['bundle']}: use that bundle.")

    def _require_finished(self) -> None:
        if not self.record:
            raise InputError(f"There is no trained model in {self.folder.path}: pass the run's --output_dir.")
        if not self.finished:
            raise InputError(f"The run in {self.folder.path} has not finished: repeat its command to continue it.")
        if self.record["synthetic"]:
            logger.warning("This model was trained on SYNTHETIC phantoms. Its scores say nothing about patients.")

    def adapt(self, network: Classifier) -> torch.nn.Module:
        return GroupClassifier(network, len(self.record["groups"])) if self.needs_group else network

    def items(self, paths: Sequence[Path], table: Table | None, places: Any = slice(None)) -> list[dict[str, Any]]:
        """The data list of these images. Their groups are read from their table, if the model needs them."""
        items: list[dict[str, Any]] = [{"image": str(path)} for path in paths]
        if self.needs_group:
            items = [item | {"group": code} for item, code in zip(items, self._groups(table), strict=True)]
        return [items[place] for place in np.arange(len(items))[places]]

    def _groups(self, table: Table | None) -> list[int]:
        specs = self.settings["attribute"]
        needs = f"This transfer model needs each image's group: pass a --manifest with {listing(specs)}."
        if table is None:
            raise InputError(needs)
        problems = Problems(table.source)
        try:
            groups = reduce(cross, [read_attribute(table, spec, self.settings["unknown"], problems) for spec in specs])
        except InputError as error:
            raise InputError(f"{needs} {error}") from error
        problems.raise_any()
        known = {fold(name): code for code, name in enumerate(self.record["groups"])}
        codes = np.array([*(known.get(fold(name), UNKNOWN) for name in groups.names), UNKNOWN])[groups.codes]
        if count := np.count_nonzero(codes == UNKNOWN):
            logger.warning("%d rows are in none of the groups (%s) and get the global model.", count, listing(known))
        return codes.tolist()

    def load(self, network: torch.nn.Module, threshold: float | None) -> float:
        """Put the weights into the network. Returns the threshold: the one given, or else the model's."""
        self._require_finished()
        design = getattr(network, "design", self.design)
        if replace(design, image_size=None, config=None) != replace(self.design, image_size=None, config=None):
            raise InputError("This copy of the bundle is older than the run: get one with fas-monai bundle.")
        weights = load_tensors(self.folder.model)
        if self.design.frozen and "export" not in self.record:
            encoder = load_tensors(self.folder.backbone)
            for name, module in network.named_modules():
                if isinstance(module, Classifier):
                    weights |= {f"{name}.{key}".lstrip("."): tensor for key, tensor in encoder.items()}
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"{self.folder.model} does not fit the run's {self.settings['backbone']}.") from error
        return float(weights["threshold"]) if threshold is None else threshold

    def network(self) -> Classifier:
        """The trained network, in `eval` mode. This is not for a transfer model."""
        if not self.finished:
            self._require_finished()
        network = Classifier(self.settings["backbone"], self.settings["spatial_dims"], design=self.design)
        self.load(network, None)
        return network.eval()

    def preparation(self) -> Prepared:
        return Prepared("image", self.settings["image_size"], self.design.preprocess)

    def manifest(self, attribute: Sequence[str] = ()) -> Manifest:
        """The run's own table, with each row's split."""
        layout = Layout(**{key: self.settings[key] for key in Layout.__annotations__ if self.settings[key]})
        layout = replace(layout, attribute=attribute or layout.attribute)
        return Manifest(layout.read(self.folder.split), layout, self.image_root())

    def beside(self, suffix: str) -> Path:
        return self.folder.path.with_name(self.folder.path.name + suffix)

    def image_root(self) -> Path:
        """Where the paths of the run's own tables start."""
        if "export" in self.record:
            raise InputError("An exported bundle holds no images: name yours with --manifest.")
        if self.record["synthetic"]:
            return self.folder.phantoms
        return Path(self.settings["dataset_dir"] or Path(self.settings["manifest"]).parent)

    def check_free(self, path: Path, flag: str, *inputs: Path | None) -> None:
        """Refuse to write over an input, or over a file of this run or another."""
        own = {*self.folder.outputs(), self.folder.phantoms / "manifest.csv", *inputs}
        neighbour = RunFolder(path.parent)
        if path in own or (neighbour.record.exists() and path in neighbour.outputs()):
            raise InputError(f"Writing {path} would replace an input or a file of a training run: change --{flag}.")
