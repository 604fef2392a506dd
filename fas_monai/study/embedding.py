"""UMAP of the features that enter the last layer, with and without FAS."""

import warnings
from dataclasses import replace

import numpy as np

from fas_monai.study import plots
from fas_monai.study.grid import Cell
from fas_monai.study.results import Results

_MOST_POINTS = 2000


class Embeddings:
    def __init__(self, results: Results, baseline: str | None) -> None:
        self.results = results
        fas = [entry.name for entry in results.grid.study.methods if entry.settings["method"] == "fas"]
        self.methods = [name for name in (baseline, *fas[:1]) if name]
        self._points: dict[bytes, np.ndarray] = {}

    def _embed(self, features: np.ndarray) -> np.ndarray:
        from umap import UMAP

        # A linear head on a frozen backbone has the same features under every method.
        if (key := features.tobytes()) not in self._points:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                mapper = UMAP(n_neighbors=min(15, len(features) - 1), init="random", random_state=0)
                self._points[key] = mapper.fit_transform(features)
        return self._points[key]

    def plot(self, backbone: str, attribute: str) -> str | None:
        cells = [Cell(backbone, attribute, 1.0, method) for method in self.methods]
        trials = {cell.method: self.results.chosen[cell][0] for cell in cells if cell in self.results.chosen}
        tests = [self.results.test[trial.cell][trial.seed] for trial in trials.values()]
        if not tests or tests[0].counted.sum() < 5 or tests[0].images != tests[-1].images:
            return None
        if not all(trial.run.folder.features.exists() for trial in trials.values()):
            return None
        groups = tests[0].cases.attributes[0]
        rows = np.random.default_rng(0).permutation(len(groups.codes))[:_MOST_POINTS]
        points = {}
        for (method, trial), test in zip(trials.items(), tests, strict=True):
            features = np.load(trial.run.folder.features, allow_pickle=False)  # A row for each image with a score.
            points[f"{backbone}, {method}"] = self._embed(features[test.counted[test.table.ranked]][rows])
        return plots.embeddings(points, replace(groups, codes=groups.codes[rows]))
