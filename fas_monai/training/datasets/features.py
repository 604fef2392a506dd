"""A frozen backbone's features, computed once for all the runs that share a cache."""

import json
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from monai.transforms import Transform
from torch.utils.data import DataLoader
from tqdm import tqdm

from fas_monai.core.backends import full_precision
from fas_monai.core.errors import InputError
from fas_monai.core.files import digest, replacing, stamp, write_text
from fas_monai.core.processes import progress_bar
from fas_monai.core.tensors import load_tensors, padded, save_tensors
from fas_monai.images.admission import ImageMeasurements
from fas_monai.networks.classifier import ENCODER_KEYS, Classifier, Design
from fas_monai.networks.outliers import early_features, early_layer
from fas_monai.training.datasets.cache import PreparedImages, image_key
from fas_monai.training.datasets.loading import Attempt
from fas_monai.training.datasets.measurements import MeasurementCache

FORMAT_VERSION = 1
_SHARD = 256


def _short(content: Any) -> str:
    return digest(content)[:32]


@dataclass(frozen=True)
class _MeasuredAttempts(torch.utils.data.Dataset):
    """Each item's prepared image and its measurements, from one decoding."""

    items: Sequence[dict[str, Any]]
    images: PreparedImages
    shape: Sequence[int]

    def __getitem__(self, index: int) -> tuple[Attempt, ImageMeasurements]:
        examination = self.images.examine(item := self.items[index])
        return Attempt.of(item, partial(self.images, examination=examination), self.shape), examination.measurements


