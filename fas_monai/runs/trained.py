"""A finished run, read and never changed."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fas_monai.admission import Admission, Signs, describe
from fas_monai.data.decode import AsStored
from fas_monai.data.manifest import Layout, Manifest
from fas_monai.errors import InputError, Problems, listing
from fas_monai.networks import Classifier, Design, GroupClassifier
from fas_monai.runs.cache import image_item
from fas_monai.runs.folder import RunFolder, load_tensors
from fas_monai.runs.migrations import migrate
from fas_monai.runs.orientation import stored_orientation
from fas_monai.runs.outcome import Outcome
from fas_monai.runs.signs import signs_of
from fas_monai.stats.groups import UNKNOWN
from fas_monai.tables.attributes import CROSS, group_key, read_crossed
from fas_monai.tables.reading import Table
from fas_monai.transforms import Prepared

logger = logging.getLogger(__name__)

_SAMPLE = 200


class TrainedModel:
    """The run in `output_dir`. It may be absent until `load`, since MONAI's checks build every component."""

    def __init__(self, output_dir: Any, spatial_dims: int | None = None) -> None:
        self.folder = RunFolder(Path(str(output_dir)).expanduser().resolve())
        self.record = migrate(record) if (record := self.folder.read_record()) else {}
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

    @cached_property
    def admission(self) -> Admission:
        as_stored = stored_orientation(self.record, lambda: self.manifest().paths)
        appearance = self.record.get("appearance") or {}
        if not appearance and "export" not in self.record:  # Format 1 did not record it.
            with suppress(InputError):
                sample = np.random.default_rng(0).permutation(np.array(self._paths_of("train"), object))[:_SAMPLE]
                appearance = describe(self._examine(sample, as_stored))
        return Admission(self.settings["image_size"], appearance, as_stored)

    @property
    def outcome(self) -> Outcome:
        return Outcome.of(self.record)

    def _paths_of(self, *splits: str) -> list[Path]:
        manifest = self.manifest()
        return [manifest.paths[place] for place in np.flatnonzero(np.isin(manifest.split, splits))]  # type: ignore[arg-type]

    def _examine(self, paths: Iterable[Path], as_stored: AsStored | None) -> list[Signs]:
        return signs_of([image_item(path, as_stored) for path in paths], self.settings["spatial_dims"], None, 0)

    def seen_contents(self) -> tuple[set[str], str]:
        """The content of each image that the model was trained or tuned on, and a caution if some are not known."""
        unchecked = "so it could not be checked whether the model was trained on any of these images or patients."
        if "export" in self.record:
            return set(), f"An export holds no ids of its training data, {unchecked}"
        if self.folder.seen.exists():
            return set(self.folder.seen.read_text(encoding="ascii").split()), ""
        try:
            signs = self._examine(self._paths_of("train", "val"), self.admission.as_stored)
        except InputError:
            return set(), f"The run lacks its table of training images, {unchecked}"
        is_lost = any(own.unreadable for own in signs)
        return {own.content for own in signs} - {""}, f"The run's images have moved, {unchecked}" * is_lost

    def adapt(self, network: Classifier) -> torch.nn.Module:
        return GroupClassifier(network, len(self.record["groups"])) if self.needs_group else network

    def items(self, paths: Sequence[Path], table: Table | None, places: Any = slice(None)) -> list[dict[str, Any]]:
        """The data list of these images. Their groups are read from their table, if the model needs them."""
        items: list[dict[str, Any]] = [{"image": str(path), "admission": self.admission} for path in paths]
        if self.needs_group:
            items = [item | {"group": code} for item, code in zip(items, self._groups(table), strict=True)]
        return [items[place] for place in np.arange(len(items))[places]]

    def _groups(self, table: Table | None) -> list[int]:
        specs = self.settings["attribute"]
        needs = f"This transfer model needs each image's group: pass a --manifest with {listing(specs)}."
        if table is None:
            raise InputError(needs)
        problems = Problems(table.source)
        kept = [*self.settings["known"], *(part for name in self.record["groups"] for part in name.split(CROSS))]
        try:
            groups = read_crossed(table, specs, self.settings["unknown"], problems, kept)
        except InputError as error:
            raise InputError(f"{needs} {error}") from error
        problems.raise_any()
        known = {group_key(name): code for code, name in enumerate(self.record["groups"])}
        codes = np.array([*(known.get(group_key(name), UNKNOWN) for name in groups.names), UNKNOWN])[groups.codes]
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
        root, layout = self.image_root(), Layout.of(self.settings)
        layout = replace(layout, attribute=attribute or layout.attribute)
        return Manifest(layout.read(self.folder.split), layout, root, stored=True)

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
