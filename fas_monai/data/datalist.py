"""Prepares a MONAI data list for FAS."""

from collections.abc import Mapping, Sequence
from typing import Any

from fas_monai.stats.groups import encode_groups


def add_groups(
    data: Sequence[Mapping[str, Any]],
    attribute: str,
    *,
    names: Sequence[str] | None = None,
    group_key: str = "group",
    index_key: str = "index",
) -> tuple[list[dict[str, Any]], list[str]]:
    """Copy a data list, adding each item's group code and position. Returns the copy and the name of each code.

    Args:
        data: the items.
        attribute: the key of an item's group. An item whose group is missing or unknown gets the code -1.
        names: the names that an earlier call returned, to give a second list the same codes.
        group_key: where to put the code.
        index_key: where to put the position.

    Example:
        >>> add_groups([{"sex": "M"}, {"sex": "F"}], "sex")
        ([{'sex': 'M', 'group': 1, 'index': 0}, {'sex': 'F', 'group': 0, 'index': 1}], ['F', 'M'])
    """
    if not any(attribute in item for item in data):
        raise ValueError(f"No item has the key {attribute!r}. The first has {list(data[0]) if data else 'none'}.")
    given = list(names or ())
    groups = encode_groups([*given, *(item.get(attribute) for item in data)])
    codes = groups.codes.tolist()
    if names is not None:
        place = {code: i for i, code in enumerate(codes[: len(given)])} | {-1: -1}
        if new := sorted({groups.names[code] for code in codes if code not in place}):
            raise ValueError(f"The groups {new} are not among the names {given}.")
        codes = [place[code] for code in codes[len(given) :]]
    # A missing value cannot be collated with the others, so it becomes the unknown of their type.
    unknown = "" if any(isinstance(item.get(attribute), str) for item in data) else -1
    items = [
        {**item, **({attribute: unknown} if code < 0 else {}), group_key: code, index_key: index}
        for index, (item, code) in enumerate(zip(data, codes, strict=True))
    ]
    return items, groups.names if names is None else given
