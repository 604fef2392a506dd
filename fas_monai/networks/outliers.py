"""Out-of-distribution detection by the Mahalanobis distance of an early layer's features.

The method is that of Lee et al., NeurIPS 2018 (arXiv:1807.03888), with one Gaussian for all classes. An early layer
sees textures and outlines. In the last one, disease and other cameras lie as far out as other kinds of image.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# In medians of the distance. benchmarks/README.md has the measurements on either side of it.
LIMIT = 2.6
FEWEST_IMAGES = 10
_FOLDS = 5
_MOST_REFUSED = 0.02


class _Call(NamedTuple):
    name: str
    is_convolution: bool
    shape: torch.Size


def early_layer(network: nn.Module, image: Tensor) -> str | None:
    """The name of the layer whose input serves as the early features, or None if the network has no such layer.

    In a convolutional network it is the last convolution that takes a map of stride 8 or finer. In a transformer it
    is the linear layer that takes the tokens a quarter of the way through. `image` is a batch, which is passed once.
    """
    calls: dict[str, _Call] = {}

    def note(name: str, layer: nn.Module, values: Tensor) -> None:
        if len(values) == len(image) and values.ndim > 2:
            calls.setdefault(name, _Call(name, isinstance(layer, nn.Conv2d), values.shape))

    with torch.no_grad(), ExitStack() as hooks:
        for name, layer in network.named_modules():
            if isinstance(layer, (nn.Conv2d, nn.Linear)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda at, x, name=name: note(name, at, x[0])))
        network(image)
    later = list(calls.values())[1:]  # The first layer takes the image itself.
    # 12 lies between the strides of 8 and 16, however a network rounds the sizes of its maps.
    if maps := [call for call in later if call.is_convolution and 12 * call.shape[-1] > image.shape[-1]]:
        return maps[-1].name
    tokens = [call for call in later if not call.is_convolution]
    quarter = len(tokens) // 4
    # A block's narrowest input is that of the residual stream, and not the inside of its MLP.
    return min(tokens[quarter : quarter + 2], key=lambda call: call.shape[-1]).name if tokens else None


@contextmanager
def early_features(network: nn.Module, layer: str) -> Iterator[list[Tensor]]:
    """Gives a list that receives the spatial mean of the layer's input, of shape (N, channels), for the first view."""
    taken: list[Tensor] = []

    def take(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not taken:
            values = inputs[0].float()
            taken.append(values.mean(dim=[2, 3]) if isinstance(module, nn.Conv2d) else values.flatten(1, -2).mean(1))

    with network.get_submodule(layer).register_forward_pre_hook(take):
        yield taken


def ledoit_wolf(samples: np.ndarray) -> np.ndarray:
    """The covariance of the rows, shrunk toward a multiple of the identity (Ledoit and Wolf, 2004)."""
    centred = samples - samples.mean(axis=0)
    count, width = centred.shape
    covariance = centred.T @ centred / count
    target = np.trace(covariance) / width * np.eye(width)
    error = (np.square(np.square(centred).sum(axis=1)).mean() - np.square(covariance).sum()) / count
    spread = np.square(covariance - target).sum()
    shrinkage = min(error / spread, 1) if spread else 0
    return (1 - shrinkage) * covariance + shrinkage * target


def _gaussian(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and the matrix that whitens a row's difference from it."""
    return samples.mean(axis=0), np.linalg.inv(np.linalg.cholesky(ledoit_wolf(samples))).T


def _out_of_fold_distances(samples: np.ndarray) -> np.ndarray:
    """With few images for the channels, distances within the sample are much smaller than a new image's."""
    folds, distances = np.arange(len(samples)) % _FOLDS, np.empty(len(samples))
    for fold in range(_FOLDS):
        mean, whitening = _gaussian(samples[folds != fold])
        distances[folds == fold] = np.linalg.norm((samples[folds == fold] - mean) @ whitening, axis=1)
    return distances


def _reach(distances: np.ndarray) -> float:
    """The distance within which all but 2% of these images lie. In a small sample it still leaves out one stray."""
    return float(np.quantile(distances, 1 - _MOST_REFUSED, method="lower"))


class OutlierDetector(nn.Module):
    """Gives the distance of early features from those of a model's own images, in medians of that distance.

    All its state is in buffers, so every copy of a model's weights has it. An image beyond `limit` is refused.
    """

    layer_name: Tensor
    mean: Tensor
    whitening: Tensor
    limit: Tensor
    __jit_unused_properties__ = ("layer",)

    def __init__(self, layer: str, width: int) -> None:
        super().__init__()
        self.register_buffer("layer_name", torch.tensor(list(layer.encode()), dtype=torch.uint8))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("limit", torch.tensor(LIMIT))

    @property
    def layer(self) -> str:
        return bytes(self.layer_name.tolist()).decode()

    @classmethod
    def to_load(cls, weights: dict[str, Tensor], prefix: str) -> "OutlierDetector | None":
        """One of the shape that the stored `weights` have, or None if they hold none."""
        if f"{prefix}layer_name" not in weights:
            return None
        return cls(bytes(weights[f"{prefix}layer_name"].tolist()).decode(), len(weights[f"{prefix}mean"]))

    @classmethod
    def fit(cls, layer: str, features: np.ndarray) -> "OutlierDetector | None":
        """None if the features, a row for each image, are too few or do not vary."""
        if len(samples := np.asarray(features, float)) < FEWEST_IMAGES:
            return None
        try:
            distances = _out_of_fold_distances(samples)
            median = np.median(distances)
            # A varied kind of image gets a wider limit, so that the model does not refuse its own.
            limit = max(LIMIT * median, _reach(distances))
            # A stray image would widen the covariance in its direction, and let in all that are like it.
            mean, whitening = _gaussian(samples[distances <= limit])
        except np.linalg.LinAlgError:
            return None
        detector = cls(layer, samples.shape[1])
        detector.mean.copy_(torch.from_numpy(mean))
        detector.whitening.copy_(torch.from_numpy(whitening / median))
        detector.limit.fill_(limit / median)
        return detector

    def distances(self, features: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(features).to(self.mean)).cpu().numpy()

    def suits(self, features: np.ndarray) -> bool:
        """Whether it takes these images, but for as many strays as `fit` allows."""
        return _reach(self.distances(features)) <= self.limit.item()

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.mean) @ self.whitening).square().sum(dim=1).sqrt()
