"""What labelled volumes add to the adaptation of a model of single B-scans."""

from collections.abc import Sequence

import numpy as np

from fas_monai.runs.predictor import Result
from fas_monai.runs.stacks import StackedScan
from fas_monai.runs.threshold_basis import ThresholdBasis
from fas_monai.workflows.adapt.fitting import Fit
from fas_monai.workflows.adapt.layer import Layer


def basis_of(results: Sequence[Result]) -> ThresholdBasis:
    return ThresholdBasis.of([result.b_scan_count for result in results if result.logits is not None] or [1])


def with_fit(result: Result, fit: Fit, layer: Layer) -> Result:
    """A volume's result with the new model's logits for each B-scan. The fit is then a calibration alone."""

    def calibrated(scan: StackedScan) -> StackedScan:
        if scan.logits is None:
            return scan
        return scan._replace(logits=layer.with_ordered_grades(fit(scan.logits[None], np.zeros((1, 0))))[0])

    stack = result.stack
    return result._replace(stack=stack.with_scans(map(calibrated, stack.scans))) if stack else result
