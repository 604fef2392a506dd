"""Data sets and loaders over a cohort's items."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ignite.distributed as idist
import torch
from monai.data import DataLoader, Dataset, list_data_collate
from monai.transforms import Randomizable
from torch.utils.data import DistributedSampler, Sampler, get_worker_info

from fas_monai.core import processes
from fas_monai.core.backends import seed_all
from fas_monai.core.errors import InputError, refusal_in
from fas_monai.core.tensors import padded
from fas_monai.images.transforms.preparation import check_shape, example_shape


class Attempt(NamedTuple):
    """An item's prepared image, or zeros and the `problem` that kept it from being prepared."""

    path: str
    problem: str
    image: torch.Tensor

    @classmethod
    def of(cls, item: dict[str, Any], transform: Callable, shape: Sequence[int]) -> "Attempt":
        try:
            image = transform(item)["image"]
            check_shape(image, shape)
        except InputError as error:
            return cls(item["image"], str(error), torch.zeros(example_shape(shape)))
        return cls(item["image"], "", image)


class Attempts(torch.utils.data.Dataset):
    """Each item's image, or why it has none, so that one bad file does not hide the next."""

    def __init__(self, items: Sequence[dict[str, Any]], transform: Callable, shape: Sequence[int]) -> None:
        self.items, self.transform, self.shape = items, transform, tuple(shape)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Attempt:
        return Attempt.of(self.items[index], self.transform, self.shape)


class CohortDataset(Dataset):
    """Names an image that can no longer be read. MONAI's own error would lose its cause on the way from a worker.

    Loader workers outlive an epoch, so each epoch's seed reaches them through shared memory.
    """

    def __init__(self, data: Sequence[dict[str, Any]], transform: Callable) -> None:
        super().__init__(data, transform)
        self._seed, self._seed_in_use = torch.zeros((), dtype=torch.int64), -1

    def share_seed(self, seed: int) -> None:
        self._seed.share_memory_().fill_(seed)

    def __getitem__(self, index: Any) -> Any:
        if (worker := get_worker_info()) and int(self._seed) != self._seed_in_use:
            self._seed_in_use = int(self._seed)
            seed = (self._seed_in_use + worker.id) % 2**32
            seed_all(seed)
            if isinstance(self.transform, Randomizable):
                self.transform.set_random_state(seed)
        try:
            return super().__getitem__(index)
        except RuntimeError as error:
            if isinstance(cause := refusal_in(error), InputError):
                raise InputError(
                    f"{self.data[index]['image']} can no longer be read: {cause}. "
                    "Restore it, and repeat the command to continue from the last finished epoch."
                ) from None
            if cause:
                raise cause from None
            raise


def _collate(items: Sequence[Any]) -> Any:
    if all(isinstance(item, dict) and isinstance(item.get("image"), torch.Tensor) for item in items):
        images = padded([item["image"] for item in items])
        items = [item | {"image": image} for item, image in zip(items, images, strict=True)]
    return list_data_collate(items)


def training_loader(
    dataset: Dataset, batch_size: int, num_workers: int, sampler: Sampler | None, seed: int, device: Any, **more: Any
) -> DataLoader:
    """Without a `sampler`, each process gets an equal share in a new order each epoch. `more` is for `DataLoader`."""
    if sampler is None and idist.get_world_size() > 1:
        sampler = DistributedSampler(dataset, seed=seed, drop_last=True)
    options: dict[str, Any]
    options = {"shuffle": sampler is None, "drop_last": len(dataset) // idist.get_world_size() > batch_size}
    options |= {"persistent_workers": num_workers > 0, "pin_memory": torch.device(device).type == "cuda"}
    options["collate_fn"] = _collate
    return DataLoader(dataset, num_workers, batch_size=batch_size, sampler=sampler, **options | more)


def validation_loader(dataset: Dataset, batch_size: int, num_workers: int, **more: Any) -> DataLoader:
    """Each item goes to one process, once. `more` is for `DataLoader`."""
    options = {"sampler": processes.share(dataset), "persistent_workers": num_workers > 0, "collate_fn": _collate}
    return DataLoader(dataset, num_workers, batch_size=batch_size, **options | more)
