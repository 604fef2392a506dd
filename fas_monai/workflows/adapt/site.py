"""A site's labelled images, read and scored as an evaluation does."""

from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from fas_monai.core.errors import listing
from fas_monai.images.admission import Verdict
from fas_monai.images.admission.appearance import common_modalities
from fas_monai.runs import TrainedModel
from fas_monai.runs.predictor import ImageReader, Predictor, Result
from fas_monai.tables.pigment import add_pigment
from fas_monai.tables.status import COPY
from fas_monai.workflows.adapt.detector import fit_detector, without_outliers
from fas_monai.workflows.adapt.options import AdaptOptions
from fas_monai.workflows.scoring.labelled import check_images, read_labelled, without_seen

_COPY = Verdict("refused", COPY)


class Site:
    """The site's manifest and images. `is_test` marks the rows that are held out for the report.

    `admission` is the adapted model's.
    """

    def __init__(self, options: AdaptOptions, trained: TrainedModel) -> None:
        self.options, self.trained, self.admission = options, trained, trained.admission
        self.manifest = read_labelled(trained, options, needs_attributes=False, trains=True)
        self.rows = np.arange(len(self.manifest.rows))
        check_images(self.manifest, self.rows)

    @cached_property
    def is_test(self) -> np.ndarray:
        return np.full(len(self.rows), self.options.split != "all") & (self.manifest.split == "test")

    def _of_its_modalities(self, results: list[Result]) -> list[Result]:
        """Give `admission` the site's modalities, if its files state any, and refuse the strays of another."""
        images = [result.measurements for result in results]
        if local := common_modalities(list(compress(images, ~self.is_test))):
            self.admission = self.admission.with_modalities(local)
        reasons = [self.admission.other_modality(image.modality) for image in images]
        return [
            Result(Verdict("refused", reason), measurements=result.measurements) if reason else result
            for result, reason in zip(results, reasons, strict=True)
        ]

    def score(self, predictor: Predictor) -> tuple[list[Result], list[str]]:
        """The old model's results, without those of images that it was trained or tuned on, and any cautions.

        The predictor's network then has an outlier detector that suits the site, and the results have its refusals.
        """
        predictor.outliers = None
        assert isinstance(predictor.read, ImageReader)
        predictor.read = replace(predictor.read, admission=self.trained.admission.with_modalities(()))
        results = predictor.predict(self.manifest.paths, features=True)
        add_pigment(self.manifest, [self.trained.kind.pigment(result.measurements) for result in results])
        results, cautions = without_seen(self.trained, self.manifest, self.rows, self._of_its_modalities(results))
        if (old := self.trained.admission.modalities) and old != (new := self.admission.modalities):
            cautions.append(
                f"The old model takes the modality {listing(old)}, and the new one {listing(new)} instead, like the "
                "local images. The old model's figures are from its scores without that refusal."
            )
        # A copy under another patient's id would be scored by a layer that had learned from it.
        owners, people = dict[str, Any](), self.manifest.people()
        for row in np.argsort(self.is_test, kind="stable"):
            if (content := results[row].content) and owners.setdefault(content, people[row]) != people[row]:
                results[row] = Result(_COPY)
        if copies := sum(result.verdict == _COPY for result in results):
            cautions.append(f"Copies of another patient's image, which are left out: {copies:,}.")
        cautions += fit_detector(predictor.network, results, ~self.is_test)
        return without_outliers(predictor.network.outliers, results), cautions
