"""Chooses each group's thresholds for `--threshold_by`, as `RuleChooser` does everyone's."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fas_monai.core.errors import InputError, listing
from fas_monai.runs.decisions.choosing import RuleChooser, between_scores, cut_point
from fas_monai.runs.decisions.rule import DecisionRule
from fas_monai.runs.group_thresholds import NO_GROUP, Grouping, GroupThresholds
from fas_monai.stats.floor import patients_needed
from fas_monai.stats.groups import Groups
from fas_monai.stats.intervals import FEWEST_PATIENTS
from fas_monai.stats.power import patients_by_class
from fas_monai.tables.attributes import compact
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.reading import NONE


def _patients(chooser: RuleChooser, scores: np.ndarray, labels: np.ndarray) -> tuple[int, int]:
    """The numbers of patients with a gradable negative case, and with a positive one."""
    if not (labelled := ~np.isnan(labels)).any():
        return 0, 0
    units = chooser.units.take(labelled)
    gradable = ~np.isnan(units.scores(scores[labelled]))
    return patients_by_class(units.labels(labels[labelled])[gradable], units.patients()[gradable])


def _shortfall(chooser: RuleChooser, scores: np.ndarray, labels: np.ndarray) -> str:
    """Why these cases are too few for a threshold of their own, or an empty string if they are enough.

    A floor needs as many positive patients as can show it. A target needs as many, of the class that it counts, as
    the audit needs to judge a metric.
    """
    negative, positive = _patients(chooser, scores, labels)
    if not chooser.floor:
        kind, found = ("positive", positive) if chooser.sensitivity else ("negative", negative)
        if found < FEWEST_PATIENTS:
            return f"{found:,} of the {FEWEST_PATIENTS} {kind} patients that are needed"
    elif not positive:
        return f"0 of the {patients_needed(chooser.floor):,} positive patients that are needed"
    elif (bound := chooser.floor_of(scores, labels).pooled).threshold is None:
        return f"{bound.patients:,} of the {bound.needed:,} positive patients that are needed{bound.why_more}"
    return "" if negative and positive else f"no {'positive' if negative else 'negative'} patient"


def _rule_of_group(
    chooser: RuleChooser, probabilities: np.ndarray, pooled: DecisionRule, kept: Collection[int]
) -> tuple[DecisionRule | None, dict[int, str]]:
    """The rule for the chooser's rows, or None if it is the pooled one, and the shortfall of each output with one."""
    task, main = chooser.task, chooser.task.main_view.output
    columns = dict(enumerate(zip(probabilities.T, chooser.targets.T, strict=True)))
    columns = {output: column for output, column in columns.items() if output not in kept}
    short = {output: why for output, column in columns.items() if (why := _shortfall(chooser, *column))}
    if task.has_referral:
        if why := short.get(main) or _shortfall(chooser, probabilities[:, main], task.labels(chooser.targets)):
            return None, {main: why}
    elif len(short) == len(columns):
        return None, short
    thresholds, cut_points = list(pooled.thresholds), list(pooled.cut_points)
    for output, column in columns.items():
        if output not in short:
            thresholds[output], _ = chooser.threshold_of("", *column)
        if output < len(cut_points) and _patients(chooser, *column)[1] >= FEWEST_PATIENTS:
            cut_points[output] = cut_point(*column)
    rule = replace(pooled, thresholds=tuple(thresholds), cut_points=tuple(cut_points))
    return chooser.as_a_whole(rule, probabilities) if task.is_compound else rule, short


def _ceiling(chooser: RuleChooser, scores: np.ndarray, labels: np.ndarray, is_positive: np.ndarray) -> float:
    """The score from which further cases must be positive, so that everyone and the chooser's groups meet the floor."""
    if not all(_patients(chooser, scores, labels)):
        return np.inf
    edge = chooser.floor_of(scores + is_positive, labels).threshold
    return np.inf if edge is None or edge >= 1 else between_scores(scores, edge)


