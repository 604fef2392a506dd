"""Cells and flags as tidy text."""

import re
from collections.abc import Sequence
from typing import Any

_WHOLE_NUMBER = re.compile(r"-?\d+\.0+")
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+0\d")


def as_text(value: Any) -> str:
    """The value as tidy text: empty if it is missing, and 1 for 1.0 or 1.0e+00."""
    if isinstance(value, bytes):
        value = value.decode()
    if not isinstance(value, str) and (value is None or str(value) in ("nan", "<NA>", "NaT")):
        return ""
    text = " ".join(str(value).split())
    if _EXPONENT.fullmatch(text):
        text = str(float(text))
    return text.partition(".")[0] if _WHOLE_NUMBER.fullmatch(text) else text


def either(values: Sequence[str]) -> str:
    """Such as "2, 3 or 4"."""
    return " or ".join(filter(None, [", ".join(values[:-1]), values[-1]]))


def split_option(value: Any) -> list[str]:
    """An option that holds several values, given as 'a,b', as a sequence or as one value."""
    if value is None:
        return []
    parts = value if isinstance(value, (list, tuple, set)) else str(value).split(",")
    return [text for part in parts if (text := as_text(part))]
