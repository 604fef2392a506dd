"""Which gaps call for an explanation, and the order of the causes that fit each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fas_monai.audit.gaps import Gap, Pair
from fas_monai.audit.wording import with_interval
from fas_monai.stats.metrics import GRADABLE
from fas_monai.workflows.explain.evidence import SMALLEST_SHARE, CauseTest, Evidence, Question
from fas_monai.workflows.explain.factors import determines_label
from fas_monai.workflows.explain.last_layer import LastLayer
from fas_monai.workflows.explain.mixes import case_mix, image_quality
from fas_monai.workflows.explain.shift import shifted_scores
from fas_monai.workflows.explain.weighted import difference, metric_of

_MOST_GROUPS = 3
_ORDER = ("fits", "cannot tell", "does not fit", "not tested")


@dataclass(frozen=True)
class Diagnosis:
    """The tests of one gap, with the likeliest cause first."""

    question: Question
    tests: list[CauseTest]

    @property
    def causes(self) -> list[CauseTest]:
        return [test for test in self.tests if test.result == "fits"]

    @property
    def leaves_a_gap(self) -> bool:
        """Whether the likeliest cause surely leaves a part of the gap that matters."""
        left = self.causes[0].left
        return bool(left.low > 0 and left.value >= SMALLEST_SHARE * self.question.gap)


def _significant_pairs(gap: Gap) -> list[Pair]:
    """For each group that is significantly worse than another, the pair with the clearest gap."""
    clearest: dict[str, Pair] = {}
    for pair in gap.pairs if gap.kind == "shown" else []:
        if pair.difference.low > 0:
            clearest.setdefault(pair.lower.name, pair)
    return list(clearest.values())


def _cause_tests(evidence: Evidence, question: Question, layer: LastLayer | None) -> Iterator[CauseTest]:
    yield CauseTest("chance", "does not fit", f"The audit finds a gap of {with_interval(question.pair.difference)}.")
    if question.metric == GRADABLE:
        yield CauseTest(
            "image quality", "fits", "The gap is in the images themselves, before any is scored.", weight=1.0
        )
        return
    yield from case_mix(evidence, question)
    yield image_quality(evidence, question)
    yield shifted_scores(evidence, question)
    if layer is None:
        for cause in ("shortcut", "too few examples", "wrong labels"):
            yield CauseTest(cause, "not tested", "It needs the network's features, and so a run's folder.")
        return
    yield from layer.shortcuts(question)
    yield layer.too_few_examples(question)
    yield layer.wrong_labels(question)


def _against_shortcuts(mix: CauseTest, tests: Sequence[CauseTest], evidence: Evidence) -> CauseTest:
    """Revise a case-mix result by the shortcut tests, since adjusting for a shortcut's column closes a gap too."""
    results = {test.result for test in tests if test.cause == "shortcut" and test.factor in ("", mix.factor)}
    if "fits" in results:
        text = f"{mix.text} The model uses that column as a shortcut, so this does not excuse it."
        return replace(mix, result="does not fit", text=text)
    factor = next(factor for factor in evidence.factors if factor.name == mix.factor)
    if results <= {"does not fit"} or determines_label(factor, evidence.cases.label):
        return mix
    why = "The test for one cannot tell" if "cannot tell" in results else "Telling them apart needs the training images"
    text = f"{mix.text} A model that used {mix.factor} as a shortcut would look the same. {why}."
    return replace(mix, text=text, may_be_a_shortcut=True)


def _diagnose(evidence: Evidence, question: Question, layer: LastLayer | None) -> Diagnosis:
    if question.metric != GRADABLE:
        score, label = evidence.score, evidence.cases.label
        worse, better = (metric_of(question.metric, score, label, rows, evidence.threshold) for rows in question.rows)
        question = replace(question, draws=evidence.resample(difference(better, worse)))
    tests = list(_cause_tests(evidence, question, layer))
    tests = [
        _against_shortcuts(test, tests, evidence) if (test.cause, test.result) == ("case mix", "fits") else test
        for test in tests
    ]
    tests.sort(key=lambda test: (_ORDER.index(test.result), -test.weight * (test.result == "fits")))
    return Diagnosis(question, tests)


def diagnose(evidence: Evidence, gaps: Sequence[Gap], layer: LastLayer | None) -> list[Diagnosis]:
    """Diagnose one attribute's gaps. The result is empty if none of them is significant."""
    by_metric, attribute = {gap.metric: gap for gap in gaps}, gaps[0].breakdown.name
    diagnoses = [
        _diagnose(evidence, Question(attribute, "auc", pair), layer)
        for pair in _significant_pairs(by_metric["auc"])[:_MOST_GROUPS]
    ]
    lower_auc = {(p.lower.name, p.higher.name) for p in by_metric["auc"].pairs if diagnoses and p.difference.low > 0}
    decisions = [
        Question(attribute, name, pair)
        for name in ("sensitivity", "specificity")
        for pair in _significant_pairs(by_metric[name])
    ]
    decisions.sort(key=lambda question: -question.pair.difference.low)
    # A lower AUC brings more errors with it, which need no explanation of their own unless the scores are shifted.
    # Then the clearest gap that no lower AUC accounts for is explained in their place.
    apart = [question for question in decisions if (question.worse, question.better) not in lower_auc]
    for question in decisions[:1] + apart[:1]:
        diagnosis = _diagnose(evidence, question, layer)
        is_shifted = any(test.cause == "shifted scores" for test in diagnosis.causes)
        if is_shifted or (question.worse, question.better) not in lower_auc:
            diagnoses.append(diagnosis)
            break
    if GRADABLE in by_metric:
        diagnoses += [
            _diagnose(evidence, Question(attribute, GRADABLE, p), None)
            for p in _significant_pairs(by_metric[GRADABLE])[:1]
        ]
    return diagnoses
