"""Prepares a MONAI data list for FAS."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from fas_monai.core.errors import Problems
from fas_monai.core.text import as_text, split_option
from fas_monai.stats.groups import UNKNOWN, Groups, as_list, encode_groups
from fas_monai.tables.attributes import columns_of, read_crossed
from fas_monai.tables.attributes import group_key as key_of_name
from fas_monai.tables.reading import Table


def _read(data: Sequence[Mapping[str, Any]], attribute: str | Sequence[str]) -> tuple[Groups, list[str]]:
    """The items' groups, and the keys that they come from."""
    keys = list(dict.fromkeys(key for item in data for key in item))
    if attribute in keys:
        return encode_groups([item.get(str(attribute)) for item in data]), [str(attribute)]
    specs, source = split_option(attribute), "The data list"
    header = Table(pd.DataFrame(columns=[key for key in keys if isinstance(key, str)]), source, keys)
    used = list(dict.fromkeys(found for name in columns_of(specs) if (found := header.find(name))))
    if not used:
        raise ValueError(f"No item has the key {attribute!r}. The first has {list(data[0]) if data else 'none'}.")
    frame = pd.DataFrame({key: map(as_text, as_list([item.get(key) for item in data])) for key in used}, dtype=object)
    problems = Problems(source)
    groups = read_crossed(Table(frame, source, keys), specs, (), problems)
    problems.raise_any()
    return groups, used


def _with_codes_of(names: Sequence[str], groups: Groups) -> list[int]:
    code_of = {key_of_name(as_text(name)): code for code, name in enumerate(names)}
    if new := [name for name in groups.names if key_of_name(name) not in code_of]:
        raise ValueError(f"The groups {new} are not among the names {list(names)}.")
    codes = [*(code_of[key_of_name(name)] for name in groups.names), UNKNOWN]
    return [codes[code] for code in groups.codes]


def add_groups(
    data: Sequence[Mapping[str, Any]],
    attribute: str | Sequence[str],
    *,
    names: Sequence[str] | None = None,
    group_key: str = "group",
    index_key: str = "index",
) -> tuple[list[dict[str, Any]], list[str]]:
    """Copy a data list, adding each item's group code and position. Returns the copy and the name of each code.

    Args:
        data: the items.
        attribute: the key of an item's group (``"sex"``), a key cut into bands (``"age:50:65"``), or a cross
            (``"race+sex"``, or a list). An item whose group is missing or unknown gets the code -1.
        names: the names that an earlier call returned, to give a second list the same codes.
        group_key: where to put the code.
        index_key: where to put the position.

    Example:
        >>> add_groups([{"sex": "M"}, {"sex": "F"}], "sex")
        ([{'sex': 'M', 'group': 1, 'index': 0}, {'sex': 'F', 'group': 0, 'index': 1}], ['F', 'M'])
        >>> add_groups([{"age": 71}, {"age": 38}], "age:50")[1]
        ['under 50', '50 and over']
    """
    groups, keys = _read(data, attribute)
    codes = groups.codes.tolist() if names is None else _with_codes_of(names, groups)
    items = [{**item, group_key: code, index_key: i} for i, (item, code) in enumerate(zip(data, codes, strict=True))]
    for key in (key for key in keys if key not in (group_key, index_key)):
        # Values of mixed types cannot be collated, so a missing one becomes the unknown of the others' type.
        known = encode_groups([item.get(key) for item in data]).codes != UNKNOWN
        is_text = any(isinstance(item[key], str) for item, has in zip(data, known, strict=True) if has)
        for item, has in zip(items, known, strict=True):
            if not has:
                item[key] = "" if is_text else UNKNOWN
            elif is_text and not isinstance(item[key], str):
                item[key] = as_text(item[key])
    return items, groups.names if names is None else list(names)
