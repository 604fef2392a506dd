"""The error for input that the user can correct, and the pieces of its messages."""

import io
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from typing import NamedTuple


class InputError(ValueError):
    """A file, table or setting was refused. Commands print the message without a traceback."""


def refusal_in(error: BaseException | None) -> BaseException | None:
    """The error, or the one among its causes, that is to be shown as a message. MONAI wraps what a component raises."""
    while error is not None and not isinstance(error, (InputError, OSError, KeyboardInterrupt)):
        error = error.__cause__
    return error


def message_of(refusal: BaseException) -> str:
    """The error's message, without the traceback that a DataLoader puts before an error from a worker."""
    text = str(refusal)
    return text.rpartition(f"{type(refusal).__name__}: ")[2].strip() if text.startswith("Caught ") else text


def print_any_text() -> None:
    """A group's name or a path must not end a finished job because a pipe's encoding lacks one of its letters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def listing(items: Iterable[object], most: int = 10) -> str:
    """Join the first items and count the others.

    >>> listing(range(5), most=3)
    '0, 1, 2 and 2 more'
    """
    items = list(items)
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the closest choice, or nothing if none is close."""
    match = get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean '{match[0]}'?" if match else ""


class _Problem(NamedTuple):
    row: int
    message: str
    cause: str
    subject: str


def _line(problems: list[_Problem]) -> str:
    first, *others = problems
    text = f"  row {first.row}: {first.message}" if first.row >= 0 else f"  {first.message}"
    if not others:
        return text
    rows = listing(
        (f"{problem.row} ({problem.subject})" if problem.subject else problem.row for problem in others), most=4
    )
    return f"{text}. Likewise {'row' if len(others) == 1 else 'rows'} {rows}: {len(problems):,} in all"


class Problems:
    """Collects the faults of a table's rows, so that one run reports them all, with a line for each cause."""

    def __init__(self, source: str, most: int = 30) -> None:
        self.source = source
        self.most = most
        self.found: list[_Problem] = []

    def add(self, row: int, message: str, cause: str | None = None, subject: str = "") -> None:
        """Record a fault of one row, or of the whole table if `row` is -1.

        Rows share a line if their `cause`, or else their message, differs in numbers alone. That line has the first
        one's message, and the `subject` of the next few.
        """
        cause = message if row < 0 else re.sub(r"\d+", "", message if cause is None else cause)
        self.found.append(_Problem(row, message, cause, subject))

    def raise_any(self) -> None:
        if not self.found:
            return
        found, causes = sorted(set(self.found)), defaultdict(list)
        for problem in found:
            causes[problem.cause].append(problem)
        lines = [_line(problems) for problems in list(causes.values())[: self.most]]
        if len(lines) < len(causes):
            lines.append(f"  and {len(causes) - len(lines):,} more")
        count = "1 problem" if len(found) == 1 else f"{len(found):,} problems"
        raise InputError("\n".join([f"{self.source} has {count}:", *lines]))


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse, with the install command, unless these modules of an optional extra are there."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(f'{purpose} needs {listing(missing)}. Install it with: pip install "fas_monai[{extra}]"')
