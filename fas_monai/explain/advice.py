"""The lines that open an explanation: each gap's likeliest cause, and what to try next."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from fas_monai.audit.figures import cases_needed
from fas_monai.audit.gaps import Gap
from fas_monai.audit.subsets import Subset
from fas_monai.audit.wording import Finding, in_a_sentence, number, rounded_up
from fas_monai.explain.diagnosis import Diagnosis
from fas_monai.explain.evidence import Answer

REGRADE = "regrade.csv"


def remedy(answer: Answer, diagnosis: Diagnosis, run: Path | None) -> str:
    question, model = diagnosis.question, shlex.quote(str(run)) if run else "RUN"
    train = "repeat the training command with a new --output_dir and" if run else "train with"
    return {
        "case mix": "The model needs no remedy for this part. Report the AUCs at one mix, which are in "
        "explanation.csv, beside the plain ones.",
        "image quality": f"Retake the poor images of {question.worse}, and check its camera and how it is used.",
        "shifted scores": "If the groups are sites or cameras, fit the model to each on its own patients: "
        f"`fas-monai adapt {model} --manifest site.csv --out adapted`. For one model that serves all, {train} "
        f"`--method balance --attribute {shlex.quote(question.attribute)}`.",
        "shortcut": f"To make it useless, {train} `--method fas --attribute {shlex.quote(answer.factor)}`.",
        "too few examples": f"Add images of {question.worse} to the training split, and train again.",
        "wrong labels": f"Have the images in {REGRADE} graded again, mixed with others and without their scores.",
    }[answer.cause]


def on_gap(diagnosis: Diagnosis, run: Path | None) -> Finding:
    question = diagnosis.question
    low, high = (
        number(own.figures[question.metric].estimate.value) for own in (question.pair.lower, question.pair.higher)
    )
    gap = f"The {in_a_sentence(question.metric)} is {low} for {question.worse} and {high} for {question.better}."
    if not diagnosis.causes:
        lacking = {answer.cause for answer in diagnosis.answers if answer.result == "not tested"}
        undecided = [answer.title for answer in diagnosis.answers if answer.result == "cannot tell"]
        text = f"{gap} No cause that was tested fits."
        text += f" These are not ruled out: {', '.join(undecided)}." * bool(undecided)
        text += (
            f" Name {'a' if 'case mix' in lacking else 'another'} column in which the groups may differ with `--by`."
        )
        text += " A run's folder in place of the table allows more tests." * (run is None)
        return Finding("open", f"By {question.attribute}: unexplained.", text)
    first, *others = diagnosis.causes
    text = f"{gap} {first.text} {remedy(first, diagnosis, run)}"
    text += f" These fit too: {', '.join(answer.title for answer in others)}." * bool(others)
    if all(answer.closed.value < question.gap / 2 for answer in diagnosis.causes):
        text += " No one cause accounts for half of the gap, so much of it may be unexplained."
    return Finding("shown", f"By {question.attribute}, the likeliest cause is {first.title}.", text)


def on_no_gap(gaps: Sequence[Gap], everyone: Subset, margin: float) -> Finding:
    breakdown = gaps[0].breakdown
    if len(breakdown.groups) < 2:
        return Finding("fact", f"By {breakdown.name}: nothing to compare.", "It has fewer than two groups.")
    if all(gap.kind == "bounded" for gap in gaps):
        text = f"There is none larger than {rounded_up(max(gap.bound for gap in gaps))}."
        return Finding("bounded", f"By {breakdown.name}: no gap to explain.", text)
    smallest = min(breakdown.groups, key=lambda group: group.positives)
    text = (
        "The audit cannot tell the differences between the groups from noise, which is no evidence that there are "
        f"none. An AUC {margin:g} below everyone's takes about {cases_needed(smallest, everyone, margin):,} positive "
        f"cases to see, and {smallest.name} has {smallest.positives:,}. Add test cases, or train with `--folds 5`, "
        "which tests every row."
    )
    return Finding("open", f"By {breakdown.name}, the likeliest cause is chance.", text)


def opening(
    found: Sequence[tuple[Sequence[Gap], Sequence[Diagnosis]]], everyone: Subset, margin: float, run: Path | None
) -> Iterator[Finding]:
    """`found` has each attribute's gaps and diagnoses. The attributes that have a gap come first."""
    yield from (on_gap(diagnosis, run) for _, diagnoses in found for diagnosis in diagnoses)
    yield from (on_no_gap(gaps, everyone, margin) for gaps, diagnoses in found if not diagnoses)
