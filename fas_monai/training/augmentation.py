"""Divides the training transforms between the loader and the training device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.transforms import Compose

from fas_monai.images.transforms.batches import batched
from fas_monai.training.datasets.cache import PreparedImages

_UNFINISHED = "awaits_augmentation"


def _mark(item: dict[str, Any]) -> dict[str, Any]:
    """A config may give the data set another transform. Its items lack this mark, and are left as they are."""
    return {**item, _UNFINISHED: True}


class BatchAugmentation:
    """The trainer's `prepare_batch`. It runs the last transforms on whole batches, as far back as they allow.

    Args:
        images: gives an item its input. Only prepared images are augmented, and a frozen backbone's features are not.
        augment: the random transforms.

    Attributes:
        per_sample: the others, for the data set.
    """

    def __init__(self, images: Callable, augment: Sequence[Callable] | Callable, prepare_batch: Callable) -> None:
        self.prepare_batch = prepare_batch
        random = list(augment) if isinstance(augment, Sequence) else [augment]
        steps: list[Callable] = [images, *random] if isinstance(images, PreparedImages) else [images]
        self._steps: list[Callable[[torch.Tensor], torch.Tensor]] = []
        while steps and (step := batched(steps[-1])):
            self._steps.insert(0, step)
            steps.pop()
        if len(steps) == 1 and isinstance(steps[0], PreparedImages):
            steps = [steps[0].in_half_precision]  # Half as much to collate, pin and copy to the device.
        self.per_sample = Compose([*steps, _mark] if self._steps else steps)

    def __call__(self, batch: Any, *args: Any, **kwargs: Any) -> tuple:
        images, *others = self.prepare_batch(batch, *args, **kwargs)
        images = images.as_subclass(torch.Tensor)
        for step in self._steps if _UNFINISHED in batch else ():
            images = step(images)
        return images.float(), *others
