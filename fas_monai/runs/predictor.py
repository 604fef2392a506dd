"""The one way from images to results: for the test split, evaluation, inference and deployment."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.engines import Evaluator
from monai.inferers import Inferer, SimpleInferer
from torch.utils.data import DataLoader

from fas_monai import processes
from fas_monai.admission import Admission, Examination, Verdict
from fas_monai.backends import full_precision
from fas_monai.datasets.loading import check_shape
from fas_monai.errors import InputError
from fas_monai.networks import Calibrated
from fas_monai.transforms import Preparation

NOT_FINITE = Verdict("refused", "its score is not finite")


class Image(NamedTuple):
    """A file, a folder of B-scans, or the files of one volume. Only some methods' networks are told its `group`."""

    files: Sequence[Path]
    group: int | None = None


class Reading(NamedTuple):
    """An image as the network's input. It has none unless its verdict is `ok`."""

    verdict: Verdict
    image: torch.Tensor | None = None
    examination: Examination | None = None
    group: int | None = None


class Result(NamedTuple):
    """One image's. `logits` has one for each output, and is None unless the verdict is `ok`."""

    verdict: Verdict
    logits: np.ndarray | None = None
    content: str = ""
    features: np.ndarray | None = None


def logits_of(results: Sequence[Result], outputs: int) -> np.ndarray:
    """A row for each result, which is NaN for an image without one."""
    return np.array([np.full(outputs, np.nan) if own.logits is None else own.logits for own in results])


@dataclass(frozen=True)
class ImageReader:
    """Decodes, admits and prepares an image for one model, whose input has this `shape`."""

    admission: Admission
    preparation: Preparation
    shape: Sequence[int]

    def __call__(self, image: Image | Path | Sequence[Path]) -> Reading:
        files, group = image if isinstance(image, Image) else Image([image] if isinstance(image, Path) else image)
        verdict, found = self.admission.read(files)
        if verdict.reason or found.pixels is None:
            return Reading(verdict, None, found)
        try:
            check_shape(prepared := self.preparation(found.pixels, found.retina), self.shape)
        except InputError as error:
            return Reading(Verdict("refused", str(error)), None, found)
        return Reading(verdict, prepared, found, group)


@dataclass(frozen=True)
class _Readings(torch.utils.data.Dataset):
    images: Sequence[Any]
    read: Callable[[Any], Reading]

    def __getitem__(self, index: int) -> Reading:
        reading = self.read(self.images[index])
        # The decoded pixels would be copied from the worker for nothing.
        return reading._replace(examination=reading.examination and Examination(reading.examination.signs))


class Predictor:
    """Scores in float32, so that a result does not depend on its batch.

    Args:
        network: on the `device`, with its weights.
        read: from one of the images that `predict` is given to its `Reading`.
        val_handlers: are attached to the MONAI `Evaluator` that `predict` runs.

    Attributes:
        seconds: the time of the forward passes so far, which took `scored` images.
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
    ) -> None:
        self.network, self.read, self.device = network, read, torch.device(device)
        self.batch_size, self.num_workers = batch_size, num_workers
        self.inferer, self.handlers = inferer or SimpleInferer(), val_handlers
        self.seconds, self.scored = 0.0, 0

    def _forward(self, readings: Sequence[Reading], features: bool) -> tuple[np.ndarray, Sequence[Any]]:
        images = torch.stack([own.image for own in readings if own.image is not None]).to(self.device).float()
        groups = [torch.tensor(codes)] if (codes := [own.group for own in readings if own.group is not None]) else []
        taken: list[torch.Tensor] = []
        with torch.no_grad(), full_precision(), ExitStack() as hooks:
            if features and (head := getattr(self.network, "head", None)) is not None:
                hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])))
            start = time.perf_counter()
            logits = self.inferer(images, self.network.eval(), *groups).cpu()
        self.seconds, self.scored = self.seconds + time.perf_counter() - start, self.scored + len(images)
        # A user's network passes its last layer once for each view.
        kept = list(torch.stack(taken).mean(dim=0).flatten(1).cpu().numpy()) if taken else [None] * len(images)
        return logits.double().numpy(), kept

    def score(self, readings: Sequence[Reading], features: bool = False) -> list[Result]:
        """One batch. `features` adds the last layer's input, where the network has such a layer."""
        admitted = [reading for reading in readings if reading.image is not None]
        scores = zip(*self._forward(admitted, features), strict=True) if admitted else iter(())
        results = []
        for reading in readings:
            result = Result(reading.verdict, None, reading.examination.signs.content if reading.examination else "")
            if reading.image is not None:
                logits, kept = next(scores)
                is_finite = np.isfinite(logits).all()
                result = (
                    result._replace(logits=logits, features=kept) if is_finite else result._replace(verdict=NOT_FINITE)
                )
            results.append(result)
        return results

    def predict(self, images: Sequence[Any], features: bool = False, title: str = "Scoring") -> list[Result]:
        """A result for each image, in order. Several processes share the work, and each gets all the results."""
        results: list[Result] = []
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
