"""What a model's training images look like, and how another image differs from them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

SAMPLE = 48


def _colour_shares(image: np.ndarray) -> list[float] | None:
    """Each channel's share of the light, or None for a grey image."""
    if len(image) == 1:
        return None
    sample = image[:, :: max(image.shape[1] // 64, 1), :: max(image.shape[2] // 64, 1)].reshape(3, -1)
    # Compression leaves a grey picture with a trace of colour.
    if np.ptp(sample, axis=0).mean() <= 0.02 * sample.mean():
        return None
    return (sample.sum(axis=1) / sample.sum()).tolist()


def describe(images: Iterable[np.ndarray]) -> dict[str, Any]:
    """The range of sizes and colours of some decoded images. No image can be told from it."""
    shapes, colours = zip(*((image.shape[1:], _colour_shares(image)) for image in images), strict=True)
    coloured = [shares for shares in colours if shares]
    return {
        "smallest": np.min(shapes, axis=0).tolist(),
        "largest": np.max(shapes, axis=0).tolist(),
        "has_grey": len(coloured) < len(colours),
        "colours": np.round([np.min(coloured, axis=0), np.max(coloured, axis=0)], 2).tolist() if coloured else None,
    }


def differences(image: np.ndarray, training: dict[str, Any], size: list[int]) -> Iterator[str]:
    """How a decoded image is unlike those that `describe` saw. `size` is what the network resizes it to."""
    shape, shares = np.array(image.shape[1:]), _colour_shares(image)
    if shares is None:
        if not training["has_grey"]:
            yield "the image is grey, and the model was trained on colour"
    elif training["colours"] is None:
        yield "the image is in colour, and the model was trained on grey"
    elif np.abs(shares - np.clip(shares, *training["colours"])).max() > 0.1:
        yield "its colours are unlike those of the training images"
    if (2 * shape <= np.minimum(training["smallest"], size)).any():
        yield f"its size, {' x '.join(map(str, shape))}, is half that of the training images or less"


def is_featureless(image: np.ndarray) -> bool:
    """Whether its coarse blocks differ no more than noise would make them."""
    step = max(min(image.shape[-2:]) // 128, 1)
    sample = image[..., ::step, ::step]
    picture = sample.mean(axis=0) if image.ndim == 3 else sample[0, image.shape[1] // 2]
    tall, wide = (length // 8 for length in picture.shape)
    if tall * wide < 16:
        return False
    blocks = picture[: 8 * tall, : 8 * wide].reshape(8, tall, 8, wide)
    return bool(blocks.mean(axis=(1, 3)).var() <= max(3 / (tall * wide), 0.01) * blocks.var())
