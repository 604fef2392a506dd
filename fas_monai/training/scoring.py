"""A trained network's pass over its own cohort, and the outlier detector that is fitted to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fas_monai.core.backends import fixed_kernels, full_precision
from fas_monai.images.admission import OTHER_KIND, Verdict
from fas_monai.networks import Calibrated
from fas_monai.networks.outliers import OutlierDetector, early_layer
from fas_monai.runs.predictor import Predictor, Reading, Result, unwrapped
from fas_monai.training.datasets import CohortDataset
from fas_monai.training.datasets.cache import PreparedImages
from fas_monai.training.datasets.cohort import Cohort
from fas_monai.training.datasets.features import FrozenFeatures
from fas_monai.training.settings import TrainSettings

# Training images make up a validation split of fewer than this. An early layer hardly fits them better than others.
_ENOUGH_IMAGES = 100
NO_DETECTOR = (
    "This model cannot tell its own kind of image from others by its features. That takes a network with several "
    "convolutions or a transformer, and ten gradable images that differ."
)


@dataclass(frozen=True)
class _CachedReader:
    """The cohort has admitted its images, and its cache has prepared them."""

    dataset: CohortDataset
    with_group: bool
    early: Sequence[torch.Tensor | None]

    def __call__(self, index: int) -> Reading:
        item, early = self.dataset[index], self.early[index] if self.early else None
        return Reading(Verdict(), item["image"], group=item["group"] if self.with_group else None, early=early)


@dataclass
class CohortScorer:
    """`seconds_per_image` is that of the last pass."""

    network: Calibrated
    settings: TrainSettings
    cohort: Cohort
    images: PreparedImages | FrozenFeatures
    device: torch.device | str
    seconds_per_image: float = 0

    def _predict(self, split: str, title: str, layer: str | None = None, most: int | None = None) -> list[Result]:
        """The results of the split's `ok` images, or of a sample of them. One that fails now is an error."""
        settings, cohort = self.settings, self.cohort
        rows, items = cohort.admitted_rows(split), cohort.items(split)
        chosen = np.flatnonzero([cohort.verdicts[row].status == "ok" for row in rows])
        if most is not None:
            chosen = np.random.default_rng(0).permutation(chosen)[:most]
        items = [items[index] for index in chosen]
        early = self.images.early(items) if isinstance(self.images, FrozenFeatures) else []
        read = _CachedReader(CohortDataset(items, self.images), settings.training_method.needs_group_in_use, early)
        workers = 0 if settings.frozen else settings.num_workers
        # The network itself calibrates and tests, so that a seeded run's results stay the same in every digit.
        predictor = Predictor(self.network, read, self.device, settings.batch_size, workers, optimise=False)
        predictor.early_layer = layer or predictor.early_layer
        with fixed_kernels():
            results = predictor.predict(range(len(items)), split == "val" or settings.save_features, title)
        for row, result in zip(rows[chosen], results, strict=True):
            if result.verdict.reason and result.verdict != OTHER_KIND:
                cohort.manifest.add_image_problem(row, result.verdict.reason)
        cohort.manifest.problems.raise_any()
        self.seconds_per_image = predictor.seconds / max(predictor.scored, 1)
        return results

    def _early_layer(self) -> str | None:
        """Volumes have none: the detector has been measured on 2D images alone."""
        items: list[dict[str, Any]] = self.cohort.items("val")
        if self.settings.spatial_dims == 3:
            return None
        if isinstance(self.images, FrozenFeatures):
            self.images.early(items)
            return self.images.early_layer
        with full_precision():
            return early_layer(unwrapped(self.network), self.images(items[0])["image"][None].to(self.device))

    def validate(self) -> list[Result]:
        """The validation images' results. The network then has its outlier detector, if one can be fitted."""
        layer = self._early_layer()
        results = sample = self._predict("val", "Calibrating", layer)
        if layer:
            if len(results) < _ENOUGH_IMAGES:
                sample = results + self._predict(
                    "train", "Fitting the outlier detector", layer, _ENOUGH_IMAGES - len(results)
                )
            detector = OutlierDetector.fit(layer, np.array([result.early for result in sample]))
            self.network.outliers = detector.to(self.device) if detector else None
        return results

    def test(self) -> list[Result]:
        """The results of the test images that get one. The cohort's verdicts then have the detector's refusals too."""
        results = self._predict("test", "Testing")
        for row, result in zip(self.cohort.admitted_rows("test"), results, strict=True):
            self.cohort.verdicts[row] = result.verdict
        return [result for result in results if result.verdict.status == "ok"]
