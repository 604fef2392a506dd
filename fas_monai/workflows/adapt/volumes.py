"""What labelled volumes add to the adaptation of a model of single B-scans."""

from collections.abc import Callable, Sequence

import numpy as np

from fas_monai.runs.predictor import Result
from fas_monai.runs.threshold_basis import ThresholdBasis


def basis_of(results: Sequence[Result]) -> ThresholdBasis:
    return ThresholdBasis.of([result.b_scan_count for result in results if result.logits is not None] or [1])


def with_logits(result: Result, change: Callable[[np.ndarray], np.ndarray]) -> Result:
    """`change` takes logits in rows. A volume's are changed in each B-scan, and their highest is taken anew."""
    if not (stack := result.stack):
        return result if result.logits is None else result._replace(logits=change(result.logits[None])[0])
    scans = (
        scan if scan.logits is None else scan._replace(logits=change(scan.logits[None])[0]) for scan in stack.scans
    )
    return Result.of_stack(stack.with_scans(scans))
