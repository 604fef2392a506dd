"""One field of an engine's batch or output, whether or not MONAI has decollated it."""

from collections.abc import Mapping
from typing import Any


def field(batch: Any, key: str | int) -> Any:
    """`batch[key]` of a dict or a tuple, or the list of `item[key]` of a list of dicts."""
    try:
        if isinstance(batch, list) and batch and isinstance(batch[0], Mapping):
            return [item[key] for item in batch]
        return batch[key]
    except (KeyError, IndexError, TypeError) as error:
        first = batch[0] if isinstance(batch, list) and batch else batch
        has = f"its keys are {list(first)}" if isinstance(first, Mapping) else f"it is a {type(batch).__name__}"
        raise ValueError(
            f"The batch has no {key!r}: {has}. Add it with fas_monai.add_groups, or pass the key (or position) it has."
        ) from error
