"""The predictions of runs, as the metrics of each view in the runs' own unit."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from fas_monai.audit.cases import EXCLUDED, Cases, OneClassError, read_cases
from fas_monai.audit.counting import counted_cases
from fas_monai.audit.options import Options
from fas_monai.core.errors import Problems
from fas_monai.stats import intervals
from fas_monai.stats.agreement import agreements
from fas_monai.stats.equity import equity_scaled, worst_group
from fas_monai.stats.intervals import Draws, Estimate, allowing_for_folds
from fas_monai.stats.power import auc_variance, patients_by_class, score_interval
from fas_monai.stats.strata import stratified_aucs
from fas_monai.tables.attributes import compact
from fas_monai.tables.labels import read_classes
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks import Task, decision_column
from fas_monai.workflows.study.data import SIDE
from fas_monai.workflows.study.grid import Run

OVERALL = ("auc", "es_auc", "worst_group_auc")
KAPPA = "quadratic_kappa"
Figures = dict[tuple[str, str], float]
Key = TypeVar("Key", bound=Hashable)


class Resampled(NamedTuple):
    """`draws` are the observed value and its replicates. `enough` says whether it rests on enough patients."""

    estimate: Estimate
    draws: np.ndarray
    enough: bool


def counts(cases: Cases, rows: np.ndarray | slice = slice(None)) -> dict[str, int | str]:
    label, unit = cases.label[rows], "image" if cases.noun == "row" else cases.noun
    return {"unit": unit, "n": len(label), "positives": int(label.sum()), "patients": len(set(cases.patient[rows]))}


@dataclass(frozen=True)
class Scored:
    """One view of some predictions. `table` has a row for each image, and so have the true and predicted `grades`.

    If each site's rows are from a model of its own, `table` has the site as a second attribute. Each such model is
    calibrated to the other sites' prevalence, so ranking their scores together would count that against it.
    """

    table: Cases
    images: list[str]
    options: Options
    grades: np.ndarray | None = None

    @property
    def counted(self) -> np.ndarray:
        return self.table.ranked & self.table.usable

    @cached_property
    def units(self) -> Cases:
        """The images, eyes or patients as the audit counts them, with the ungradable ones."""
        return counted_cases(self.table)[0]

    @cached_property
    def cases(self) -> Cases:
        return self.units.take(self.units.ranked)

    @property
    def is_defined(self) -> bool:
        try:
            return len(self.cases.label) > 0
        except OneClassError:
            return False

    @cached_property
    def kappa(self) -> Estimate:
        """It counts images, since a predicted grade is one image's."""
        assert self.grades is not None
        (true, predicted), patient = self.grades[:, self.counted], self.table.take(self.counted).patient
        drawing = {"classes": int(self.grades.max()) + 1, "replicates": self.options.replicates, "seed": 0}
        return agreements(true, predicted, patient, [np.arange(len(true))], quadratic=True, **drawing)[0].kappa

    @cached_property
    def figures(self) -> Figures:
        """By metric and group."""
        keys = [(metric, "") for metric in (*OVERALL, *[KAPPA] * (self.grades is not None))]
        keys += [("auc", name) for name in self.table.attributes[0].names]
        return {key: self.estimate(*key).value for key in keys}

    @cached_property
    def aucs(self) -> dict[str, Draws]:
        """Everyone's, under the empty name, and then each group's."""
        cases, (attribute, *sites), replicates = self.cases, self.cases.attributes, self.options.replicates
        members = [np.flatnonzero(attribute.codes == code) for code in range(len(attribute.names))]
        strata = sites[0].codes if sites else np.zeros(len(cases.label))
        aucs = stratified_aucs(cases.scores[0], cases.label, cases.patient, strata, members, replicates)
        aucs = [replace(auc, estimate=allowing_for_folds(auc.estimate)) if cases.in_folds else auc for auc in aucs]
        return dict(zip(["", *attribute.names], aucs, strict=True))

    @cached_property
    def resampled(self) -> dict[tuple[str, str], Resampled]:
        """The AUCs that are defined. Every model of one test set sees the same draws of patients."""
        attribute, (everyone, *groups) = self.cases.attributes[0], self.aucs.values()
        found = {("auc", ""): Resampled(everyone.estimate, everyone.plain, everyone.enough)}
        if defined := [group for group in groups if group.defined]:
            table, enough = np.stack([group.plain for group in defined], -1), all(group.enough for group in defined)
            scaled = equity_scaled(everyone.plain, table)
            found["es_auc", ""] = Resampled(intervals.equity(everyone, defined), scaled, enough)
            found["worst_group_auc", ""] = Resampled(intervals.worst(defined), worst_group(table), enough)
        named = zip(attribute.names, groups, strict=True)
        return found | {("auc", name): Resampled(g.estimate, g.plain, g.enough) for name, g in named if g.defined}

    def estimate(self, metric: str, group: str) -> Estimate:
        if metric == KAPPA:
            return self.kappa
        return self.resampled[metric, group].estimate if (metric, group) in self.resampled else Estimate()

    def counts(self, metric: str, group: str) -> dict[str, int | str]:
        if metric == KAPPA:
            return counts(self.table, self.counted)
        attribute = self.cases.attributes[0]
        if not group:
            return counts(self.cases)
        return counts(self.cases, np.isin(attribute.codes, np.flatnonzero(np.array(attribute.names, object) == group)))

    @property
    def lowest_auc(self) -> float:
        """The lower end of the AUC's 95% score interval, by patients."""
        negative, positive = patients_by_class(self.cases.label, self.cases.patient)
        return score_interval(self.figures["auc", ""], auc_variance(positive, negative))[0]


