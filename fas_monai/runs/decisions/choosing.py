"""Chooses a model's thresholds and cut points on the validation split, by the unit that decides."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from fas_monai.core.errors import InputError
from fas_monai.runs.decisions.rule import DecisionRule
from fas_monai.stats.floor import Floor, sensitivity_floor
from fas_monai.stats.groups import Groups
from fas_monai.stats.roc import at_least, observed
from fas_monai.tables.tasks import Task
from fas_monai.tables.units import Units


def between_scores(probabilities: np.ndarray, edge: float) -> float:
    """A threshold that decides as `edge` does, halfway between two scores so that rounding flips no decision."""
    below = probabilities[probabilities < edge].max(initial=0.0)
    return float((below + probabilities[probabilities >= edge].min(initial=1.0)) / 2)


def choose_threshold(
    probabilities: np.ndarray, labels: np.ndarray, specificity: float | None, sensitivity: float | None
) -> float:
    """The threshold that just meets the target."""
    curve = observed(probabilities, labels, np.arange(len(labels)))
    if sensitivity:
        edge = curve.ranking.positive_scores[-at_least(sensitivity, curve.positives[0])]
    else:
        edge = curve.threshold_at(specificity or 0.9)[0]
    return between_scores(probabilities, edge)


def _passed_by(count: int, probabilities: np.ndarray) -> float:
    """The threshold at which this many cases are positive, or fewer if there is a tie."""
    highest_below = np.sort(probabilities)[-count - 1] if count < len(probabilities) else -np.inf
    return between_scores(probabilities, np.nextafter(highest_below, np.inf))


def cut_point(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Cut points that predict "this grade or more" at its prevalence. At 0.5, a rare grade is hardly ever predicted."""
    known = ~np.isnan(probabilities + labels)
    return _passed_by(int(labels[known].sum()), probabilities[known])


