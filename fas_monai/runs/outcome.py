"""What a model's positive label stands for. The name of the disease is never assumed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fas_monai.core.text import as_text, either
from fas_monai.runs.record import Label, RunRecord
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.tasks import TASKS


def label_of(manifest: Manifest) -> Label:
    view = manifest.task.main_view
    column, labels = manifest.table.column(view.label), manifest.targets[:, view.output]
    values = [sorted({as_text(cell).casefold() for cell in column[labels == label]}) for label in (0, 1)]
    return Label(column=str(column.name), positive=list(manifest.layout.positive) or values[1], negative=values[0])


@dataclass(frozen=True)
class Outcome:
    """`finding` has the disease's `name`, `code` and `scheme`, if a user gave them.

    `several` is what a model without a referral predicts, classes or findings, and `positive` then has their names.
    `refer` are the findings of `--refer`.
    """

    finding: dict[str, Any] | None
    column: str
    positive: Sequence[str]
    is_graded: bool
    several: str = ""
    refer: Sequence[str] = ()

    @classmethod
    def of(cls, record: RunRecord) -> "Outcome":
        settings = record.settings
        refer, column = settings.get("refer", ()), settings["label_column"] or "label"
        if not TASKS[settings["task"]].has_referral:
            return cls(settings["finding"], column, settings["levels"], False, settings["task"], refer)
        label = record.label or Label(column=column, positive=settings["positive"])
        positive = label.positive or ["1"]
        lowest_is_mild = all(value.isdigit() and int(value) > 1 for value in positive)
        several = len(positive) > 1 or lowest_is_mild if label.negative is None else len(label.negative) > 1
        is_graded = bool(settings["positive"]) and several if label.graded is None else label.graded
        return cls(settings["finding"], label.column, positive, is_graded, refer=refer)

    @property
    def rule(self) -> str:
        if self.several:
            return either(self.refer) if self.refer else f"the {self.several} {', '.join(self.positive)}"
        return ", or ".join([f"{self.column} {either(self.positive)}", *self.refer])

    @property
    def rules_out_finding(self) -> bool:
        """Whether the decision says that the finding is present or absent, with no milder grade or other finding."""
        return self.finding is not None and not (self.is_graded or self.refer)

    @property
    def title(self) -> str:
        if self.finding is None or self.several:
            return self.rule
        return self.finding["name"] if self.rules_out_finding else f"{self.finding['name']} of {self.rule}"

    @property
    def sentence(self) -> str:
        if self.several:
            refers = f" It refers for {self.rule}." * bool(self.refer)
            return f"The model learned to detect the {self.several} {', '.join(self.positive)}.{refers}"
        milder = " A negative result does not rule out the other grades." * self.is_graded
        further = f" It also refers for {either(self.refer)}." if self.refer else ""
        label = f"whose label '{self.column}' is {either(self.positive)}"
        return f"The model learned to detect images {label}.{milder}{further}"
