"""An explanation's first screen: the gravest gaps, the likeliest cause of each, and what to try."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fas_monai.audit.gaps import Gap
from fas_monai.audit.subsets import Breakdown, Measured
from fas_monai.audit.verdict import clearest_first, gap_found, how_good
from fas_monai.audit.wording import FOR_WHOM, WHAT_NEXT, Conclusion, brief, count
from fas_monai.workflows.explain.advice import Remark
from fas_monai.workflows.explain.diagnosis import Diagnosis
from fas_monai.workflows.explain.evidence import Cause, Question
from fas_monai.workflows.explain.remedies import Remedies

MEANINGS: dict[Cause, str] = {
    "case mix": "the groups' patients differ in something that makes cases harder",
    "image quality": "the worse group has poorer images",
    "shifted scores": "one group's scores run higher throughout, so one threshold does not suit both",
    "shortcut": "the model relies on something that went with the label in training",
    "too few examples": "the model saw too few of the group in training",
    "wrong labels": "the group's labels are more often wrong",
    "chance": "the test patients happened to differ",
}
_WHY = "For whom is it worse, and why?"
_MOST_GAPS = 2


def gap_of(question: Question) -> Gap:
    return Gap(Breakdown(question.attribute, [], []), question.metric, "shown", [question.pair], question.pair.bound)


def gravest_first(diagnoses: Sequence[Diagnosis]) -> list[Diagnosis]:
    """In the order of an audit's verdict."""
    gaps = [gap_of(diagnosis.question) for diagnosis in diagnoses]
    by_gap = dict(zip(map(id, gaps), diagnoses, strict=True))
    return [by_gap[id(gap)] for gap in clearest_first(gaps, ())]


def _why(diagnosis: Diagnosis) -> str:
    if not diagnosis.causes:
        return "No cause that was tested fits, so it is unexplained."
    test = diagnosis.causes[0]
    meaning = f"the groups differ in {test.factor}" if test.cause == "case mix" else MEANINGS[test.cause]
    text = f"The likeliest cause is {test.title}: {meaning}."
    if not np.isnan(test.closed.low):
        share, low, high = test.shares_of(diagnosis.question.gap).clip(0, 1)
        text += f" It explains {share:.0%} of the gap (95% CI {low:.0%} to {high:.0%})."
    return text + " The rest has other causes." * diagnosis.leaves_a_gap


def _missed(question: Question, gaps: Sequence[Gap]) -> str:
    """A lower AUC often brings missed cases, which get no explanation of their own."""
    pairs = (pair for gap in gaps if (gap.metric, gap.kind) == ("sensitivity", "shown") for pair in gap.pairs)
    groups = question.pair.lower, question.pair.higher
    is_shown = any(p.lower is groups[0] and p.higher is groups[1] and p.difference.low > 0 for p in pairs)
    lower, higher = (brief("sensitivity", group.figures["sensitivity"].estimate.value) for group in groups)
    return f" More cases are missed too: sensitivity {lower} against {higher}." * (
        is_shown and question.metric == "auc"
    )


def _steps(diagnoses: Sequence[Diagnosis], remedies: Remedies) -> Iterator[Conclusion]:
    """Each remedy once. Where the gaps call for different ones, each names its group."""
    steps: dict[str, str] = {}
    for diagnosis in diagnoses:
        causes, question = diagnosis.causes, diagnosis.question
        if causes:
            steps.setdefault(remedies.choices(causes[0], question)[0], question.worse)
        if not causes or (len(causes) == 1 and diagnosis.leaves_a_gap):
            steps.setdefault(remedies.further_tests(), question.worse)
    for step, group in steps.items():
        yield Conclusion("fact", f"For {group}:" * (len(set(steps.values())) > 1), step, heading=WHAT_NEXT)


def verdict(
    diagnoses: Sequence[Diagnosis],
    gaps: Sequence[Gap],
    others: Sequence[Remark],
    measured: Measured,
    remedies: Remedies,
) -> Iterator[Conclusion]:
    """`diagnoses` start with the gravest. `others` are the lines on what has no gap to explain."""
    yield from how_good(measured, str(remedies.options.finding))
    if not diagnoses:
        yield from (replace(remark.line, heading=FOR_WHOM) for remark in others)
        steps = [remark.step for remark in others if remark.step] or ["No gap calls for a remedy."]
        yield from (Conclusion("fact", "", step, heading=WHAT_NEXT) for step in dict.fromkeys(steps))
        return
    for diagnosis in diagnoses[:_MOST_GAPS]:
        gap = gap_found(gap_of(diagnosis.question))
        yield replace(gap, text=f"{gap.text}{_missed(diagnosis.question, gaps)} {_why(diagnosis)}", heading=_WHY)
    if more := len(diagnoses[_MOST_GAPS:]):
        yield Conclusion("fact", "", f"This page tests {count(more, 'more gap')} below.", heading=_WHY)
    yield from _steps(diagnoses[:_MOST_GAPS], remedies)
