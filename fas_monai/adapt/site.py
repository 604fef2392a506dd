"""A site's labelled images, read and scored as an evaluation does."""

from functools import cached_property
from typing import Any

import numpy as np

from fas_monai.adapt.options import AdaptOptions
from fas_monai.admission import Verdict
from fas_monai.data.manifest import Manifest
from fas_monai.runs import TrainedModel
from fas_monai.runs.evaluation import Evaluation
from fas_monai.runs.predictor import Predictor, Result
from fas_monai.tables.attributes import columns_of
from fas_monai.tables.reading import read_table

_COPY = Verdict("refused", "it is a copy of another patient's image")


class Site(Evaluation):
    """It writes nothing. `is_test` marks the rows that are kept back for the report."""

    def __init__(self, options: AdaptOptions, trained: TrainedModel) -> None:
        self.options, self.trained = options, trained
        self.settings: Any = options
        self.manifest = manifest = self._read_manifest()
        self.places = np.arange(len(manifest.rows))
        for place in (place for place in self.places.tolist() if not manifest.has_image(place)):
            manifest.add_image_problem(place, "there is no such file")
        manifest.problems.raise_any()

    def _read_manifest(self) -> Manifest:
        """A site need not record the attributes that the model was trained with."""
        stored, options = self.trained.settings, self.options
        table = read_table(options.manifest, [options.image_column or "image"], encoding=options.encoding)
        kept = [
            spec
            for spec in stored["attribute"]
            if all(any(map(table.find, columns_of([part]))) for part in spec.split("+"))
        ]
        self.trained.settings = stored | {"attribute": kept}
        try:
            return super()._read_manifest()
        finally:
            self.trained.settings = stored

    @cached_property
    def is_test(self) -> np.ndarray:
        return np.full(len(self.places), self.options.split != "all") & (self.manifest.split == "test")

    def score(self, predictor: Predictor) -> tuple[list[Result], list[str]]:
        """The old model's results, without those of images that it was trained or tuned on, and any cautions."""
        results, cautions = self._without_seen(predictor.predict(self.manifest.paths, features=True))
        # A copy under another patient's id would be scored by a layer that had learned from it.
        owners, people = dict[str, Any](), self.manifest.people()
        for place in np.argsort(self.is_test, kind="stable"):
            if (content := results[place].content) and owners.setdefault(content, people[place]) != people[place]:
                results[place] = Result(_COPY)
        if copies := sum(result.verdict == _COPY for result in results):
            cautions.append(f"Copies of another patient's image, which are left out: {copies:,}.")
        return results, cautions
