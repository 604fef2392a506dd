"""The answer for each gap in full: its likeliest cause, and all that there is to try."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fas_monai.audit.figures import cases_needed
from fas_monai.audit.findings import has_one_decision, is_reversed
from fas_monai.audit.gaps import Gap
from fas_monai.audit.subsets import Measured
from fas_monai.audit.wording import Conclusion, at_threshold, in_a_sentence, number, rounded_up, with_interval
from fas_monai.core.errors import listing
from fas_monai.workflows.explain.diagnosis import Diagnosis
from fas_monai.workflows.explain.remedies import Remedies


def on_gap(diagnosis: Diagnosis, remedies: Remedies) -> Conclusion:
    question = diagnosis.question
    low, high = (
        number(group.figures[question.metric].estimate.value) for group in (question.pair.lower, question.pair.higher)
    )
    gap = f"The {in_a_sentence(question.metric)} is {low} for {question.worse} and {high} for {question.better}."
    if is_reversed(question.pair.lower):
        gap += (
            f" The AUC of {question.worse} is surely below 0.5: first check whether its scores or labels are reversed."
        )
    if not diagnosis.causes:
        undecided = [test.title for test in diagnosis.tests if test.result == "cannot tell"]
        text = f"{gap} No cause that was tested fits."
        text += f" These are not ruled out: {', '.join(undecided)}." * bool(undecided)
        text += f" {remedies.further_tests()}"
        return Conclusion("open", f"By {question.attribute}: unexplained.", text + remedies.ensemble(question))
    first, *others = diagnosis.causes
    lead, text = f"By {question.attribute}, the likeliest cause is {first.title}", f"{gap} {first.text}"
    if first.left.low > 0:
        lead += ", and a gap remains" * diagnosis.leaves_a_gap
        text += f" It does not explain the other {with_interval(first.left)}."
    text += f" {remedies(first, question)}"
    text += f" These fit too: {', '.join(test.title for test in others)}." * bool(others)
    if all(test.closed.value < question.gap / 2 for test in diagnosis.causes):
        text += " No one cause accounts for half of the gap, so much of it may be unexplained."
    return Conclusion("shown", f"{lead}.", text)


class Remark(NamedTuple):
    """What is said in place of an explanation, and what to do about it."""

    line: Conclusion
    step: str = ""

    def __str__(self) -> str:
        return f"{self.line} {self.step}".strip()


def on_no_gap(gaps: Sequence[Gap], measured: Measured, margin: float) -> Iterator[Remark]:
    breakdown, threshold = gaps[0].breakdown, measured.model.threshold
    if len(breakdown.groups) < 2:
        yield Remark(Conclusion("fact", f"By {breakdown.name}: nothing to compare.", "It has fewer than two groups."))
    elif len(with_auc := breakdown.having("auc")) < 2:
        return
    elif threshold is not None and has_one_decision(measured):
        text = f"No gap in AUC is shown, but {at_threshold(threshold)} gives all one decision."
        line = Conclusion("open", f"By {breakdown.name}: the error rates cannot be compared.", text)
        yield Remark(line, "Pass another `--threshold`.")
    elif all(gap.kind == "bounded" for gap in gaps):
        text = f"There is none larger than {rounded_up(max(gap.bound for gap in gaps))}."
        yield Remark(Conclusion("bounded", f"By {breakdown.name}: no gap to explain.", text))
    else:
        smallest = min(with_auc, key=lambda group: group.positives)
        needed = cases_needed(smallest, measured.everyone, margin)
        which = "other " * (len(with_auc) < len(breakdown.groups))
        text = (
            f"The audit cannot tell the differences between the {which}groups from noise, which is no evidence that "
            f"there are none. An AUC {margin:g} below everyone's takes about {needed:,} positive cases to see, and "
            f"{smallest.name} has {smallest.positives:,}."
        )
        line = Conclusion("open", f"By {breakdown.name}: chance is not ruled out.", text)
        yield Remark(line, "Add test cases, or train with `--folds 5`, which tests every patient once.")


def on_lacking(gaps: Sequence[Gap]) -> Iterator[Remark]:
    breakdown = gaps[0].breakdown
    if lacking := [f"{group.name} has no {group.lacks} cases" for group in breakdown.groups if group.lacks]:
        text = f"An AUC needs both classes, and {listing(lacking)}."
        line = Conclusion("open", f"By {breakdown.name}: not every group can be judged.", text)
        yield Remark(line, "Add the cases that the test lacks.")


def on_reversed(measured: Measured) -> Remark | None:
    """Scores that run backwards in every group would make the best group look the worst."""
    groups = [group for breakdown in measured.breakdowns for group in breakdown.groups]
    if not is_reversed(measured.everyone) or any(group.figures["auc"].estimate.low > 0.5 for group in groups):
        return None
    auc = with_interval(measured.everyone.figures["auc"].estimate)
    text = f"The AUC is {auc}, and a higher score must mean the positive class."
    step = "Check `--score`, `--label` and `--positive`. If they are right, the model fails for everyone."
    return Remark(Conclusion("open", "No gap is explained, since the scores seem reversed.", text), step)


def on_the_rest(
    found: Sequence[tuple[Sequence[Gap], Sequence[Diagnosis]]], measured: Measured, margin: float
) -> Iterator[Remark]:
    """The groups and attributes without a gap to explain. `found` has each attribute's gaps and diagnoses."""
    for gaps, diagnoses in found:
        yield from on_lacking(gaps)
        yield from [] if diagnoses else on_no_gap(gaps, measured, margin)
