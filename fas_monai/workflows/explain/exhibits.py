"""Which images an explanation shows: each group's worst errors, and examples of what a cause blames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from fas_monai.audit.subsets import Subset
from fas_monai.audit.wording import count
from fas_monai.stats.metrics import GRADABLE
from fas_monai.tables.attributes import Attribute
from fas_monai.workflows.explain.diagnosis import Diagnosis
from fas_monai.workflows.explain.evidence import CauseTest, Evidence, Question
from fas_monai.workflows.explain.weighted import CLASSES


class Sample(NamedTuple):
    """Some of the evidence's cases, under a caption."""

    caption: str
    cases: list[int]


@dataclass(frozen=True)
class Exhibit:
    """`rows` has the samples of each group, by its name."""

    title: str
    rows: dict[str, list[Sample]]

    @property
    def cases(self) -> set[int]:
        return {case for samples in self.rows.values() for sample in samples for case in sample.cases}


@dataclass(frozen=True)
class Picture:
    """One case's file name, and JPEG data URLs of its image and, by their captions, of its maps.

    Of a volume, `scan` says which B-scan the image is. A file that cannot be decoded has no image.
    """

    name: str
    image: str
    scan: str
    maps: dict[str, str]


@dataclass(frozen=True)
class Curator:
    """A sample has at most `size` images, of different patients."""

    evidence: Evidence
    finding: str
    size: int

    def _first(self, cases: np.ndarray, order: np.ndarray) -> list[int]:
        cases = cases[np.argsort(order, kind="stable")]
        return cases[~pd.Index(self.evidence.cases.patient[cases]).duplicated()][: self.size].tolist()

    def _typical(self, cases: np.ndarray, values: np.ndarray) -> list[int]:
        """Those nearest to the median, so that nothing is picked for its effect."""
        return self._first(cases, np.abs(values[cases] - np.median(values[cases]))) if len(cases) else []

    def _of_class(self, group: Subset, label: int) -> np.ndarray:
        return group.ranked[self.evidence.cases.label[group.ranked] == label]

    def _with(self, label: int) -> str:
        return f"{'with' if label else 'without'} {self.finding}"

    def _errors(self, group: Subset) -> Iterator[Sample]:
        evidence = self.evidence
        margin = evidence.on_logit_scale(evidence.score) - evidence.on_logit_scale(evidence.threshold)
        for label, kind in ((1, "Missed"), (0, "False alarms")):
            cases = self._of_class(group, label)
            wrong = cases[(evidence.score >= evidence.threshold)[cases] != label]
            caption = f"{kind}: {len(wrong):,} of {len(cases):,} {self._with(label)}"
            yield Sample(caption, self._first(wrong, -np.abs(margin[wrong])))

    def errors(self, attribute: str, groups: Sequence[Subset]) -> Exhibit:
        rows = {group.name: list(self._errors(group)) for group in groups}
        return Exhibit(f"The most confident errors, by {attribute}", rows)

    def _levels(self, question: Question, factor: Attribute) -> Exhibit | None:
        """The level that the worse group has most in excess of the better one, and the level that it most lacks."""
        groups, levels = (question.pair.lower, question.pair.higher), len(factor.names)

        def shares(group: Subset, label: int) -> np.ndarray:
            codes = factor.codes[self._of_class(group, label)]
            return np.bincount(codes + 1, minlength=levels + 1)[1:] / max(len(codes), 1)

        excess = {label: shares(groups[0], label) - shares(groups[1], label) for label in CLASSES[question.metric]}
        label = max(excess, key=lambda label: np.abs(excess[label]).sum())
        rows: dict[str, list[Sample]] = {group.name: [] for group in groups}
        for level in dict.fromkeys((int(excess[label].argmax()), int(excess[label].argmin()))):
            for group in groups:
                cases = self._of_class(group, label)
                caption = f"{factor.name} {factor.names[level]}: {shares(group, label)[level]:.0%} of them"
                rows[group.name].append(
                    Sample(caption, self._typical(cases[factor.codes[cases] == level], self.evidence.score))
                )
        return Exhibit(f"Typical images {self._with(label)}, where the groups differ most in {factor.name}", rows)

    def _quality(self, question: Question, quality: np.ndarray) -> Exhibit:
        """Of the negative images, as in the test of this cause."""
        rows = {}
        for group in (question.pair.lower, question.pair.higher):
            cases = self._of_class(group, 0)
            poorest, typical = self._first(cases, quality[cases]), self._typical(cases, quality)
            rows[group.name] = [Sample("The poorest", poorest), Sample("Of typical quality", typical)]
        return Exhibit(f"The quality of the images {self._with(0)}", rows)

    def _ungradable(self, question: Question) -> Exhibit:
        rows = {}
        for group in (question.pair.lower, question.pair.higher):
            cases = np.setdiff1d(group.rows, group.ranked)
            caption = f"Without a result: {len(cases):,} of {count(group.n, 'image')}"
            gradable = Sample("With a result", self._typical(group.ranked, self.evidence.score))
            rows[group.name] = [Sample(caption, self._first(cases, cases)), gradable]
        return Exhibit("Images that got no result", rows)

    def _factor(self, name: str) -> Attribute | None:
        """A column of `--by`, or one of the manifest's that was tried as a shortcut."""
        if factor := next((factor for factor in self.evidence.factors if factor.name == name), None):
            return factor
        if not (cohort := self.evidence.cohort) or not (column := cohort.columns.get(name)):
            return None
        rows = np.flatnonzero(cohort.case >= 0)
        return Attribute(column.codes[rows[np.argsort(cohort.case[rows])]], column.names, column.name)

    def _of_cause(self, question: Question, test: CauseTest) -> Exhibit | None:
        if question.metric == GRADABLE:
            return self._ungradable(question)
        if test.factor:
            return self._levels(question, factor) if (factor := self._factor(test.factor)) else None
        if test.cause != "image quality":
            return None
        quality = self.evidence.quality
        return self._ungradable(question) if quality is None else self._quality(question, quality)

    def of_causes(self, diagnosis: Diagnosis) -> list[Exhibit]:
        """For each cause that fits, and that can be seen in images."""
        return list(filter(None, (self._of_cause(diagnosis.question, test) for test in diagnosis.causes)))
