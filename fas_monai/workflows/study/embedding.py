"""UMAP of the features that enter the last layer, with and without FAS."""

import warnings
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from fas_monai.workflows.study import plots
from fas_monai.workflows.study.grid import Cell
from fas_monai.workflows.study.names import method_name
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.scoring import read_scored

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

    def plot(self, backbone: str, attribute: str) -> Figure | None:
        """Of the first seed and the first fold or site, since each model has features of its own."""
        cells, chosen = [Cell(backbone, attribute, 1.0, method) for method in self.methods], self.results.chosen
        runs = {cell.method: chosen[cell][0].run for cell in cells if cell in chosen}
        if not all(run.folder.features.exists() for run in runs.values()):
            return None
        views = {method: list(read_scored([run], attribute, "test", 20).values()) for method, run in runs.items()}
        tests = {method: scored_views[0] for method, scored_views in views.items() if scored_views}
        if len({tuple(test.images) for test in tests.values()}) != 1:
            return None
        shown = np.logical_and.reduce([test.table.ranked for test in tests.values()])
        if shown.sum() < 5:
            return None
        rows, points = np.random.default_rng(0).permutation(int(shown.sum()))[:_MOST_POINTS], {}
        for method, test in tests.items():
            features = np.load(runs[method].folder.features, allow_pickle=False)  # A row for each image with a score.
            points[f"{backbone}, {method_name(method)}"] = self._embed(features[shown[test.table.ranked]][rows])
        groups = test.table.attributes[0]
        return plots.embeddings(points, replace(groups, codes=groups.codes[shown][rows]))
