"""Images for the bundles' loaders."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.data import Dataset
from monai.transforms import Compose

from fas_monai.errors import InputError, refusal_in


class ImageDataset(Dataset):
    """Gives an image that cannot be read as zeros and a `problem`, so that one bad file does not hide the next."""

    def __init__(self, data: Sequence[dict[str, Any]], transform: Callable, shape: Sequence[int]) -> None:
        super().__init__(data, transform)
        self.shape = tuple(shape)
        # Compose would log every refusal with a dump of its input.
        self._steps = self.transform.flatten().transforms if isinstance(self.transform, Compose) else ()

    def _transform(self, index: int) -> dict[str, Any]:
        item = {**self.data[index], "path": self.data[index]["image"], "problem": ""}
        try:
            for transform in self._steps:
                item = transform(item)
        except InputError as error:
            return {**item, "image": torch.zeros(self.shape), "problem": str(error)}
        return {**item, "image": torch.as_tensor(item["image"]).as_subclass(torch.Tensor)}


def lost_image(path: str, problem: str) -> InputError:
    return InputError(
        f"{path} can no longer be read: {problem}. "
        "Restore it, and repeat the command to continue from the last finished epoch."
    )


class TrainingDataset(Dataset):
    """Names an image that can no longer be read. MONAI's own error would lose its cause on the way from a worker."""

    def _transform(self, index: int) -> Any:
        try:
            return super()._transform(index)
        except RuntimeError as error:
            if isinstance(cause := refusal_in(error), InputError):
                raise lost_image(self.data[index]["image"], str(cause)) from None
            if cause:
                raise cause from None
            raise
