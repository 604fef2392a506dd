"""Samplers that know about groups."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from fas_monai.stats.groups import UNKNOWN, encode_groups


def _classes(labels: Any) -> np.ndarray:
    """A code for each sample. Of several labels it is the rarest positive one, as their combinations are too many."""
    rows = [
        row.tolist() if hasattr(row, "tolist") else row
        for row in (labels.to_numpy() if hasattr(labels, "to_numpy") else labels)
    ]
    if not any(isinstance(row, (list, tuple)) and len(row) > 1 for row in rows):
        return encode_groups(rows).codes
    positive = np.array(rows, float).reshape(len(rows), -1) >= 0.5
    by_rarity = np.argsort(positive.sum(axis=0), kind="stable")
    return np.where(positive.any(axis=1), by_rarity[positive[:, by_rarity].argmax(axis=1)], positive.shape[1])


class _GroupSampler:
    """Every process draws the same epoch from the same seed, and keeps its own share."""

    def __init__(self, groups: Any, labels: Any, seed: int, num_replicas: int | None, rank: int | None) -> None:
        codes = encode_groups(groups).codes
        if not len(codes):
            raise ValueError("groups is empty: give one group for each sample.")
        classes = np.zeros_like(codes) if labels is None else _classes(labels)
        if len(classes) != len(codes):
            raise ValueError(f"Got {len(codes)} groups and {len(classes)} labels: give one of each for each sample.")
        keys, cell = np.unique(np.stack([codes, classes], axis=1), axis=0, return_inverse=True)
        self._cells = [np.flatnonzero(cell.ravel() == i) for i in range(len(keys))]
        self._known = keys[:, 0] != UNKNOWN
        running = dist.is_available() and dist.is_initialized()
        self.num_replicas = num_replicas if num_replicas is not None else dist.get_world_size() if running else 1
        self.rank = rank if rank is not None else dist.get_rank() if running else 0
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"rank must be from 0 to {self.num_replicas - 1}, got {self.rank}.")
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, as when resuming. Without this, each pass moves on by one epoch."""
        self.epoch = epoch

    def _next_generator(self) -> np.random.Generator:
        # MONAI's trainer calls set_epoch on a DistributedSampler alone, so each pass has to move on by itself.
        self.epoch += 1
        return np.random.default_rng([self.seed, self.epoch - 1])


class GroupBalancedSampler(_GroupSampler, Sampler[int]):
    """Oversamples every group to the size of the largest. Samples of unknown group are drawn once an epoch.

    Args:
        groups: each sample's group, as a code or a name.
        labels: each sample's class, to balance every pair of group and class. In a one-hot or multi-label row, the
            class is the rarest positive label, or none.
        num_samples: the length of an epoch over all processes, in place of the oversampled size.
        seed: the same on every process.
        num_replicas: the number of processes; by default that of ``torch.distributed``.
        rank: this process.

    Example:
        >>> sorted(GroupBalancedSampler(["a", "a", "a", "b"]))
        [0, 1, 2, 3, 3, 3]
    """

    def __init__(
        self,
        groups: Any,
        labels: Any = None,
        *,
        num_samples: int | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(groups, labels, seed, num_replicas, rank)
        if num_samples is not None and num_samples < 1:
            raise ValueError(f"num_samples must be 1 or more, got {num_samples}.")
        sizes = np.array([len(cell) for cell in self._cells])
        sizes = np.where(self._known, sizes[self._known].max(initial=0), sizes)
        self._length = -(-(num_samples or int(sizes.sum())) // self.num_replicas)
        self._shares = sizes * (self._length * self.num_replicas) / sizes.sum()

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        rng = self._next_generator()
        counts = np.floor(self._shares).astype(int)
        spare = self._length * self.num_replicas - counts.sum()
        counts[np.lexsort((rng.random(len(counts)), counts - self._shares))[:spare]] += 1
        drawn = np.concatenate([np.resize(rng.permutation(c), n) for c, n in zip(self._cells, counts, strict=True)])
        yield from rng.permutation(drawn[self.rank :: self.num_replicas]).tolist()


class GroupStratifiedBatchSampler(_GroupSampler, Sampler[list[int]]):
    """Batches that hold the groups in the data set's proportions. Every sample comes once an epoch.

    With several processes, fewer than one sample a process is repeated, so that all take the same number of steps.

    Args:
        groups: each sample's group, as a code or a name.
        batch_size: for each process.
        labels: each sample's class, as in `GroupBalancedSampler`, to keep the proportions of every pair of group
            and class.
        drop_last: leave out a last batch that is short.
        seed: the same on every process.
        num_replicas: the number of processes; by default that of ``torch.distributed``.
        rank: this process.
    """

    def __init__(
        self,
        groups: Any,
        batch_size: int,
        labels: Any = None,
        *,
        drop_last: bool = False,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(groups, labels, seed, num_replicas, rank)
        if batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, got {batch_size}.")
        self.batch_size, self.drop_last = batch_size, drop_last
        self._length = -(-sum(map(len, self._cells)) // self.num_replicas)

    def __len__(self) -> int:
        return self._length // self.batch_size if self.drop_last else -(-self._length // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        rng = self._next_generator()
        # Spacing each group evenly along the epoch gives any stretch of it the same proportions.
        positions = np.concatenate([(np.arange(len(cell)) + rng.random()) / len(cell) for cell in self._cells])
        order = np.concatenate([rng.permutation(cell) for cell in self._cells])[np.argsort(positions)]
        order = np.resize(order, self._length * self.num_replicas)
        step = self.batch_size * self.num_replicas
        for start in range(0, len(self) * step, step):
            yield np.split(order[start : start + step], self.num_replicas)[self.rank].tolist()
