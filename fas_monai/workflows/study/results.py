"""Each cell's settings, chosen on validation, and the metrics of the chosen runs."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.workflows.study.grid import Cell, Grid, Trial
from fas_monai.workflows.study.scoring import OVERALL, Figures, Scored, on_common_rows, read_scored, task_of, view_names


def _over_seeds(values: list[float]) -> dict[str, float]:
    series = pd.Series(values, dtype=float)
    return {"mean": series.mean(skipna=False), "sd": series.std(), "seeds": len(series)}


class Results:
    """The test split of a run is read only once its settings have been chosen.

    Attributes:
        left_out: the folds or sites that have a finished run.
        chosen: each cell's trials, with the settings that each fold or site chose on its own validation rows.
        test: for each view of each cell, every seed's test rows, pooled over the folds or sites.
    """

    def __init__(self, grid: Grid, failures: dict[str, str]) -> None:
        self.grid, self.failures, study = grid, failures, grid.study
        done = {name for name, run in grid.runs.items() if run.finished}
        self.validation: dict[tuple[str, str], dict[str, Figures]] = {}
        self.beats_chance: dict[str, bool] = {}
        candidates: dict[tuple[Cell, str], dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
        for trial in (trial for trial in grid.trials if trial.run.name in done):
            if (key := (trial.run.name, trial.cell.attribute)) not in self.validation:
                views = read_scored([trial.run], trial.cell.attribute, "val", 20)
                self.validation[key] = {view: scored.figures for view, scored in views.items()}
                self.beats_chance[trial.run.name] = sum(scored.lowest_auc - 0.5 for scored in views.values()) > 0
            candidates[trial.cell, trial.left_out][trial.candidate].append(trial)
        self.left_out = list(dict.fromkeys(left_out for _, left_out in candidates))
        best: dict[tuple[Cell, int], list[Trial]] = defaultdict(list)
        for trial in (
            trial for by_settings in candidates.values() for trial in max(by_settings.values(), key=self._merit)
        ):
            best[trial.cell, trial.seed].append(trial)
        self.chosen: dict[Cell, list[Trial]] = {}
        test: dict[tuple[Cell, int], Scored] = {}
        for (cell, seed), trials in best.items():
            if len(trials) == len(self.left_out):  # A seed that lost a fold would be tested on other rows.
                self.chosen.setdefault(cell, []).extend(trials)
                runs = [trial.run for trial in sorted(trials, key=lambda trial: self.left_out.index(trial.left_out))]
                views = read_scored(runs, cell.attribute, "outside" if study.outside else "test", study.replicates)
                test |= {(cell._replace(view=view), seed): scored for view, scored in views.items()}
        self.test: dict[Cell, dict[int, Scored]] = {}
        for (cell, seed), scored in on_common_rows(test).items():
            self.test.setdefault(cell, {})[seed] = scored
        self.synthetic = any(run.settings.manifest is None for run in grid.runs.values()) or any(
            scored.table.synthetic for scored in test.values()
        )

    @property
    def untested_views(self) -> list[str]:
        """Those of which the test rows have one class only."""
        views = ((cell, view) for cell, trials in self.chosen.items() for view in view_names(task_of(trials[0].run)))
        return sorted({view or "the label" for cell, view in views if cell._replace(view=view) not in self.test})

    def of_validation(self, trial: Trial) -> dict[str, Figures]:
        """By view."""
        return self.validation.get((trial.run.name, trial.cell.attribute), {})

    def _validated(self, trial: Trial, metric: str) -> float:
        """The mean over the views that have the metric."""
        return pd.Series(
            [fold_figures[metric, ""] for fold_figures in self.of_validation(trial).values()], dtype=float
        ).mean()

    def _merit(self, trials: list[Trial]) -> tuple[int, float]:
        """Settings with a failed seed rank last, since their remaining seeds could win by luck."""
        values = [self._validated(trial, trial.run.settings.select_by) for trial in trials]
        return len(trials), float(np.nan_to_num(np.mean(values), nan=-1))

    def runs_table(self) -> pd.DataFrame:
        chosen = {(t.cell, t.left_out, t.candidate) for trials in self.chosen.values() for t in trials}

        def row(trial: Trial) -> dict[str, Any]:
            name = trial.run.name
            return {
                **trial.cell._asdict(),
                **{"settings": trial.candidate, "seed": trial.seed, "run": f"runs/{name}", "left_out": trial.left_out},
                "status": "finished" if name in self.beats_chance else f"failed: {self.failures.get(name)}",
                "chosen": int((trial.cell, trial.left_out, trial.candidate) in chosen),
                **{f"val_{metric}": self._validated(trial, metric) for metric in OVERALL},
            }

        return pd.DataFrame(map(row, self.grid.trials))

    def _figure_rows(self, cell: Cell) -> Iterator[dict[str, Any]]:
        trials, tested = self.chosen[cell._replace(view="")], list(self.test[cell].values())
        choices = {trial.left_out: trial.candidate for trial in trials}
        each = "; ".join(f"{left_out}: {candidate}" for left_out, candidate in choices.items())
        shared = {**cell._asdict(), "settings": each if len(set(choices.values())) > 1 else trials[0].candidate}
        validated = [(trial.seed, self.of_validation(trial).get(cell.view, {})) for trial in trials]
        for key in dict.fromkeys(key for _, figures in validated for key in figures):
            folds = pd.Series(
                [fold_figures.get(key) for _, fold_figures in validated], [seed for seed, _ in validated], float
            )
            means = folds.groupby(level=0).mean().tolist()
            yield shared | {"split": "val", "metric": key[0], "group": key[1], **_over_seeds(means)}
        for key in tested[0].figures:
            low, high = np.mean(
                [(interval.low, interval.high) for interval in (scored.estimate(*key) for scored in tested)], axis=0
            )
            row = {"split": "test", "metric": key[0], "group": key[1], "ci_low": low, "ci_high": high}
            yield shared | row | _over_seeds([scored.figures[key] for scored in tested]) | tested[0].counts(*key)

    def figures_table(self) -> pd.DataFrame:
        rows = pd.DataFrame(row for cell in self.test for row in self._figure_rows(cell))
        return rows.astype(dict.fromkeys(("n", "positives", "patients"), "Int64"))

    def costs_table(self) -> pd.DataFrame:
        rows = [
            {"backbone": cell.backbone, "method": cell.method, **trial.run.record.costs}
            for cell, trials in self.chosen.items()
            for trial in trials
            if cell.fraction == 1
        ]
        return pd.DataFrame(rows).groupby(["backbone", "method"], sort=False, as_index=False).median()
