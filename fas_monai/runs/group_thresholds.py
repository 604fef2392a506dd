"""What a model of `--threshold_by` stores: how a patient's group is read, and each group's thresholds."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from fas_monai.core.errors import InputError, Problems
from fas_monai.tables.attributes import Attribute, group_key, read_crossed
from fas_monai.tables.reading import Table

NO_GROUP = ""  # The group of a patient whose own is unknown, or new to the model.
GROUP_COLUMN = "threshold_group"


def shown(group: str) -> str:
    """A group's name in a table or a report."""
    return group or "unknown"


def tally(groups: Iterable[str]) -> str:
    """Such as "55 and over (12), under 55 (7)". A count before a name would run into an age."""
    return ", ".join(f"{name} ({amount:,})" for name, amount in sorted(Counter(groups).items())) or "none"


def _parts(table: Table, spec: str) -> list[str]:
    if table.find(spec) or "+" not in spec:
        return [spec]
    first, _, last = spec.rpartition("+")
    return [*_parts(table, first.strip()), last.strip()]


class Grouping(BaseModel):
    """The `attribute` of `--threshold_by`, with the run's `--unknown` and `--known`.

    `parts` has the column of each crossed part, such as `{"age:40:60": "age", "sex": "sex"}`.
    """

    attribute: str
    parts: dict[str, str]
    unknown: list[str] = []
    known: list[str] = []

    @classmethod
    def of(cls, attribute: str, table: Table, unknown: Sequence[str] = (), known: Sequence[str] = ()) -> Self:
        parts = {
            part: part if table.find(part) else part.partition(":")[0].strip() for part in _parts(table, attribute)
        }
        return cls(attribute=attribute, parts=parts, unknown=list(unknown), known=list(known))

    @property
    def title(self) -> str:
        return " and ".join(self.parts.values())

    def is_in(self, table: Table) -> bool:
        return all(map(table.find, self.parts.values()))

    def read(self, table: Table, unknown: Sequence[str] = ()) -> Attribute:
        """Each row's group. `unknown` has further values that mean an unknown one in this table."""
        problems = Problems(table.source)
        groups = read_crossed(table, list(self.parts), [*self.unknown, *unknown], problems, self.known)
        problems.raise_any()
        return groups


class Thresholds(BaseModel):
    """As in a `DecisionRule`."""

    thresholds: tuple[float, ...]
    cut_points: tuple[float, ...] = ()


class GroupThresholds(BaseModel):
    """`pooled` is what everyone would have without `--threshold_by`. The groups of `too_few` take it."""

    grouping: Grouping
    pooled: Thresholds
    groups: dict[str, Thresholds]
    too_few: list[str] = []

    @property
    def notice(self) -> str:
        """What a report says above its verdict."""
        return (
            f"The decision uses the patient's {self.grouping.title}, which some laws restrict. "
            "Sensitivity and specificity are measured at each group's threshold."
        )

    def names_of(self, table: Table | None, unknown: Sequence[str] = ()) -> np.ndarray:
        """Each row's group as the model spells it, or `NO_GROUP`."""
        if table is None or not self.grouping.is_in(table):
            raise InputError(
                f"This model has a threshold for each group of {self.grouping.attribute}, so it needs a --manifest "
                f"with {self.grouping.title}. Leave a cell empty where the group is unknown."
            )
        groups, learned = self.grouping.read(table, unknown), {group_key(name): name for name in self.groups}
        names = [learned.get(group_key(name), NO_GROUP) for name in groups.names]
        return np.array([*names, NO_GROUP], object)[groups.codes]

    def caution(self, names: np.ndarray) -> list[str]:
        """On the images that are in none of the groups, if there are any."""
        count = np.count_nonzero(names == NO_GROUP)
        text = f"Images whose group of {self.grouping.title} is unknown or new, and which get the lowest threshold"
        return [f"{text}: {count:,} of {len(names):,}."] * bool(count)
