"""What a model's positive label stands for. The name of the disease is never assumed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fas_monai.data.manifest import Manifest
from fas_monai.stats.groups import as_text
from fas_monai.tasks import TASKS

_SEVERITY = re.compile(r"refer|threat|moderate|severe|prolif|advanced|grade|stage|worse|more than|significant", re.I)


def label_of(manifest: Manifest) -> dict[str, Any]:
    """For a run's record: the label's column, and the values that it has in each class."""
    column = manifest.table.column(manifest.task.views[0].label)
    values = [sorted({as_text(cell).casefold() for cell in column[manifest.labels == label]}) for label in (0, 1)]
    return {"column": str(column.name), "positive": list(manifest.layout.positive) or values[1], "negative": values[0]}


def _either(values: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(values[:-1]), values[-1]]))


@dataclass(frozen=True)
class Outcome:
    """`finding` has the disease's `name`, `code` and `scheme`, if a user gave them.

    `several` is what a model without a referral predicts, classes or findings, and `positive` then has their names.
    """

    finding: dict[str, Any] | None
    column: str
    positive: Sequence[str]
    is_graded: bool
    several: str = ""

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Outcome":
        settings = record["settings"]
        if not TASKS[settings["task"]].has_referral:
            return cls(
                settings["finding"], settings["label_column"] or "label", settings["levels"], False, settings["task"]
            )
        label = record.get("label") or {"column": settings["label_column"] or "label", "positive": settings["positive"]}
        positive = label["positive"] or ["1"]
        lowest_is_mild = all(value.isdigit() and int(value) > 1 for value in positive)
        several = len(label["negative"]) > 1 if "negative" in label else len(positive) > 1 or lowest_is_mild
        is_graded = label.get("graded", bool(settings["positive"]) and several)  # An adapted run states it.
        return cls(settings["finding"], label["column"], positive, is_graded)

    @property
    def rule(self) -> str:
        if self.several:
            return f"the {self.several} {', '.join(self.positive)}"
        return f"{self.column} {_either(self.positive)}"

    @property
    def rules_out_finding(self) -> bool:
        """Whether a negative image lacks the finding. Where milder grades count as negative, it need not."""
        return self.finding is not None and (not self.is_graded or bool(_SEVERITY.search(self.finding["name"])))

    @property
    def title(self) -> str:
        if self.finding is None or self.several:
            return self.rule
        return self.finding["name"] if self.rules_out_finding else f"{self.finding['name']} of {self.rule}"

    @property
    def sentence(self) -> str:
        if self.several:
            return f"The model learned to detect {self.rule}."
        milder = " A negative result does not rule out the other grades." * self.is_graded
        return f"The model learned to detect images whose label '{self.column}' is {_either(self.positive)}.{milder}"
