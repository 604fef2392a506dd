"""What a cumulative metric keeps of its batches."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fas_monai.stats.groups import Groups, as_list, encode_groups


def as_array(values: Any) -> np.ndarray:
    """A float64 copy of a tensor, an array, or MONAI's decollated list of tensors."""
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy().copy()
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], torch.Tensor):
        return as_array(torch.stack(list(values)))
    return np.array(values, dtype=np.float64)


class Batches:
    """Arrays with a row for each sample, and the samples' groups."""

    def __init__(self) -> None:
        self._batches: list[tuple[list[np.ndarray], list[Any]]] = []

    def add(self, group: Any, **named: Any) -> None:
        arrays, groups = [np.atleast_1d(as_array(values)) for values in named.values()], as_list(group)
        if any(len(array) != len(groups) for array in arrays):
            counts = ", ".join(f"{len(array)} {name}" for name, array in zip(named, arrays, strict=True))
            raise ValueError(f"Got {counts} and {len(groups)} groups in one batch.")
        if groups:
            self._batches.append(([array[:, None] if array.ndim == 1 else array for array in arrays], groups))

    def gathered(self) -> tuple[list[np.ndarray], Groups]:
        """The rows of all processes. Each must call this."""
        batches = self._batches
        if dist.is_available() and dist.is_initialized():
            # MONAI's own buffers hold no names, and hang when one process has no data.
            gathered: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(gathered, batches)
            batches = [batch for part in gathered for batch in part]
        if not batches:
            raise ValueError("The metric has no data: call it with (y_pred, y, group) first.")
        arrays, groups = zip(*batches, strict=True)
        columns = [np.concatenate(parts) for parts in zip(*arrays, strict=True)]
        return columns, encode_groups([group for part in groups for group in part])
