"""The predictions of runs, as the metrics of each view in the runs' own unit."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd

from fas_monai.audit.cases import EXCLUDED, Cases, OneClassError, read_cases
from fas_monai.audit.counting import counted_cases
from fas_monai.audit.options import Options
from fas_monai.core.errors import Problems
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.migrations.decisions import with_decisions
from fas_monai.stats import intervals
from fas_monai.stats.agreement import agreements
from fas_monai.stats.bootstrap import ModelScores, bootstrap, decide
from fas_monai.stats.equity import equity_scaled, spread, worst_group
from fas_monai.stats.intervals import Draws, Estimate, allowing_for_folds, make_draws
from fas_monai.stats.pairwise import widest_range
from fas_monai.stats.power import auc_variance, patients_by_class, score_interval
from fas_monai.stats.strata import stratified_aucs
from fas_monai.tables.attributes import compact
from fas_monai.tables.labels import read_classes, read_yes_or_no
from fas_monai.tables.manifest import Layout
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks import BinaryTarget, Task, decision_column
from fas_monai.workflows.study.data import SIDE
from fas_monai.workflows.study.grid import Run

OVERALL = ("auc", "es_auc", "worst_group_auc")
MEAN_GROUP_AUC, KAPPA = "mean_group_auc", "quadratic_kappa"
SHARES = ("sensitivity", "specificity")
SENSITIVITY_RANGE = "equal_opportunity"  # The audit's name for the highest minus the lowest group's sensitivity.
AT_THRESHOLD = (*SHARES, SENSITIVITY_RANGE)
Figures = dict[tuple[str, str], float]
Key = TypeVar("Key", bound=Hashable)


class Resampled(NamedTuple):
    """`draws` are the observed value and its replicates. `enough` says whether it rests on enough patients."""

    estimate: Estimate
    draws: np.ndarray
    enough: bool


def members(cases: Cases) -> dict[str, np.ndarray]:
    attribute = cases.attributes[0]
    return {name: np.flatnonzero(attribute.codes == code) for code, name in enumerate(attribute.names)}


def counts(cases: Cases, rows: np.ndarray | slice = slice(None)) -> dict[str, int | str]:
    label, patients = cases.label[rows], len(set(cases.patient[rows]))
    return {"unit": cases.noun, "n": len(label), "positives": int(label.sum()), "patients": patients}


def over_seeds(seeds: Sequence[Draws], rng: np.random.Generator) -> Draws:
    """The mean of one metric on one test set."""
    mean = np.mean([draws.plain for draws in seeds], axis=0)
    return make_draws(mean, seeds[0].cases, seeds[0].variance, rng)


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
        groups = self.table.attributes[0].names
        keys += [*(("auc", name) for name in groups), (MEAN_GROUP_AUC, "")]
        keys += [*((metric, name) for metric in SHARES for name in ("", *groups)), (SENSITIVITY_RANGE, "")]
        return {key: self.estimate(*key).value for key in keys}

    @cached_property
    def draws(self) -> dict[tuple[str, str], Draws]:
        """The AUC, sensitivity and specificity of everyone, under the empty name, and of each group."""
        return self._aucs() | self._shares()

    def _aucs(self) -> dict[tuple[str, str], Draws]:
        cases, (_, *sites), groups = self.cases, self.cases.attributes, members(self.cases)
        strata, replicates = sites[0].codes if sites else np.zeros(len(cases.label)), self.options.replicates
        aucs = stratified_aucs(cases.scores[0], cases.label, cases.patient, strata, [*groups.values()], replicates)
        return {("auc", name): self._allowing_for_folds(auc) for name, auc in zip(["", *groups], aucs, strict=True)}

    def _allowing_for_folds(self, auc: Draws) -> Draws:
        return replace(auc, estimate=allowing_for_folds(auc.estimate)) if self.table.in_folds else auc

    def _shares(self) -> dict[tuple[str, str], Draws]:
        """As in the audit, they count the cases without a result too, and a retake counts as referred."""
        units, groups = self.units, members(self.units)
        model = ModelScores(units.scores[0], ranked=units.ranked, decisions=units.decided[0])
        (tallies,) = bootstrap([model], units.label, units.patient, [*groups.values()], self.options.replicates, 0, int)
        named = dict(zip(["", *groups], tallies, strict=True))
        return {(metric, name): tally[metric] for metric in SHARES for name, tally in named.items()}

    def of_groups(self, metric: str) -> dict[str, Draws]:
        """The groups for which the metric is defined."""
        return {name: draws for (kind, name), draws in self.draws.items() if kind == metric and name and draws.defined}

    @cached_property
    def resampled(self) -> dict[tuple[str, str], Resampled]:
        """The metrics that are defined. Every model of one test set sees the same draws of patients."""
        found = {key: Resampled(d.estimate, d.plain, d.enough) for key, d in self.draws.items() if d.defined}
        everyone = self.draws["auc", ""]
        if aucs := list(self.of_groups("auc").values()):
            table, enough = np.stack([auc.plain for auc in aucs], -1), all(auc.enough for auc in aucs)
            widened = np.mean([auc.widened for auc in aucs], axis=0)
            mean = make_draws(widened, everyone.cases, everyone.variance, np.random.default_rng(0))
            found["es_auc", ""] = Resampled(
                intervals.equity(everyone, aucs), equity_scaled(everyone.plain, table), enough
            )
            found["worst_group_auc", ""] = Resampled(intervals.worst(aucs), worst_group(table), enough)
            found[MEAN_GROUP_AUC, ""] = Resampled(self._allowing_for_folds(mean).estimate, table.mean(axis=-1), enough)
        if len(shares := list(self.of_groups("sensitivity").values())) > 1:
            table, enough = np.stack([share.plain for share in shares], -1), all(share.enough for share in shares)
            found[SENSITIVITY_RANGE, ""] = Resampled(widest_range({"sensitivity": shares}), spread(table), enough)
        return found

    def estimate(self, metric: str, group: str) -> Estimate:
        if metric == KAPPA:
            return self.kappa
        return self.resampled[metric, group].estimate if (metric, group) in self.resampled else Estimate()

    def counts(self, metric: str, group: str) -> dict[str, int | str]:
        if metric == KAPPA:
            return counts(self.table, self.counted)
        cases = self.units if metric in AT_THRESHOLD else self.cases
        return counts(cases, members(cases).get(group, slice(0)) if group else slice(None))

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


def _predictions(run: Run, layout: Layout, split: str) -> Table:
    table = layout.read(path := run.folder.validation if split == "val" else run.folder.predictions)
    if isinstance(migrated := with_decisions(path, run.record), pd.DataFrame):
        table = replace(table, frame=table.frame.assign(decision=migrated["decision"].astype("string").fillna("")))
    return table


def _decisions(run: Run, table: Table, view: BinaryTarget, score: np.ndarray) -> np.ndarray:
    """What the run decided on its own images. Folds and sites each have a threshold of their own."""
    rule = DecisionRule.of(run.record)
    if not (rule.by or rule.task.is_compound):
        return decide(score, rule.thresholds[view.output])
    decisions, scored, problems = np.full(len(score), np.nan), ~np.isnan(score), Problems(table.source)
    decisions[scored] = read_yes_or_no(table.column(decision_column(view))[scored], problems)
    problems.raise_any()
    return decisions


def read_scored(runs: Sequence[Run], attribute: str, split: str, replicates: int) -> dict[str, Scored]:
    """The pooled rows of these runs, for each view that picks the epoch and has both classes in them.

    `split` is val or test, or else the part of the test split that is inside or outside.
    """
    task = task_of(runs[0])
    layout = replace(runs[0].settings.layout(), attribute=[attribute], levels=task.levels)
    tables = [_predictions(run, layout, split) for run in runs]
    table = Table(pd.concat([part.frame for part in tables], ignore_index=True), tables[0].source, tables[0].header)
    table, layout, _ = layout.fitted(table, stored=True)
    of_run = np.repeat(np.arange(len(runs)), [len(part.frame) for part in tables])
    rows = np.full(len(of_run), True) if split in ("val", "test") else (table.column(SIDE) == split).to_numpy()
    if (table := table.select(rows)).frame.empty:
        return {}
    of_run = of_run[rows]
    sites = [compact(of_run, [run.name for run in runs], "site")] if split == "outside" else []
    grades, found = None, {}
    if task.agreement and task.is_ordered:
        true, predicted, names, _ = task.agreement
        grades = np.stack([read_classes(table.column(c), names, (), Problems("")) for c in (true, predicted)])
    for name, view in zip(view_names(task), layout.make_task().views, strict=False):
        options = Options.model_construct(**layout.audit_options(view), replicates=replicates)
        try:
            cases = read_cases(table, view.score, options, Problems(table.source))
        except OneClassError:
            continue
        parts = [(run, of_run == index) for index, run in enumerate(runs)]
        decided = np.concatenate(
            [_decisions(run, table.select(part), view, cases.scores[0][part]) for run, part in parts]
        )
        cases = replace(cases, in_folds=len(runs) > 1, attributes=cases.attributes + sites, decisions=[decided])
        found[name] = Scored(cases, table.column(layout.image_column).tolist(), options, grades)
    return {name: scored for name, scored in found.items() if scored.is_defined}


def on_common_rows(test: Mapping[Key, Scored]) -> dict[Key, Scored]:
    """Rank only the images that every run of a test set scored. Otherwise a model would gain by refusing hard images.

    The decisions stay each run's own. They count a refusal as a referral, which its specificity pays for.
    """
    withheld: dict[tuple[str, ...], np.ndarray] = {}
    for scored in test.values():
        table, images = scored.table, tuple(scored.images)
        excluded = np.any([table.left_out.get(why, np.zeros(len(images), bool)) for why in EXCLUDED], axis=0)
        withheld[images] = np.stack([~table.ranked, excluded]) | withheld.get(images, False)

    def narrowed(scored: Scored) -> Scored:
        (unscored, excluded), table = withheld[tuple(scored.images)], scored.table
        scores, left_out = [np.where(unscored, np.nan, table.scores[0])], table.left_out | {"excluded": excluded}
        return replace(scored, table=replace(table, scores=scores, left_out=left_out))

    return {key: narrow for key, scored in test.items() if (narrow := narrowed(scored)).is_defined}
