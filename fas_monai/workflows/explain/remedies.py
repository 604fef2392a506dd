"""What to try for each cause, with commands that name the groups that were tested."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from fas_monai.audit.runs import StoredRun
from fas_monai.runs.record import RunRecord
from fas_monai.tables.pigment import PIGMENT, THIRD
from fas_monai.workflows.explain.evidence import CauseTest, Question
from fas_monai.workflows.explain.options import ExplainOptions

REGRADE = "regrade.csv"


def _as_argument(values: Sequence[str]) -> str:
    """Quote values for `monai.bundle run`, which reads one as Python if it can, and as code after $, @ or %."""
    if len(values) == 1 and re.fullmatch(r"(?!(None|True|False)$)[^\W\d][\w:+. -]*", values[0]):
        return shlex.quote(values[0])
    return shlex.quote(json.dumps([re.sub(r"^(?=[$@%])", " ", value) for value in values], ensure_ascii=False))


@dataclass(frozen=True)
class Remedies:
    """The remedy for each cause. `specs` maps each attribute's name to its spelling in a flag, such as age:40:60."""

    run: StoredRun | None
    options: ExplainOptions
    specs: Mapping[str, str]

    @cached_property
    def record(self) -> RunRecord:
        """The run's, which is empty for a table."""
        return (self.run and RunRecord.read(self.run.folder / "run.json")) or RunRecord(settings={})

    def _spec(self, attribute: str) -> str:
        return self.specs.get(attribute, attribute)

    def _is_of_pigment(self, attribute: str) -> bool:
        """A run adds those columns to its own tables, so neither a manifest nor a new patient has them."""
        columns = {part.partition(":")[0].strip() for part in self._spec(attribute).split("+")}
        return bool(columns & {PIGMENT, THIRD})

    def _naming(self, flag: str, attribute: str, quote: Callable[[Sequence[str]], str] = _as_argument) -> str:
        flags = {flag: [self._spec(attribute)], "unknown": self.options.unknown, "known": self.options.known}
        return " ".join(f"--{name} {quote(values)}" for name, values in flags.items() if values)

    def _again(self, flags: str) -> str:
        return (
            f"repeat the training command with a new `--output_dir` and `{flags}`"
            if self.run
            else f"train with `{flags}`"
        )

    def _with_fas(self, attribute: str) -> str:
        text = self._again(f"--method fas {self._naming('attribute', attribute)}")
        if self.run is None:
            return text
        table = ", and with the run's split.csv as --manifest and its images' folder as --dataset_dir"
        return f"{text} in place of its own{table * self._is_of_pigment(attribute)}"

    def _shifted(self, question: Question) -> list[str]:
        attribute, settings = question.attribute, self.record.settings
        can_adapt = self.run is None or self.run.can_be_adapted
        adapt = f"fas-monai adapt {shlex.quote(str(self.run.folder)) if self.run else 'RUN'} --manifest"
        remedies = []
        if not (self.record.balances_classes and settings["attribute"] == [self._spec(attribute)]):
            remedies.append(f"To narrow the gap under one threshold, {self._with_fas(attribute)}.")
        if settings.get("threshold_by") == self._spec(attribute):
            remedies.append("Each group has its own threshold already, which more validation cases would make surer.")
        elif settings.get("task") != "classes" and not self._is_of_pigment(attribute):
            flags = self._naming("threshold_by", attribute, lambda values: shlex.quote(",".join(values)))
            remedies.append(
                f"If the decision may use {attribute}, which some laws restrict, give each group its own threshold: "
                f"{self._again(self._naming('threshold_by', attribute))}"
                + f", or set them on new labelled patients with `{adapt} new.csv {flags} --out by_group`" * can_adapt
                + "."
            )
        if can_adapt:
            remedies.append(
                "If the groups are sites or devices, fit the model to each on its own patients: "
                f"`{adapt} site.csv --out adapted`."
            )
        return remedies or ["Each group needs a threshold of its own, which this kind of run cannot set."]

    def ensemble(self, question: Question) -> str:
        """A further sentence for a gap in AUC, or nothing. Linear heads on frozen features hardly differ by seed."""
        settings = self.record.settings
        is_linear = settings.get("frozen") and not settings.get("hidden")
        if question.metric != "auc" or is_linear or settings.get("members") or self.record.wraps_network:
            return ""
        return (
            " An ensemble tends to raise every group's AUC a little, without closing the gap, and takes three times "
            f"as long: {self._again('--members 3')}."
        )

    def _case_mix(self, test: CauseTest) -> str:
        report = f"the AUCs adjusted for {test.factor}, from explanation.csv, beside the crude ones."
        if test.may_be_a_shortcut:
            return (
                f"If {test.factor} is no sign of the disease, as a device is not, the model is at fault: "
                f"{self._with_fas(test.factor)}. Only if it is one, as severity is, report {report}"
            )
        return (
            f"If {test.factor} describes the patients or their disease, the model needs no remedy for that part of "
            f"the gap. Report {report}"
        )

    def further_tests(self) -> str:
        """For a gap that no cause fits."""
        another = "another" if self.options.by else "a"
        text = f"To test more causes, name {another} column in which the groups may differ with `--by`."
        return text + " A run's folder in place of the table allows more tests." * (self.run is None)

    def choices(self, test: CauseTest, question: Question) -> list[str]:
        """From the one to try first."""
        return {
            "case mix": [self._case_mix(test)],
            "image quality": [f"Retake the poor images of {question.worse}, and check its device and how it is used."],
            "shifted scores": self._shifted(question),
            "shortcut": [f"To make the shortcut useless, {self._with_fas(test.factor)}."],
            "too few examples": [
                f"Add images of {question.worse} to the training split, and train again.",
                self.ensemble(question).strip(),
            ],
            "wrong labels": [f"Have the images in {REGRADE} graded again, mixed with others and without their scores."],
        }[test.cause]

    def __call__(self, test: CauseTest, question: Question) -> str:
        return " ".join(filter(None, self.choices(test, question)))