def task_of(run: Run) -> Task:
    """With the levels of the whole manifest, of which one split may lack some."""
    return replace(run.settings.layout(), levels=run.record.settings.get("levels", ())).make_task()


def view_names(task: Task) -> list[str]:
    """The views that the study reports. A model that refers has only that view, under an empty name."""
    return [""] if task.has_referral else [view.name for view in task.views]


def read_scored(runs: Sequence[Run], attribute: str, split: str, replicates: int) -> dict[str, Scored]:
    """The pooled rows of these runs, for each view that picks the epoch and has both classes in them.

    `split` is val or test, or else the part of the test split that is inside or outside.
    """
    task = task_of(runs[0])
    layout = replace(runs[0].settings.layout(), attribute=[attribute], levels=task.levels)
    tables = [layout.read(run.folder.validation if split == "val" else run.folder.predictions) for run in runs]
    table = Table(pd.concat([part.frame for part in tables], ignore_index=True), tables[0].source, tables[0].header)
    table, layout, _ = layout.fitted(table, stored=True)
    of_run = np.repeat(np.arange(len(runs)), [len(part.frame) for part in tables])
    rows = np.full(len(of_run), True) if split in ("val", "test") else (table.column(SIDE) == split).to_numpy()
    if (table := table.select(rows)).frame.empty:
        return {}
    sites = [compact(of_run[rows], [run.name for run in runs], "site")] if split == "outside" else []
    grades, thresholds, found = None, runs[0].record.thresholds, {}
    if task.agreement and task.is_ordered:
        true, predicted, names, _ = task.agreement
        grades = np.stack([read_classes(table.column(c), names, (), Problems("")) for c in (true, predicted)])
    for name, view in zip(view_names(task), layout.make_task().views, strict=False):
        view_flags: dict[str, Any] = {
            key: list(getattr(view.classes, key)) for key in ("positive", "negative", "ungradable")
        }
        view_flags |= {"score": view.score, "label": view.label, "replicates": replicates}
        threshold = thresholds[view.output] if thresholds and len(runs) == 1 else None
        if threshold is not None and task.is_compound and not name and runs[0].record.stores_decisions:
            threshold, view_flags["decision"] = None, "decision"
        if threshold is not None and runs[0].settings.threshold_by:
            threshold, view_flags["decision"] = None, decision_column(view)
        options = Options.model_construct(threshold=threshold, **layout.audit_options() | view_flags)
        try:
            cases = read_cases(table, view.score, options, Problems(table.source))
        except OneClassError:
            continue
        cases = replace(cases, in_folds=len(runs) > 1, attributes=cases.attributes + sites)
        found[name] = Scored(cases, table.column(layout.image_column).tolist(), options, grades)
    return {name: scored for name, scored in found.items() if scored.is_defined}


def on_common_rows(test: Mapping[Key, Scored]) -> dict[Key, Scored]:
    """Keep the images that every run of a test set scored. Otherwise a model would gain by refusing hard images."""
    withheld: dict[tuple[str, ...], np.ndarray] = {}
    for scored in test.values():
        table, images = scored.table, tuple(scored.images)
        excluded = np.any([table.left_out.get(why, np.zeros(len(images), bool)) for why in EXCLUDED], axis=0)
        withheld[images] = np.stack([~table.ranked, excluded]) | withheld.get(images, False)

    def narrowed(scored: Scored) -> Scored:
        (unscored, excluded), table = withheld[tuple(scored.images)], scored.table
        scores, left_out = [np.where(unscored, np.nan, table.scores[0])], table.left_out | {"excluded": excluded}
        decisions = [None if decided is None else np.where(unscored, np.nan, decided) for decided in table.decisions]
        return replace(scored, table=replace(table, scores=scores, decisions=decisions, left_out=left_out))

    return {key: narrow for key, scored in test.items() if (narrow := narrowed(scored)).is_defined}
