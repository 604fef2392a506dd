"""An outlier detector that suits the new site: the old one, or else one that is fitted to the site's images."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from fas_monai.images.admission import OTHER_KIND
from fas_monai.networks import Calibrated
from fas_monai.networks.outliers import OutlierDetector
from fas_monai.runs.predictor import Result
from fas_monai.runs.stacks import StackedScan


def fit_detector(network: Calibrated, results: Sequence[Result], is_fit_row: np.ndarray) -> list[str]:
    """Replace the network's detector if it refuses too many of the rows in `is_fit_row`. Returns any cautions."""
    images = (image for row in compress(results, is_fit_row) for image in (row.stack.scans if row.stack else [row]))
    early = np.array([image.early for image in images if image.logits is not None])
    old = network.outliers
    if not old or not len(early) or old.suits(early) or not (new := OutlierDetector.fit(old.layer, early)):
        return []
    network.outliers = new
    refused = np.count_nonzero(old.distances(early) > old.limit.item())
    return [
        f"The old model would refuse {refused:,} of {len(early):,} local images as unlike its training images. The new "
        "one takes images like the local ones instead, so check that these are of the kind that the model is for. "
        "The old model's figures are from its scores without that refusal."
    ]


def without_outliers(detector: OutlierDetector | None, results: Sequence[Result]) -> list[Result]:
    """Apply the detector to results that were scored without it."""

    def is_outlier(result: Result | StackedScan) -> bool:
        if not detector or result.early is None:
            return False
        return detector.distances(result.early[None])[0] > detector.limit.item()

    def checked(result: Result) -> Result:
        if not (stack := result.stack):
            return Result(OTHER_KIND, measurements=result.measurements) if is_outlier(result) else result
        scans = (scan._replace(verdict=OTHER_KIND, logits=None) if is_outlier(scan) else scan for scan in stack.scans)
        return Result.of_stack(stack.with_scans(scans))

    return list(map(checked, results))
