"""Images for the bundles' loaders."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.data import Dataset
from monai.transforms import Compose, Randomizable
from torch.utils.data import get_worker_info

from fas_monai.errors import InputError, refusal_in
from fas_monai.runs.backends import seed_all
from fas_monai.transforms import LoadImageFiled, Prepared


class ImageDataset(Dataset):
    """Gives an image without a result as zeros and a `problem`, so that one bad file does not hide the next.

    An item that has an `admission` must pass it, with its `files` if it has several. It gains a `status`, which
    `problem` then explains, and its `content`.
    """

    def __init__(self, data: Sequence[dict[str, Any]], transform: Callable, shape: Sequence[int]) -> None:
        super().__init__(data, transform)
        self.shape = tuple(shape)
        # Compose would log every refusal with a dump of its input.
        self._steps = self.transform.flatten().transforms if isinstance(self.transform, Compose) else ()

    def _transform(self, index: int) -> dict[str, Any]:
        item, steps = {**self.data[index], "path": self.data[index]["image"], "problem": ""}, self._steps
        if admission := item.pop("admission", None):
            verdict, (signs, pixels, retina) = admission.read(item.pop("files", [Path(item["image"])]))
            item |= {"status": verdict.status, "content": signs.content}
            if verdict.reason:
                return {**item, "image": torch.zeros(self.shape), "problem": verdict.reason}
            if steps and isinstance(steps[0], LoadImageFiled):  # Its work is done.
                item, steps = item | {"image": torch.from_numpy(pixels)}, steps[1:]
                item |= {"retina": retina} if steps and isinstance(steps[0], Prepared) else {}
        try:
            for transform in steps:
                item = transform(item)
        except InputError as error:
            item.pop("retina", None)
            item |= {"status": "refused"} if admission else {}
            return {**item, "image": torch.zeros(self.shape), "problem": str(error)}
        return {**item, "image": torch.as_tensor(item["image"]).as_subclass(torch.Tensor)}


def lost_image(path: str, problem: str) -> InputError:
    return InputError(
        f"{path} can no longer be read: {problem}. "
        "Restore it, and repeat the command to continue from the last finished epoch."
    )


class TrainingDataset(Dataset):
    """Names an image that can no longer be read. MONAI's own error would lose its cause on the way from a worker.

    Loader workers outlive an epoch, so each epoch's seed reaches them through shared memory.
    """

    def __init__(self, data: Sequence[dict[str, Any]], transform: Callable) -> None:
        super().__init__(data, transform)
        self._seed, self._seed_in_use = torch.zeros((), dtype=torch.int64), -1

    def share_seed(self, seed: int) -> None:
        self._seed.share_memory_().fill_(seed)

    def _transform(self, index: int) -> Any:
        if (worker := get_worker_info()) and int(self._seed) != self._seed_in_use:
            self._seed_in_use = int(self._seed)
            seed = (self._seed_in_use + worker.id) % 2**32
            seed_all(seed)
            if isinstance(self.transform, Randomizable):
                self.transform.set_random_state(seed)
        try:
            return super()._transform(index)
        except RuntimeError as error:
            if isinstance(cause := refusal_in(error), InputError):
                raise lost_image(self.data[index]["image"], str(cause)) from None
            if cause:
                raise cause from None
            raise