class FrozenFeatures(Transform):
    """Replaces an image's path by its features, once `fill` has seen it.

    The cache holds the backbone's weights too, so the features and the weights that a run keeps always agree.
    It grows by whole shards, each under a lock: an interrupted build goes on, and runs side by side share the work.
    A shard of 2D images has their early features too, for the outlier detector. Those of older shards lack them.

    Args:
        images: what the backbone is shown.
        backbone: its name. This, `pretrained`, `weights` and `design` are as for `Classifier`.
        cache: the parent of its folder.
    """

    def __init__(
        self,
        images: PreparedImages,
        backbone: str,
        pretrained: bool,
        weights: Path | None,
        design: Design,
        cache: Path,
        device: torch.device | str,
    ) -> None:
        self.images, self.device = images, torch.device(device)
        self._classifier = partial(Classifier, backbone, images.kind.spatial_dims)
        source, key_of_input = weights or Path(backbone), images.key
        key = (FORMAT_VERSION, backbone, pretrained, stamp(source) if source.exists() else None)
        if key_of_input != (design.image_size, design.preprocess):
            key_of_input = key_of_input, design.image_size, design.preprocess
        self.folder = cache / f"features_{_short((key, key_of_input))}"
        self.weights, about = self.folder / "backbone.pt", self.folder / "backbone.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            is_stored = self.weights.exists() and about.exists()
            # A local checkpoint states its own normalisation, which a cache without this mark may lack.
            if not is_stored or (source.exists() and "colours_checked" not in about.read_text(encoding="utf-8")):
                self._store_backbone(about, partial(self._classifier, pretrained, weights, design=design))
        stored = json.loads(about.read_text(encoding="utf-8"))
        self.width, self.parameters = stored["width"], stored["parameters"]
        self.design = replace(design, config=stored["config"])
        self._shards: set[Path] = set()
        self._of_stamp: dict[str, torch.Tensor] = {}
        self._of_pixels: dict[str, torch.Tensor] = {}
        self._of_path: dict[str, torch.Tensor] = {}
        self._early_of_stamp: dict[str, torch.Tensor] = {}
        self._early_of_pixels: dict[str, torch.Tensor] = {}
        self.early_layer: str | None = None
        self._problems: dict[str, str] = {}
        self._seconds = self._timed = 0.0

    def _store_backbone(self, about: Path, make: Callable[[], Classifier]) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # Random weights are the same for every run, as published ones are.
            network = make()
        weights = {name: value for name, value in network.state_dict().items() if name.startswith(ENCODER_KEYS)}
        # Features stay only if they came from these very weights and this normalisation.
        stored = load_tensors(self.weights) if self.weights.exists() and about.exists() else {}
        if stored.keys() != weights.keys() or not all(torch.equal(stored[name], weights[name]) for name in stored):
            for shard in self.folder.glob("shard_*.npz"):
                shard.unlink()
            save_tensors(weights, self.weights)
        parameters = sum(parameter.numel() for parameter in network.backbone.parameters())
        facts = {"width": network.width, "parameters": parameters, "config": network.design.config}
        write_text(about, json.dumps({"format_version": FORMAT_VERSION, "colours_checked": True, **facts}))

    @cached_property
    def _network(self) -> Classifier:
        with torch.random.fork_rng(devices=[]):
            network = self._classifier(design=self.design)
        head = {key: value for key, value in network.state_dict().items() if not key.startswith(ENCODER_KEYS)}
        network.load_state_dict(head | load_tensors(self.weights))
        return network.eval().to(self.device)

    def _read_new_shards(self) -> None:
        for path in sorted(set(self.folder.glob("shard_*.npz")) - self._shards):
            with np.load(path, allow_pickle=False) as shard:
                features = torch.from_numpy(shard["features"]).unbind()
                self._of_stamp |= zip(shard["stamps"].tolist(), features, strict=True)
                self._of_pixels |= zip(shard["pixels"].tolist(), features, strict=True)
                if "early" in shard:
                    early, self.early_layer = torch.from_numpy(shard["early"]).unbind(), str(shard["early_layer"])
                    self._early_of_stamp |= zip(shard["stamps"].tolist(), early, strict=True)
                    self._early_of_pixels |= zip(shard["pixels"].tolist(), early, strict=True)
                self._seconds, self._timed = self._seconds + shard["seconds"], self._timed + shard["timed"]
            self._shards.add(path)

    def _encode(self, images: dict[str, torch.Tensor]) -> None:
        """The keys are the digests of the images' pixels."""
        network, batch = self._network, torch.stack(padded(list(images.values()))).to(self.device)
        if self.images.kind.spatial_dims == 2 and self.early_layer is None:
            with full_precision():
                self.early_layer = early_layer(network, batch[:1])
        layer = self.early_layer
        with torch.no_grad(), full_precision(), ExitStack() as hooks:
            early = hooks.enter_context(early_features(network, layer)) if layer else []
            features = network.encode(batch).cpu()
        for key, row in zip(images, features, strict=True):
            self._of_pixels.setdefault(key, row)  # Another batch rounds otherwise, and a run may rest on the first.
        if early:
            self._early_of_pixels |= zip(images, early[0].cpu(), strict=True)

    def _compute(self, stamps: dict[str, str], loader: DataLoader, bar: tqdm) -> None:
        """Cache the features and measurements of the loader's paths. A copy of a known image costs no forward pass."""
        rows, measured, seconds, timed = [], dict[str, ImageMeasurements](), 0.0, 0
        known = self._early_of_pixels if self.images.kind.spatial_dims == 2 else self._of_pixels
        for pairs in loader:
            batch = [attempt for attempt, _ in pairs]
            measured |= {stamps[attempt.path]: measurements for attempt, measurements in pairs}
            self._problems |= {path: problem for path, problem, _ in batch if problem}
            found = [(path, _short(image.numpy().tobytes()), image) for path, problem, image in batch if not problem]
            if new := {key: image for _, key, image in found if key not in known}:
                _, start = self._network, time.perf_counter()
                self._encode(new)
                seconds, timed = seconds + time.perf_counter() - start, timed + len(new)
            rows += [(stamps[path], key, self._of_pixels[key].numpy()) for path, key, _ in found]
            bar.update(len(batch))
        MeasurementCache(self.images.kind, self.folder).add(measured)
        if rows:
            columns: dict[str, Any] = dict(zip(("stamps", "pixels", "features"), zip(*rows, strict=True), strict=True))
            if layer := self.early_layer:
                columns |= {"early": [known[key].numpy() for key in columns["pixels"]], "early_layer": layer}
            with replacing(self.folder / f"shard_{_short((columns['stamps'], layer))}.npz") as scratch:
                np.savez(scratch, seconds=seconds, timed=timed, **columns)

    def fill(self, items: Sequence[dict[str, Any]], workers: int, early: bool = False) -> None:
        """`early` also computes the early features of items that an older shard holds without them."""
        known = self._early_of_stamp if early else self._of_stamp
        stamps = {item["image"]: image_key(item) for item in items}
        names = list(stamps)
        chunks = [names[start : start + _SHARD] for start in range(0, len(names), _SHARD)]

        def lacking(chunk: list[str]) -> dict[str, str]:
            return {p: stamps[p] for p in chunk if stamps[p] not in known and p not in self._problems}

        self._read_new_shards()
        if total := len(lacking(names)):
            # One loader serves every shard, so that its workers start once. `wanted` says what it reads next.
            indices, wanted = {item["image"]: index for index, item in enumerate(items)}, list[int]()
            dataset = _MeasuredAttempts(items, self.images, self.images.shape(items))
            loader = DataLoader(
                dataset, 16, sampler=wanted, num_workers=workers, collate_fn=list, persistent_workers=workers > 0
            )
            with progress_bar("Computing features", total) as bar:
                # The first pass leaves what another run is working on, and the second waits for it.
                for timeout, chunk in ((timeout, chunk) for timeout in (0, -1) for chunk in chunks if lacking(chunk)):
                    try:
                        with FileLock(self.folder / f".{_short(chunk)}.lock", timeout=timeout):
                            self._read_new_shards()
                            if lacking(chunk):
                                wanted[:] = [indices[path] for path in lacking(chunk)]
                                self._compute(stamps, loader, bar)
                                self._read_new_shards()
                    except Timeout:
                        continue
            vars(self).pop("_network", None)
        self._of_path |= {path: self._of_stamp[key] for path, key in stamps.items() if key in self._of_stamp}

    def early(self, items: Sequence[dict[str, Any]]) -> list[torch.Tensor | None]:
        """Each item's early features, which are those of the input of `early_layer`."""
        if self.images.kind.spatial_dims == 2:
            self.fill(items, 0, early=True)
        return [self._early_of_stamp.get(image_key(item)) for item in items]

    @property
    def seconds_per_image(self) -> float:
        return float(self._seconds / max(self._timed, 1))

    def keep_weights(self, path: Path) -> None:
        """A hard link, so that a hundred runs hold one copy and none depends on the cache."""
        with replacing(path) as scratch:
            try:
                os.link(self.weights, scratch)
            except OSError:  # The cache is on another disk.
                shutil.copyfile(self.weights, scratch)

    def __call__(self, data: Mapping[Any, Any]) -> dict[Any, Any]:
        if data["image"] in self._problems:
            raise InputError(self._problems[data["image"]])
        return {**data, "image": self._of_path[data["image"]]}
