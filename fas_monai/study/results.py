"""Each cell's settings, chosen on validation, and the figures of the chosen runs."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.audit.cases import Cases, read_cases
from fas_monai.audit.options import Options
from fas_monai.errors import Problems
from fas_monai.stats.power import auc_variance, score_interval
from fas_monai.stats.summary import summarise
from fas_monai.study.grid import Cell, Grid, Run, Trial

OVERALL = ("auc", "es_auc", "worst_group_auc")
Figures = dict[tuple[str, str], float]


@dataclass(frozen=True)
class Scored:
    """One run's predictions for one split. The metrics use the rows of `table` that `counted` marks."""

    table: Cases
    images: list[str]
    counted: np.ndarray

    @cached_property
    def cases(self) -> Cases:
        return self.table.take(self.counted)

    @cached_property
    def figures(self) -> Figures:
        """By metric and group."""
        cases = self.cases
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The report shows a group without both classes as undefined.
            summary = summarise(cases.scores[0], cases.label, cases.attributes[0])
        groups = {name: summary["groups"].get(name, {"auc": np.nan}) for name in self.table.attributes[0].names}
        return {(metric, ""): summary[metric] for metric in OVERALL} | {("auc", n): g["auc"] for n, g in groups.items()}

    @property
    def beats_chance(self) -> bool:
        """Whether the AUC's 95% score interval, by patients, lies above 0.5."""
        patients = [len(np.unique(self.cases.patient[self.cases.label == label])) for label in (1, 0)]
        return all(patients) and score_interval(self.figures["auc", ""], auc_variance(*patients))[0] > 0.5


def read_scored(run: Run, attribute: str, split: str) -> Scored:
    layout = replace(run.settings.layout(), attribute=[attribute])
    table = layout.read(run.folder.validation if split == "val" else run.folder.predictions)
    table, layout, _ = layout.fitted(table, stored=True)
    options = Options.model_construct(threshold=None, **layout.audit_options())
    cases = read_cases(table, options.score, options, Problems(table.source))
    return Scored(cases, table.column(layout.image_column).tolist(), cases.ranked & cases.usable)


def on_common_rows(test: dict[Cell, dict[int, Scored]]) -> dict[Cell, dict[int, Scored]]:
    """The runs of one test set count the images that all of them scored, or withholding hard ones would pay."""
    common: dict[tuple[str, ...], np.ndarray] = {}
    for scored in (scored for seeds in test.values() for scored in seeds.values()):
        images = tuple(scored.images)
        common[images] = scored.counted & common.get(images, True)
    return {
        cell: {seed: replace(scored, counted=common[tuple(scored.images)]) for seed, scored in seeds.items()}
        for cell, seeds in test.items()
    }


class Results:
    """The test split of a run is read only once its settings have been chosen."""

    def __init__(self, grid: Grid, failures: dict[str, str]) -> None:
        self.grid, self.failures = grid, failures
        done = {name for name, run in grid.runs.items() if run.finished}
        self.validation: dict[tuple[str, str], Figures] = {}
        self.beats_chance: dict[str, bool] = {}
        candidates: dict[Cell, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        for trial in (trial for trial in grid.trials if trial.run.name in done):
            key = trial.run.name, trial.cell.attribute
            scored = read_scored(trial.run, trial.cell.attribute, "val")
            self.validation[key], self.beats_chance[trial.run.name] = scored.figures, scored.beats_chance
            candidates[trial.cell][trial.candidate].append(trial)
        self.chosen = {cell: max(own.values(), key=self._merit) for cell, own in candidates.items()}
        test = {
            cell: {trial.seed: read_scored(trial.run, cell.attribute, "test") for trial in trials}
            for cell, trials in self.chosen.items()
        }
        self.test = on_common_rows(test)
        self.synthetic = any(run.settings.manifest is None for run in grid.runs.values()) or any(
            scored.table.synthetic for seeds in test.values() for scored in seeds.values()
        )

    def of_validation(self, trial: Trial) -> Figures:
        return self.validation.get((trial.run.name, trial.cell.attribute), {})

    def _merit(self, trials: list[Trial]) -> tuple[int, float]:
        """Settings that lost a seed give way, or a lucky remainder could win."""
        values = [self.of_validation(trial)[trial.run.settings.select_by, ""] for trial in trials]
        return len(trials), float(np.nan_to_num(np.mean(values), nan=-1))

    def runs_table(self) -> pd.DataFrame:
        def row(trial: Trial) -> dict[str, Any]:
            figures, failure = self.of_validation(trial), self.failures.get(trial.run.name)
            chosen = self.chosen.get(trial.cell)
            return {
                **trial.cell._asdict(),
                **{"settings": trial.candidate, "seed": trial.seed, "run": f"runs/{trial.run.name}"},
                "status": "finished" if figures else f"failed: {failure}",
                "chosen": int(bool(chosen and chosen[0].candidate == trial.candidate)),
                **{f"val_{metric}": figures.get((metric, "")) for metric in OVERALL},
            }

        return pd.DataFrame(map(row, self.grid.trials))

    def _figure_rows(self) -> Iterator[dict[str, Any]]:
        for cell, trials in self.chosen.items():
            seeds = {
                "val": list(map(self.of_validation, trials)),
                "test": [s.figures for s in self.test[cell].values()],
            }
            for split, figures in seeds.items():
                for metric, group in figures[0]:
                    values = pd.Series([own[metric, group] for own in figures])
                    yield {
                        **cell._asdict(),
                        **{"split": split, "group": group, "metric": metric, "mean": values.mean(skipna=False)},
                        **{"sd": values.std(), "seeds": len(values), "settings": trials[0].candidate},
                    }

    def figures_table(self) -> pd.DataFrame:
        return pd.DataFrame(self._figure_rows())

    def costs_table(self) -> pd.DataFrame:
        rows = [
            {"backbone": cell.backbone, "method": cell.method, **trial.run.record["costs"]}
            for cell, trials in self.chosen.items()
            for trial in trials
            if cell.fraction == 1
        ]
        return pd.DataFrame(rows).groupby(["backbone", "method"], sort=False, as_index=False).median()
