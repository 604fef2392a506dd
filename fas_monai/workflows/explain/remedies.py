"""What to try for each cause, with commands that name the groups that were tested."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fas_monai.audit.options import Options
from fas_monai.audit.runs import StoredRun
from fas_monai.workflows.explain.evidence import CauseTest, Question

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
    options: Options
    specs: Mapping[str, str]

    def _train(self, method: str, attribute: str) -> str:
        flags = {"attribute": [self.specs.get(attribute, attribute)]}
        flags |= {"unknown": self.options.unknown, "known": self.options.known}
        words = "".join(f" --{flag} {_as_argument(values)}" for flag, values in flags.items() if values)
        if self.run is None:
            return f"train with `--method {method}{words}`"
        return (
            f"repeat the training command with a new --output_dir, and `--method {method}{words}` in place of its own"
        )

    def _shifted(self, question: Question) -> str:
        balance = f"For one model that serves all, {self._train('balance', question.attribute)}."
        if self.run and not self.run.can_be_adapted:
            return balance
        model = shlex.quote(str(self.run.folder)) if self.run else "RUN"
        return (
            "If the groups are sites or devices, fit the model to each on its own patients: "
            f"`fas-monai adapt {model} --manifest site.csv --out adapted`. {balance}"
        )

    def _case_mix(self, test: CauseTest) -> str:
        report = "the AUCs at one mix, which are in explanation.csv, beside the plain ones."
        if test.may_be_a_shortcut:
            return (
                f"If {test.factor} is no sign of the disease, as a device is not, the model is at fault: "
                f"{self._train('fas', test.factor)}. Only if it is one, as severity is, report {report}"
            )
        return (
            f"If {test.factor} describes the patients or their disease, the model needs no remedy for this part. "
            f"Report {report}"
        )

    def __call__(self, test: CauseTest, question: Question) -> str:
        return {
            "case mix": self._case_mix(test),
            "image quality": f"Retake the poor images of {question.worse}, and check its device and how it is used.",
            "shifted scores": self._shifted(question),
            "shortcut": f"To make it useless, {self._train('fas', test.factor)}.",
            "too few examples": f"Add images of {question.worse} to the training split, and train again.",
            "wrong labels": f"Have the images in {REGRADE} graded again, mixed with others and without their scores.",
        }[test.cause]
