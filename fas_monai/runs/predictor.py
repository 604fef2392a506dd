"""The one way from images to results: for the test split, evaluation, inference and deployment."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.engines import Evaluator
from monai.inferers import Inferer, SimpleInferer
from torch.utils.data import DataLoader

from fas_monai.core import processes
from fas_monai.core.backends import full_precision
from fas_monai.core.errors import InputError
from fas_monai.core.tensors import padded
from fas_monai.images.admission import OTHER_KIND, Admission, Examination, ImageMeasurements, Verdict
from fas_monai.images.stacks import BScan, Volume, open_volume
from fas_monai.images.transforms import Preparation
from fas_monai.images.transforms.preparation import check_shape
from fas_monai.networks import Calibrated, Classifier, OwnClassifier
from fas_monai.networks.cpu_inference import can_optimise, optimised_backbone, with_backbone
from fas_monai.networks.ensemble import last_features, members_of
from fas_monai.networks.outliers import early_features
from fas_monai.runs.stacks import Stack, StackedScan

NOT_FINITE = Verdict("refused", "its score is not finite")
# From this many pixels on, a batch's activations far exceed a CPU's cache, so each thread gets one image at a time.
_LARGE_IMAGE = 128 * 128


class ImageFiles(NamedTuple):
    """A file, a folder of B-scans, or the files of one volume. Only some methods' networks are told its `group`."""

    files: Sequence[Path]
    group: int | None = None


class Reading(NamedTuple):
    """An image as the network's input. It has none unless its verdict is `ok`, which scoring may still overturn.

    `early` is for a frozen backbone, whose `image` is its cached features: the early features cached with them.
    A volume that is scored by its B-scans has a `stack`, and its `image` holds the input of each admitted one.
    """

    verdict: Verdict
    image: torch.Tensor | None = None
    examination: Examination | None = None
    group: int | None = None
    early: torch.Tensor | None = None
    stack: Stack | None = None


class Result(NamedTuple):
    """One image's. `logits` has one for each output, and is None unless the verdict is `ok`.

    `early` are the features that the outlier detector takes, where the image reached the network.
    A volume that is scored by its B-scans has a `stack`. Its logits are their highest, and its features that B-scan's.
    """

    verdict: Verdict
    logits: np.ndarray | None = None
    measurements: ImageMeasurements = ImageMeasurements()
    features: np.ndarray | None = None
    early: np.ndarray | None = None
    stack: Stack | None = None

    @classmethod
    def of_stack(cls, stack: Stack, features: np.ndarray | None = None) -> "Result":
        """It has no logits if too little of it was seen. The decision rule may still refer it."""
        measurements = ImageMeasurements(content=stack.content)
        if (verdict := stack.verdict).reason:
            return cls(verdict, None, measurements, stack=stack)
        return cls(verdict, stack.logits, measurements, features, stack=stack)

    @property
    def b_scan_count(self) -> int:
        return len(self.stack.scans) if self.stack else 1

    @property
    def contents(self) -> list[str]:
        """The digest of the image, or of each of its B-scans."""
        return [scan.content for scan in self.stack.scans] if self.stack else [self.content]

    @property
    def content(self) -> str:
        return self.measurements.content


def unwrapped(network: torch.nn.Module) -> torch.nn.Module:
    """The network inside a method's wrapper, or an ensemble's first member. An early layer's name starts from it."""
    return next((part for part in network.modules() if isinstance(part, (Classifier, OwnClassifier))), network)


def logits_of(results: Sequence[Result], outputs: int) -> np.ndarray:
    """A row for each result, which is NaN for an image without one."""
    return np.array([np.full(outputs, np.nan) if row is None else row for row in (result.logits for result in results)])