@dataclass(frozen=True)
class RuleChooser:
    """`targets`, `units` and `groups` are of the rows that `source` names. One of the three aims is set.

    The methods take probabilities for those rows, which are NaN for an image without a result.
    """

    task: Task
    targets: np.ndarray
    units: Units
    groups: Groups
    specificity: float | None
    sensitivity: float | None
    floor: float | None
    source: str = "the val split"

    def _gradable(self, scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score and the label of each unit that has both."""
        units = self.units.take(labelled := ~np.isnan(labels))
        scores, labels = units.scores(scores[labelled]), units.labels(labels[labelled])
        return scores[~np.isnan(scores)], labels[~np.isnan(scores)]

    def floor_of(self, scores: np.ndarray, labels: np.ndarray) -> Floor:
        assert self.floor
        units = self.units.take(labelled := ~np.isnan(labels))
        groups = replace(self.groups, codes=units.groups(self.groups.codes[labelled]))
        scores, labels = units.scores(scores[labelled]), units.labels(labels[labelled])
        return sensitivity_floor(scores, labels, units.patients(), groups, self.floor)

    def check(self, is_gradable: np.ndarray) -> None:
        """Refuse before training a split on which the referral's thresholds could not be chosen."""
        scores, task = np.where(is_gradable, 0.5, np.nan), self.task
        for output in task.findings_referred or [task.main_view.output]:
            if len(set(self._gradable(scores, self.targets[:, output])[1])) < 2:
                which = f" of {task.output_names[output]}" * bool(task.refer)
                raise InputError(
                    f"By {self.units.unit}, {self.source} lacks a gradable positive or negative case{which}."
                )
        if self.floor and (bound := self.floor_of(scores, task.labels(self.targets)).pooled).threshold is None:
            raise InputError(
                f"--sensitivity_floor {self.floor} needs {bound.needed} positive patients in {self.source}, "
                f"which has {bound.patients}{bound.why_more}. Enlarge it, or pass --sensitivity."
            )

    def threshold_of(self, name: str, scores: np.ndarray, labels: np.ndarray) -> tuple[float, list[str]]:
        """The threshold at which one score meets the aim, and any cautions."""
        of_units, classes = self._gradable(scores, labels)
        if len(set(classes)) < 2:
            return 0.5, [
                f"A class of {name} is missing from {self.source}, so its probability is not calibrated "
                "and its threshold is 0.5."
            ]
        if not self.floor:
            return choose_threshold(of_units, classes, self.specificity, self.sensitivity), []
        floor = self.floor_of(scores, labels)
        too_few = floor.too_few if floor.threshold is not None else {"everyone": floor.pooled}
        cautions = [
            f"The floor on the sensitivity for {name} is not promised for {group}: that needs {bound.needed} positive "
            f"patients in {self.source}, which has {bound.patients}{bound.why_more}."
            for group, bound in too_few.items()
        ]
        edge = of_units[classes == 1].min() if floor.threshold is None else floor.threshold
        return between_scores(of_units, edge), cautions

    def _within_specificity(self, rule: DecisionRule, probabilities: np.ndarray) -> DecisionRule:
        """Raise the outputs' limits if together they would refer too many healthy cases.

        Each output may then refer the same number of those, which is the highest that meets the aim.
        """
        labels, outputs = self.task.labels(self.targets), np.flatnonzero(np.isfinite(rule.limits))
        scored = [self._gradable(probabilities[:, output], labels) for output in outputs]
        healthy = np.transpose([scores[classes == 0] for scores, classes in scored])
        allowed = len(healthy) - at_least(self.specificity or 0.9, len(healthy))
        lowest = np.zeros(self.task.outputs)
        for count in range(allowed, -1, -1):
            lowest[outputs] = [_passed_by(count, scores) for scores in healthy.T]
            if (healthy >= np.maximum(lowest, rule.limits)[outputs]).any(axis=1).sum() <= allowed:
                break
        thresholds, cut_points = (
            np.maximum(rule.thresholds, lowest),
            np.maximum(rule.cut_points, lowest[: len(rule.cut_points)]),
        )
        return replace(rule, thresholds=tuple(thresholds.tolist()), cut_points=tuple(cut_points.tolist()))

    def as_a_whole(self, rule: DecisionRule, probabilities: np.ndarray) -> DecisionRule:
        """Move the main threshold so that the whole rule meets the aim, with what the other outputs refer."""
        task, main = self.task, self.task.main_view.output
        labels, alone = task.labels(self.targets), rule.threshold
        if len(set(self._gradable(probabilities[:, main], labels)[1])) < 2:
            return rule
        if not (self.sensitivity or self.floor):
            rule = self._within_specificity(rule, probabilities)
        thresholds = list(rule.thresholds)
        thresholds[main] = np.inf
        others = replace(rule, thresholds=tuple(thresholds))
        scores = np.where(others.decide(probabilities) == 1, 1.0, probabilities[:, main])
        threshold, _ = self.threshold_of("", scores, labels)
        # A floor takes no credit for outputs that were tuned on the same cases. Nor may a common finding of --refer
        # use up the aim, and leave the main one undetected.
        if self.floor or (self.sensitivity and task.refer):
            threshold = min(threshold, alone)
        thresholds[main] = min(threshold, float(others.limits[main]))
        return replace(rule, thresholds=tuple(thresholds))

    def choose(
        self, probabilities: np.ndarray, old: DecisionRule | None = None, kept: Collection[int] = ()
    ) -> tuple[DecisionRule, dict[int, list[str]]]:
        """The rule, and any cautions for each output. The outputs in `kept` stay as they are in the `old` rule."""
        task, thresholds, cut_points, cautions = self.task, [], [], {}
        for output, (name, scores, labels) in enumerate(
            zip(task.output_names, probabilities.T, self.targets.T, strict=True)
        ):
            keeps = old if output in kept else None
            threshold, cautions[output] = (
                (keeps.thresholds[output], []) if keeps else self.threshold_of(name, scores, labels)
            )
            thresholds.append(threshold)
            if output < task.ordered_outputs:
                cut_points.append(keeps.cut_points[output] if keeps else cut_point(scores, labels))
        rule = DecisionRule(task, tuple(thresholds), tuple(cut_points), self.units.fields)
        return self.as_a_whole(rule, probabilities) if task.is_compound else rule, cautions
