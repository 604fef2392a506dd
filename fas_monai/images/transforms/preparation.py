"""A model's preprocessing: the one way from a decoded image to the network's input."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.transforms import (
    Compose,
    EnsureChannelFirstd,
    LoadImage,
    LoadImaged,
    RandomizableTrait,
    SaveImaged,
)

from fas_monai.core.components import Description, build
from fas_monai.core.errors import InputError
from fas_monai.core.files import sha256
from fas_monai.images.transforms.dictionary import ANY_LENGTH, LoadImageFiled, PrepareRetinad


class Preparation:
    """Built from the description of a config's `preprocessing`, which a run stores and which keys its caches.

    Values are rounded to half precision, so that a cache of half the size gives exactly the same input.

    Attributes:
        fixed_scale: whether a training run decodes its images so, which its `Admission` then remembers. A chain with
            `PrepareRetinad` never has it, since that evens out the exposure itself and needs values from 0 to 1.
    """

    def __init__(self, description: Description | list[Description], fixed_scale: bool = False) -> None:
        self.description, chain = description, build(description)
        steps = Compose(chain if isinstance(chain, list) else [chain]).flatten().transforms
        self._steps = [step for step in steps if not isinstance(step, LoadImageFiled)]
        self.fixed_scale = fixed_scale and not any(isinstance(step, PrepareRetinad) for step in self._steps)
        for step in self._steps:
            name = type(step).__name__
            if isinstance(step, (LoadImage, LoadImaged, EnsureChannelFirstd)):
                raise InputError(
                    f"Leave {name} out of 'preprocessing': MONAI's readers give other axes for DICOM than for PNG. "
                    "Your transforms get the decoded image under the key 'image', channel first."
                )
            if isinstance(step, (RandomizableTrait, SaveImaged)):
                raise InputError(f"'preprocessing' is cached and also runs in deployment: move {name} to 'augment'.")

    @property
    def standard_step(self) -> PrepareRetinad | None:
        """The package's own transform, if that is all of the chain."""
        return self._steps[0] if [type(step) for step in self._steps] == [PrepareRetinad] else None

    @property
    def key(self) -> Any:
        """All that the result depends on, for a cache. That includes the code of a user's transforms."""
        if step := self.standard_step:
            flags = list(step.size), step.preprocess
            return flags if step.kind.is_implied else (*flags, step.kind.name)
        files = (Path(inspect.getfile(type(step))) for step in self._steps)
        key = self.description, [sha256(file) for file in files if file.is_file()]
        return (*key, "fixed scale") if self.fixed_scale else key

    def __call__(self, pixels: np.ndarray, retina: np.ndarray | None = None) -> torch.Tensor:
        """`retina` is the mask that admission found in these pixels, which saves finding it again."""
        item: dict = {"image": torch.from_numpy(pixels)}
        if self._steps and isinstance(self._steps[0], PrepareRetinad):
            item["retina"] = retina
        for step in self._steps:  # Compose would log every refusal with a dump of its input.
            try:
                item = step(item)
            except InputError:
                raise
            except Exception as error:  # A user's transform may raise anything.
                reason = " ".join(str(error).split())[:200]
                raise InputError(f"{type(step).__name__} failed on it ({type(error).__name__}: {reason})") from error
        image = torch.as_tensor(item["image"]).as_subclass(torch.Tensor).half().contiguous()
        if not np.isfinite(image.numpy()).all():
            raise InputError("its preprocessing gives values that are not finite in half precision")
        return image


def example_shape(shape: Sequence[int], b_scans: int = 2) -> list[int]:
    """One that a network with this input takes."""
    return [b_scans if length == ANY_LENGTH else length for length in shape]


def check_shape(image: torch.Tensor, shape: Sequence[int]) -> None:
    fits = (wanted in (length, ANY_LENGTH) for length, wanted in zip(image.shape, shape, strict=True))
    if image.ndim != len(shape) or not all(fits):
        raise InputError(f"its preprocessing gives the shape {tuple(image.shape)}, and the model takes {tuple(shape)}")