@dataclass(frozen=True)
class GroupChooser:
    """`groups` are those of `--threshold_by`, for the rows of `chooser`. Its own are those of `--attribute`."""

    chooser: RuleChooser
    grouping: Grouping
    groups: Groups

    @classmethod
    def of(
        cls, chooser: RuleChooser, attribute: str, manifest: Manifest, rows: np.ndarray, is_test: np.ndarray
    ) -> Self:
        """`rows` are the chooser's in the manifest. A group that only the test rows have is new to the model."""
        grouping = Grouping.of(attribute, manifest.table, manifest.layout.unknown, manifest.layout.known)
        groups = grouping.read(manifest.table)
        learned = compact(np.where(is_test, -1, groups.codes), groups.names, groups.name)
        if len(learned.names) < 2:
            raise InputError(
                f"--threshold_by {attribute} needs two known groups or more outside the test split. "
                f"For one threshold, pass --threshold_by {NONE}."
            )
        return cls(chooser, grouping, Groups(learned.codes[rows], learned.names))

    def _with(self, pooled: DecisionRule, rules: dict[str, DecisionRule], too_few: list[str]) -> DecisionRule:
        by = GroupThresholds(
            grouping=self.grouping,
            pooled=pooled.stored,
            groups={name: rule.stored for name, rule in rules.items()},
            too_few=too_few,
        )
        every = [pooled, *rules.values()]
        thresholds = np.min([rule.thresholds for rule in every], axis=0).tolist()
        cut_points = np.min([rule.cut_points for rule in every], axis=0).tolist()
        return replace(pooled, thresholds=tuple(thresholds), cut_points=tuple(cut_points), by=by)

    def _ceilings(self, rule: DecisionRule, probabilities: np.ndarray, kept: Collection[int]) -> np.ndarray:
        """The highest threshold of each output at which the floor still holds for everyone and for `--attribute`."""
        chooser, task, ceilings = self.chooser, rule.task, np.full(rule.task.outputs, np.inf)
        names = np.array([*self.groups.names, NO_GROUP], object)[self.groups.codes]
        passed = probabilities >= rule.thresholds_of(names)
        for output in set(range(task.outputs)) - set(kept):
            ceilings[output] = _ceiling(
                chooser, probabilities[:, output], chooser.targets[:, output], passed[:, output]
            )
        if task.refer:
            main, is_referred = task.main_view.output, rule.decide(probabilities, names) == 1
            of_referral = _ceiling(chooser, probabilities[:, main], task.labels(chooser.targets), is_referred)
            ceilings[main] = min(ceilings[main], of_referral)
        return ceilings

    def choose(
        self, probabilities: np.ndarray, pooled: DecisionRule, kept: Collection[int] = ()
    ) -> tuple[DecisionRule, list[str]]:
        """The rule, and cautions. `pooled` is the chooser's own, and every group takes it for the outputs in `kept`.

        An eye or a patient whose images are in several groups counts for none.
        """
        chooser, task = self.chooser, pooled.task
        codes = chooser.units.groups(self.groups.codes)[chooser.units.codes]
        rules, too_few, cautions = {}, [], []
        for code, name in enumerate(self.groups.names):
            rows = np.flatnonzero(codes == code)
            alone = replace(
                chooser, targets=chooser.targets[rows], units=chooser.units.take(rows), groups=Groups(codes[rows], [])
            )
            rule, short = _rule_of_group(alone, probabilities[rows], pooled, kept)
            rules[name] = rule or pooled
            too_few += [name] * (rule is None)
            for output in sorted(short.keys() & {view.output for view in task.views}):
                which = f" for {task.output_names[output]}" * (rule is not None or not task.has_referral)
                cautions.append(
                    f"The group '{name}' of {self.grouping.title} takes the pooled threshold{which}, and may miss the "
                    f"aim: {chooser.source} has {short[output]}."
                )
        if chooser.floor:
            ceilings = self._ceilings(self._with(pooled, rules, too_few), probabilities, kept)
            if lowered := [name for name, rule in rules.items() if (rule.thresholds > ceilings).any()]:
                cautions.append(
                    f"The thresholds of {listing(lowered)} are lower than these groups need, so that the floor also "
                    "holds for everyone together and for the groups of --attribute."
                )
            rules = {
                name: replace(rule, thresholds=tuple(np.minimum(rule.thresholds, ceilings).tolist()))
                for name, rule in rules.items()
            }
        return self._with(pooled, rules, too_few), cautions
