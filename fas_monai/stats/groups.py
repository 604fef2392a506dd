"""Group names to integer codes, by one rule for every caller."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fas_monai.core.eye_words import PLAIN_SPELLINGS
from fas_monai.core.text import as_text

UNKNOWN = -1
# What people, pandas, R, databases and spreadsheets write for a value that is not there. "None" is often an answer.
MISSING = frozenset(
    {"", "-1", "-", "--", "?", "unknown", "not known", "not recorded", "missing", "na", "n/a", "n.a", "nan", "null"}
    | {"<na>", "#n/a", "#na", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"}
)
_SPELLINGS = {
    "female": ("f", "woman", "women"),
    "male": ("m", "man", "men"),
    **PLAIN_SPELLINGS,
    "yes": ("y",),
    "no": ("n",),
}
_MEANING = {spelling: word for word, spellings in _SPELLINGS.items() for spelling in spellings}


@dataclass(frozen=True)
class Groups:
    """Each row's index into `names`, or -1 where its group is unknown."""

    codes: np.ndarray
    names: list[str]


def fold(value: Any) -> str:
    """The form in which two spellings of one name are equal."""
    return unicodedata.normalize("NFKC", as_text(value)).casefold().removesuffix(".")


def meaning(value: Any) -> str:
    """As `fold`, with synonyms merged: "F" and "Woman" both give "female"."""
    return _MEANING.get(key := fold(value), key)


def missing_values(unknown: Iterable[Any] = (), known: Iterable[Any] = ()) -> set[str]:
    """The values, as `meaning` gives them, that mark an unknown group. `unknown` adds some and `known` removes some."""
    return {*MISSING, *map(meaning, unknown)} - ({*map(meaning, known)} - {""})


def as_list(values: Any) -> list[Any]:
    """Flatten a list, array, tensor or Series with one value for each row, keeping each value's type."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        return [values]
    values = list(values)
    if set(map(type, values)) <= {int, str}:
        return values
    flat = []
    for value in values:
        if hasattr(value, "tolist"):
            value = value.tolist()
        while isinstance(value, (list, tuple)):
            if len(value) != 1:
                raise ValueError(f"Expected one value for each sample, got {len(value)} for one of them.")
            value = value[0]
        flat.append(value)
    return flat


def _natural(key: str) -> list[Any]:
    return [(int(part), part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", key))]


def encode_groups(values: Any, unknown: Iterable[Any] = (), known: Iterable[Any] = ()) -> Groups:
    """Merge the spellings of each group, name it by its commonest one, and number the groups in sorted order.

    >>> groups = encode_groups(["b", " B", "a", None, "b"])
    >>> groups.codes.tolist(), groups.names
    ([1, 1, 0, -1, 1], ['a', 'b'])
    """
    values = as_list(values)
    missing = missing_values(unknown, known)
    counts = Counter(values)
    keys = {value: meaning(value) for value in counts}
    spelling: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], as_text(value))):
        if keys[value] not in missing:
            spelling.setdefault(keys[value], as_text(value))
    order = {key: code for code, key in enumerate(sorted(spelling, key=lambda key: _natural(fold(spelling[key]))))}
    code_of = {value: order.get(key, UNKNOWN) for value, key in keys.items()}
    codes = np.fromiter((code_of[value] for value in values), np.int64, len(values))
    return Groups(codes, [spelling[key] for key in order])
