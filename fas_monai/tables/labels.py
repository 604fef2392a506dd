"""A column of labels as positive, negative and ungradable. No value counts as healthy for want of another meaning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.text import either
from fas_monai.stats.groups import MISSING, fold
from fas_monai.tables.cells import NUMBER, folded, report_cells

FAULTY, UNGRADABLE = -1, -2
_NEGATIVE = {"0", "false", "f", "no", "n", "negative", "neg", "absent"}
_POSITIVE = {"1", "true", "t", "yes", "y", "positive", "pos", "present"}
_NAMELESS = {"label", "labels", "y", "y_true", "target", "class", "truth", "ground_truth", "outcome"}
UNNAMED_FINDING = "the finding"
_UNGRADABLE = re.compile(
    r"(un|non|not)[ _-]?(grade?able|readable|assessable)|inadequate|(poor|insufficient)[ _-](image[ _-])?quality"
)


def label_keys(column: pd.Series) -> pd.Series:
    return folded(column).str.replace(r",0+$", "", regex=True)


def _is_word(key: str) -> bool:
    return not NUMBER.fullmatch(key)


def _no_label(present: set[str]) -> set[str]:
    """Those of a column's values that stand for a missing label. -1 is often a class, and so is - beside +."""
    return present & MISSING - {"-1", *["-"] * ("+" in present)}


@dataclass(frozen=True)
class Classes:
    """What the flags say of the labels. Without `positive`, they are 0 and 1 or words such as no and yes."""

    positive: Sequence[str] = ()
    negative: Sequence[str] = ()
    ungradable: Sequence[str] = ()

    def __post_init__(self) -> None:
        named = [key for values in (self.positive, self.negative, self.ungradable) for key in set(map(fold, values))]
        if twice := [key for key in named if named.count(key) > 1]:
            raise InputError(f"The label {twice[0]!r} is in more than one of --positive, --negative and --ungradable.")

    def _named(self, present: set[str]) -> dict[str, int]:
        codes = {key: UNGRADABLE for key in present if _UNGRADABLE.fullmatch(key)}
        codes |= dict.fromkeys(_no_label(present), UNGRADABLE)
        if not self.positive:
            codes |= dict.fromkeys(_NEGATIVE, 0) | dict.fromkeys(_POSITIVE, 1)
        for code, values in ((1, self.positive), (0, self.negative), (UNGRADABLE, self.ungradable)):
            codes |= dict.fromkeys(map(fold, values), code)
        return codes

    def is_ungradable(self, column: pd.Series) -> pd.Series:
        keys = label_keys(column)
        return keys.map(self._named(set(keys))) == UNGRADABLE

    def remaining(self, column: pd.Series) -> list[str]:
        """The label values that could be a class and are not in `positive`."""
        if not self.positive or self.negative:
            return []
        present = set(label_keys(column))
        rest = {key for key in present - set(self._named(present)) if key not in MISSING - {"-1"}}
        if not any(_is_word(fold(value)) for value in self.positive):
            # Beside grades from 0 up, a word or a negative number marks a missing grade, not a healthy eye.
            rest = {key for key in rest if not _is_word(key) and not (key.startswith("-") and "0" in present)}
        return sorted(rest)

    def surely_negative(self, remaining: list[str]) -> bool:
        """Whether these are one value, or spellings of no, or the grades below the lowest positive one."""
        if len(remaining) < 2 or set(remaining) <= _NEGATIVE:
            return True
        keys = [*remaining, *map(fold, self.positive)]
        if any(map(_is_word, keys)):
            return False
        grades = [float(key.replace(",", ".")) for key in keys]
        return all(0 <= grade < min(grades[len(remaining) :]) for grade in grades[: len(remaining)])

    def read(self, column: pd.Series, problems: Problems) -> np.ndarray:
        """1, 0, `UNGRADABLE` also for a missing label, and `FAULTY` in the rows that were recorded as problems."""
        keys, remaining = label_keys(column), self.remaining(column)
        codes = self._named(set(keys)) | dict.fromkeys(remaining, 0)
        if not self.surely_negative(remaining):
            found = (f"{str(column[keys == key].iloc[0])[:40]!r} ({(keys == key).sum():,})" for key in remaining[:20])
            problems.add(
                -1,
                f"beside the positive values, {column.name} holds {listing(found, most=20)}. Name the negative ones "
                "with --negative, and add any other to --positive or --ungradable",
            )
        labels = keys.map(codes)
        fault = "which is no class: correct the row, or add its value to --positive, --negative or --ungradable"
        if not self.positive:
            fault = "not 0 or 1: correct it, or name the positive values with --positive"
        report_cells(column[labels.isna()], problems, fault)
        return labels.fillna(FAULTY).to_numpy(np.int8)


def read_yes_or_no(column: pd.Series, problems: Problems) -> np.ndarray:
    """1 and 0, from those numbers or from words such as yes and no."""
    answers = label_keys(column).map(dict.fromkeys(_NEGATIVE, 0) | dict.fromkeys(_POSITIVE, 1))
    report_cells(column[answers.isna()], problems, "not a decision such as 1 or 0, or yes or no")
    return answers.fillna(FAULTY).to_numpy(np.int8)


def is_unlabelled(column: pd.Series, named: Sequence[str]) -> np.ndarray:
    """Which cells are empty or say NA, unless a class has that name."""
    keys = label_keys(column)
    return keys.isin(_no_label(set(keys)) - set(map(fold, named))).to_numpy()


def read_classes(
    column: pd.Series, names: Sequence[str], ungradable: Sequence[str], problems: Problems, optional: bool = True
) -> np.ndarray:
    """Each row's index into `names`, or a negative number. If labels are `optional`, a row may have none."""
    keys = label_keys(column).replace("-0", "0")  # Rounding a regression's -0.3 gives -0.0.
    codes = keys.map({fold(name): code for code, name in enumerate(names)})
    lacking = keys.str.fullmatch(_UNGRADABLE) | keys.isin([*map(fold, ungradable)]) | is_unlabelled(column, names)
    report_cells(column[codes.isna() & ~(lacking & optional)], problems, f"not one of {listing(names)}")
    return codes.fillna(FAULTY).to_numpy(np.intp)


def name_of_finding(column: str, positive: Sequence[str], disease: str | None = None) -> str:
    """What a report calls the positive cases, after "patients with". `disease` is what the user called them.

    >>> name_of_finding("DME", ["yes"]), name_of_finding("diagnosis", ["CNV", "DME"]), name_of_finding("y_true", [])
    ('DME', 'CNV or DME', 'the finding')
    >>> name_of_finding("grade", ["3", "4"], "retinopathy")
    'retinopathy of grade 3 or 4'
    """
    keys = set(map(fold, positive))
    if keys <= _POSITIVE:
        return disease or (UNNAMED_FINDING if fold(column) in _NAMELESS else column)
    if all(map(_is_word, keys)):
        return disease or either(positive)
    return f"{f'{disease} of ' if disease else ''}{column} {either(positive)}"


def describe_labels(column: pd.Series, labels: np.ndarray) -> str:
    """Which values were read as which class."""
    positive, negative = (listing(sorted(set(label_keys(column[labels == code])))) or "nothing" for code in (1, 0))
    return f"In '{column.name}', {positive} counted as positive and {negative} as negative."
