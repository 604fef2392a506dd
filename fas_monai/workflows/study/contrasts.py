"""Tests of one cell against another. The seeds' t-test sees the noise of training, and the bootstrap the test set's."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import ttest_rel

from fas_monai.audit.wording import LEVEL
from fas_monai.stats.difference import difference_with_p
from fas_monai.stats.paired import holm, paired_difference
from fas_monai.workflows.study.grid import Cell
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.scoring import AT_THRESHOLD, SHARES, Scored, over_seeds

COLUMNS = [*Cell._fields, "group", "metric", "difference", "ci_low", "ci_high", "p_bootstrap", "p_seeds", "seeds"]
SHOWN = ("higher", "lower")  # The verdicts that claim a difference.


class Contrasts:
    """Every model of one test set sees the same draws of patients, so that all differences are paired."""

    def __init__(self, results: Results) -> None:
        self.results = results
        methods = results.grid.study.methods
        plain = [entry for entry in methods if entry.settings["method"] == "plain"]
        self.baseline = min(plain, key=lambda entry: entry.name.casefold() != "plain").name if plain else None

    def between(self, a: Cell, b: Cell) -> Iterator[dict[str, Any]]:
        """B minus A, on the seeds that both have. There is none unless they were tested on the same rows."""
        first, second = (self.results.test.get(cell, {}) for cell in (a, b))
        seeds = [seed for seed in first if seed in second]
        if not seeds or not _same_rows(first[seeds[0]], second[seeds[0]]):
            return
        for (metric, group), (*_, enough) in first[seeds[0]].resampled.items():
            x, y = (
                np.array([by_seed[seed].resampled[metric, group].draws for seed in seeds])
                for by_seed in (first, second)
            )
            if draws := first[seeds[0]].draws.get((metric, group)):
                sides = ([by_seed[seed].draws[metric, group] for seed in seeds] for by_seed in (first, second))
                rng = np.random.default_rng(0)
                before, after = (over_seeds(side, rng) for side in sides)
                # Newcombe's (1998) correction for paired shares, as in `compare`.
                estimate = difference_with_p(before, after, 1 / draws.cases**2 if metric in SHARES else 0)
            else:
                estimate = paired_difference(x.mean(axis=0), y.mean(axis=0))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # One seed, or equal figures, give NaN.
                p_seeds = float(ttest_rel(y[:, 0], x[:, 0]).pvalue)
            figures = (estimate.value, estimate.low, estimate.high, estimate.p, p_seeds, len(seeds))
            yield dict(zip(COLUMNS, (*b, group, metric, *figures), strict=True)) | {"enough": enough}

    def against_plain(self) -> pd.DataFrame:
        cells = [cell for cell in self.results.test if cell.fraction == 1 and cell.method != self.baseline]
        rows = [row for cell in cells for row in self.between(cell._replace(method=self.baseline or ""), cell)]
        return _judged(rows).drop(columns="fraction")

    def more_data(self) -> pd.DataFrame:
        """What each cell that was trained on a fraction gains in AUC from all the data."""
        return _judged(
            [
                row | {"fraction": cell.fraction}
                for cell in self.results.test
                if cell.fraction < 1
                for row in self.between(cell, cell._replace(fraction=1.0))
                if row["metric"] not in AT_THRESHOLD
            ]
        )


def _same_rows(a: Scored, b: Scored) -> bool:
    def columns(scored: Scored) -> list[Any]:
        cases = scored.cases
        return [scored.images, cases.label.tolist(), cases.patient.tolist(), cases.attributes[0].codes.tolist()]

    return columns(a) == columns(b)


def _verdict(row: Any) -> str:
    side = "higher" if row.difference > 0 else "lower"
    if not row.enough:
        return "too few cases"
    if row.seeds < 2:
        return "needs more seeds"
    if row.p_holm < LEVEL:
        return side
    agreeing = int(row.p_bootstrap < LEVEL) + int(row.p_seeds < LEVEL)
    return ("no difference shown", "the tests disagree", f"may be {side}")[agreeing]


def _judged(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """The p-value is the larger of the two tests'.

    Each backbone and attribute has two of Holm's families, as it asks two questions: whether a method ranks the cases
    better (the AUCs), and whether it refers other patients (the metrics at the threshold).
    """
    table = pd.DataFrame(rows, columns=[*COLUMNS, "enough"])
    both = table[["p_bootstrap", "p_seeds"]].astype(float).max(axis=1, skipna=False)
    families = [table["backbone"], table["attribute"], table["metric"].isin(AT_THRESHOLD)]
    table["p_holm"] = both.groupby(families).transform(lambda p: holm(p.to_numpy()))
    return table.assign(verdict=[_verdict(row) for row in table.itertuples()]).drop(columns="enough")