@dataclass(frozen=True)
class ImageReader:
    """Decodes, admits and prepares an image for one model, whose input has this `shape`.

    One that `takes_volumes` does so for each B-scan of a volume, and calls `on_b_scan` while it has that one's pixels.
    """

    admission: Admission
    preparation: Preparation
    shape: Sequence[int]
    takes_volumes: bool = False
    on_b_scan: Callable[[BScan], None] | None = None

    def _reading(self, verdict: Verdict, found: Examination, on_fixed_scale: Callable[[], Any]) -> Reading:
        if verdict.reason or found.pixels is None:
            return Reading(verdict, None, found)
        try:
            # Admission measures an image on its own scale.
            pixels = on_fixed_scale() if self.admission.fixed_scale else found.pixels
            check_shape(prepared := self.preparation(pixels, found.retina), self.shape)
        except InputError as error:
            return Reading(Verdict("refused", str(error)), None, found)
        return Reading(verdict, prepared, found)

    def _of_volume(self, volume: Volume, files: Sequence[Path]) -> Reading:
        """Of each B-scan only the network's input is kept. The volume's measurements are those of a middle one."""
        admission, scans, images, measurements = self.admission, [], [], []
        on_fixed_scale = open_volume(files, admission.kind, fixed_scale=True) if admission.fixed_scale else None
        for scan in volume.b_scans:
            found, fixed = scan.examine(admission.kind), next(on_fixed_scale.b_scans).pixels if on_fixed_scale else None
            reading = self._reading(admission.judge(found.measurements), found, lambda pixels=fixed: pixels)  # type: ignore[misc]
            scans.append(StackedScan(scan.number, scan.file, scan.frame, reading.verdict, found.measurements.content))
            if reading.image is not None:
                images.append(reading.image)
                measurements.append(found.measurements)
            if self.on_b_scan:
                self.on_b_scan(scan)
        stack = Stack(tuple(scans), volume.gap)
        middle = measurements[len(measurements) // 2] if measurements else ImageMeasurements()
        examination = Examination(replace(middle, content=stack.content))
        return Reading(
            Verdict() if images else stack.verdict, torch.stack(images) if images else None, examination, stack=stack
        )

    def __call__(self, image: ImageFiles | Path | Sequence[Path]) -> Reading:
        files, group = (
            image if isinstance(image, ImageFiles) else ImageFiles([image] if isinstance(image, Path) else image)
        )
        admission = self.admission
        try:
            if self.takes_volumes and (volume := open_volume(files, admission.kind)):
                return self._of_volume(volume, files)._replace(group=group)
        except InputError as error:
            return Reading(Verdict("refused", str(error)), None, Examination(ImageMeasurements(str(error), True)))
        on_fixed_scale = partial(admission.kind.decode, files, admission.as_stored, fixed_scale=True)
        return self._reading(*admission.read(files), on_fixed_scale)._replace(group=group)


@dataclass(frozen=True)
class _Readings(torch.utils.data.Dataset):
    images: Sequence[Any]
    read: Callable[[Any], Reading]

    def __getitem__(self, index: int) -> Reading:
        reading = self.read(self.images[index])
        # The decoded pixels would be copied from the worker for nothing.
        return reading._replace(examination=reading.examination and Examination(reading.examination.measurements))


class Predictor:
    """Scores in float32, so that a result does not depend on its batch.

    Args:
        network: on the `device`, with its weights.
        read: from one of the images that `predict` is given to its `Reading`.
        val_handlers: are attached to the MONAI `Evaluator` that `predict` runs.
        optimise: on a CPU, score large images with a faster copy of a convolutional backbone, which rounds slightly
            differently. The copy is made at the first batch, and anew for each `predict`.

    Attributes:
        seconds: the time of the forward passes so far, which took `scored` images.
        early_layer: where the early features are taken. It is that of the network's outlier detector, if it has one.
    """

    def __init__(
        self,
        network: Calibrated,
        read: Callable[[Any], Reading],
        device: torch.device | str,
        batch_size: int = 16,
        num_workers: int = 0,
        inferer: Inferer | None = None,
        val_handlers: Sequence[Any] = (),
        optimise: bool = True,
    ) -> None:
        self.network, self.read, self.device = network, read, torch.device(device)
        self.batch_size, self.num_workers = batch_size, num_workers
        self.inferer, self.handlers = inferer or SimpleInferer(), val_handlers
        self.seconds, self.scored = 0.0, 0
        self.outliers = getattr(network, "outliers", None)
        self.early_layer: str | None = self.outliers.layer if self.outliers else None
        self._optimises = optimise and self.device.type == "cpu" and type(self.inferer) is SimpleInferer
        self._optimised_backbone: torch.nn.Module | None = None

    @contextmanager
    def _early(
        self, network: Calibrated, readings: Sequence[Reading], images: torch.Tensor
    ) -> Iterator[list[torch.Tensor]]:
        """Around the forward pass. The list then holds the batch's early features, if the model has any."""
        if cached := [reading.early for reading in readings if reading.early is not None]:
            yield [torch.stack(cached).to(self.device)]
        elif self.early_layer is None:
            yield []
        else:
            with early_features(inner := unwrapped(network), self.early_layer) as taken:
                # A wrapper or another inferer may split the batch or change the images, so they get a pass apart.
                if inner is not members_of(network)[0] or type(self.inferer) is not SimpleInferer:
                    inner(images)
                yield taken

    def _forward(self, network: Calibrated, readings: Sequence[Reading], features: bool) -> list[Result]:
        inputs = padded([reading.image for reading in readings if reading.image is not None])
        images = torch.stack(inputs).to(self.device).float()
        codes = [reading.group for reading in readings if reading.group is not None]
        groups = [torch.tensor(codes)] if codes else []
        with torch.no_grad(), full_precision(), ExitStack() as hooks:
            early = hooks.enter_context(self._early(network, readings, images))
            taken = hooks.enter_context(last_features(network)) if features else []
            start = time.perf_counter()
            logits = self.inferer(images, network, *groups).cpu().double().numpy()
            is_outlier = [False] * len(images)
            if self.outliers:
                is_outlier = (self.outliers(early[0]) > self.outliers.limit).tolist()
        self.seconds, self.scored = self.seconds + time.perf_counter() - start, self.scored + len(images)
        kept = list(taken[0].cpu().numpy()) if taken else [None] * len(images)
        results = []
        for index, row in enumerate(early[0].cpu().numpy() if early else [None] * len(images)):
            if is_outlier[index] or not np.isfinite(logits[index]).all():
                results.append(Result(OTHER_KIND if is_outlier[index] else NOT_FINITE, early=row))
            else:
                results.append(Result(Verdict(), logits[index], features=kept[index], early=row))
        return results

    def _score_admitted(self, readings: Sequence[Reading], features: bool) -> Iterator[Result]:
        network: Any = self.network.eval()
        image, step = readings[0].image, len(readings)
        assert image is not None
        if self._optimises and image.shape[-2:].numel() >= _LARGE_IMAGE and can_optimise(network):
            if self._optimised_backbone is None:
                self._optimised_backbone = optimised_backbone(network)
            network, step = with_backbone(network, self._optimised_backbone), torch.get_num_threads()
        for start in range(0, len(readings), step):
            yield from self._forward(network, readings[start : start + step], features)

    def score_b_scans(self, reading: Reading, features: bool = False) -> list[Result]:
        """A result for each B-scan of a volume, a batch at a time."""
        assert reading.stack
        images = iter(() if reading.image is None else reading.image)
        scans = [
            Reading(scan.verdict, None if scan.verdict.reason else next(images), group=reading.group)
            for scan in reading.stack.scans
        ]
        batches = (scans[start : start + self.batch_size] for start in range(0, len(scans), self.batch_size))
        return [result for batch in batches for result in self.score(batch, features)]

    def _score_volume(self, reading: Reading, features: bool) -> Result:
        assert reading.stack
        results = self.score_b_scans(reading, features)
        stack = reading.stack.with_scans(
            scan._replace(verdict=result.verdict, logits=result.logits, early=result.early if features else None)
            for scan, result in zip(reading.stack.scans, results, strict=True)
        )
        highest = max(results, key=lambda result: -np.inf if result.logits is None else result.logits.max())
        return Result.of_stack(stack, highest.features)

    def score(self, readings: Sequence[Reading], features: bool = False) -> list[Result]:
        """One batch. `features` adds the last layer's input, where the network has such a layer."""
        admitted = [reading for reading in readings if reading.image is not None and not reading.stack]
        scored, results = iter(self._score_admitted(admitted, features) if admitted else ()), []
        for reading in readings:
            if reading.stack:
                results.append(self._score_volume(reading, features))
                continue
            result = Result(reading.verdict) if reading.image is None else next(scored)
            results.append(
                result._replace(measurements=found.measurements) if (found := reading.examination) else result
            )
        return results

    def predict(self, images: Sequence[Any], features: bool = False, title: str = "Scoring") -> list[Result]:
        """A result for each image, in order. Several processes share the work, and each gets all the results."""
        results: list[Result] = []
        self._optimised_backbone = None
        loader = DataLoader(
            _Readings(images, self.read),
            self.batch_size,
            sampler=processes.share(images),
            num_workers=self.num_workers,
            collate_fn=list,
        )

        def step(engine: Any, readings: Sequence[Reading]) -> dict[str, Any]:
            results.extend(scored := self.score(readings, features))
            return {"pred": torch.from_numpy(logits_of(scored, self.network.design.outputs))}

        if len(loader):
            engine = Evaluator(self.device, loader, iteration_update=step, val_handlers=self.handlers, decollate=False)
            processes.show_progress(engine, title)
            engine.run()
        return processes.gathered(results)
