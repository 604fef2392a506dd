"""The part of a study's report that is about one attribute and one finding."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.audit.gaps import Gap
from fas_monai.audit.subsets import Breakdown, Subset
from fas_monai.audit.verdict import HEADLINE
from fas_monai.audit.wording import MARGIN
from fas_monai.workflows.study.grid import Cell, Run
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.scoring import MEAN_GROUP_AUC, Scored, members, over_seeds


def _by_key(rows: pd.DataFrame) -> dict[tuple[str, str, str, str], Any]:
    return {(row.backbone, row.method, row.metric, row.group): row for row in rows.itertuples()}


@dataclass(frozen=True)
class Section:
    """`figures` and `comparisons` are its rows of `results.csv` and `comparisons.csv`.

    Its plots and the verdict are about one backbone and start from one method. Validation alone chooses those.
    """

    results: Results
    plain: str | None
    attribute: str
    view: str
    figures: pd.DataFrame
    comparisons: pd.DataFrame

    def of_split(self, split: str) -> pd.DataFrame:
        return self.figures[(self.figures["split"] == split) & (self.figures["fraction"] == 1)]

    @cached_property
    def test(self) -> dict[tuple[str, str, str, str], Any]:
        """By backbone, method, metric and group, as are `val` and `changes`."""
        return _by_key(self.of_split("test"))

    @cached_property
    def val(self) -> dict[tuple[str, str, str, str], Any]:
        return _by_key(self.of_split("val"))

    @cached_property
    def changes(self) -> dict[tuple[str, str, str, str], Any]:
        return _by_key(self.comparisons)

    @cached_property
    def models(self) -> list[tuple[str, str]]:
        """The backbone and the method of each, in the order of the study's file."""
        return list(dict.fromkeys(key[:2] for key in self.test))

    @property
    def backbones(self) -> list[str]:
        return list(dict.fromkeys(backbone for backbone, _ in self.models))

    @property
    def groups(self) -> list[str]:
        """Everyone, under the empty name, and then each group."""
        return list(dict.fromkeys(key[3] for key in self.test))

    def _validated(self, model: tuple[str, str], metric: str) -> float:
        row = self.val.get((*model, metric, ""))
        return float(np.nan_to_num(row.mean, nan=-1)) if row else -1

    @cached_property
    def reference(self) -> tuple[str, str]:
        """Plain training, or else the first method, on the backbone with which it has the best AUC."""
        methods = [method for _, method in self.models]
        method = self.plain if self.plain in methods else methods[0]
        return max((model for model in self.models if model[1] == method), key=lambda m: self._validated(m, "auc"))

    @cached_property
    def rivals(self) -> list[tuple[str, str]]:
        """The other methods on that backbone, from the best mean of the groups' AUCs."""
        others = [model for model in self.models if model[0] == self.reference[0] and model != self.reference]
        return sorted(others, key=lambda model: -self._validated(model, MEAN_GROUP_AUC))

    def seeds(self, model: tuple[str, str]) -> list[Scored]:
        return list(self.results.test[Cell(model[0], self.attribute, 1.0, model[1], self.view)].values())

    def run(self, model: tuple[str, str]) -> Run:
        """That of the first seed, and of the first fold or site."""
        return self.results.chosen[Cell(model[0], self.attribute, 1.0, model[1])][0].run

    @property
    def scored(self) -> Scored:
        return self.seeds(self.reference)[0]

    @property
    def finding(self) -> str:
        return str(self.scored.options.finding)

    @property
    def attribute_name(self) -> str:
        """Without its bands."""
        return self.scored.table.attributes[0].name

    @property
    def name(self) -> str:
        return self.attribute_name + f", for {self.view}" * bool(self.view)

    def has_enough(self, model: tuple[str, str], metric: str, group: str) -> bool:
        resampled = self.seeds(model)[0].resampled.get((metric, group))
        return resampled is not None and resampled.enough

    def subset(self, group: str) -> Subset:
        """The reference model's, as the mean of its seeds. Its intervals are those of the main table."""
        seeds, figures = self.seeds(self.reference), {}
        units = seeds[0].units
        rows = members(units)[group] if group else np.arange(len(units.label))
        rng = np.random.default_rng(self.groups.index(group))
        for metric in HEADLINE:
            mean = over_seeds([scored.draws[metric, group] for scored in seeds], rng)
            row = self.test[*self.reference, metric, group]
            figures[metric] = replace(mean, estimate=replace(mean.estimate, low=row.ci_low, high=row.ci_high))
        ranked, patients = rows[units.ranked[rows]], len(np.unique(units.patient[rows]))
        positives, ranked_positives = (int(units.label[part].sum()) for part in (rows, ranked))
        return Subset(group, rows, positives, patients, ranked, ranked_positives, figures, units.noun)

    def gaps(self) -> list[Gap]:
        """The audit's tests of the reference model's groups."""
        groups = [self.subset(group) for group in members(self.scored.cases)]
        return [Gap.of(Breakdown(self.attribute_name, groups, []), metric, MARGIN) for metric in HEADLINE]


def sections_of(results: Results, plain: str | None, figures: pd.DataFrame, comparisons: pd.DataFrame) -> list[Section]:
    sections = []
    for (attribute, view), rows in figures.groupby(["attribute", "view"], sort=False):
        tests = comparisons[(comparisons["attribute"] == attribute) & (comparisons["view"] == view)]
        sections.append(Section(results, plain, attribute, view, rows, tests))
    return [section for section in sections if section.test]
