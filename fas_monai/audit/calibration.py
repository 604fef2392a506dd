"""Whether the probabilities of everyone and of each group are right, and what acting on them gains."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fas_monai.audit.cases import Cases
from fas_monai.audit.subsets import Measured, Subset
from fas_monai.stats.intervals import FEWEST_PATIENTS, Estimate
from fas_monai.stats.net_benefit import decision_curve, net_benefit
from fas_monai.stats.recalibration import (
    CalibrationCurve,
    calibration_curve,
    calibration_intercept,
    calibration_slope,
    finite_logits,
)

_TOO_FEW = f"undefined: fewer than {FEWEST_PATIENTS} positive or negative patients"
_NO_FIT = "undefined: the scores separate the classes, or do not vary"


@dataclass(frozen=True)
class Calibration:
    """`predicted` is the mean probability, and `observed` the share of positives among the cases that have one."""

    subset: Subset
    predicted: float
    observed: float
    intercept: Estimate = field(default_factory=Estimate)
    slope: Estimate = field(default_factory=Estimate)
    curve: CalibrationCurve | None = None

    @property
    def figures(self) -> Iterator[tuple[str, Estimate, str]]:
        """Its rows of `metrics.csv`."""
        why = _NO_FIT if self.subset.figures["auc"].enough else _TOO_FEW
        for name, estimate in (("calibration_intercept", self.intercept), ("calibration_slope", self.slope)):
            yield name, estimate, why * bool(np.isnan(estimate.value))

    @property
    def reading(self) -> str:
        """What the intervals show, in words."""
        if not self.subset.figures["auc"].enough:
            return "not judged: too few patients"
        faults = {
            "too high": self.intercept.high < 0,
            "too low": self.intercept.low > 0,
            "too extreme": self.slope.high < 1,
            "not extreme enough": self.slope.low > 1,
        }
        return " and ".join(fault for fault, is_shown in faults.items() if is_shown) or "not shown to be off"


Calibrations = dict[tuple[str, str], Calibration]  # By attribute and group, which are empty for everyone.


def calibrate(cases: Cases, measured: Measured, with_curves: int) -> Calibrations:
    """Empty unless the scores are probabilities. Only the first `with_curves` attributes get curves."""
    if not measured.model.probabilities:
        return {}
    logits, patient = finite_logits(measured.model.score), cases.patient

    def of(subset: Subset, has_curve: bool) -> Calibration:
        if not len(rows := subset.ranked):
            return Calibration(subset, np.nan, np.nan)
        means = measured.model.score[rows].mean(), cases.label[rows].mean()
        if not subset.figures["auc"].enough:
            return Calibration(subset, *means)
        data = logits[rows], cases.label[rows], patient[rows]
        curve = calibration_curve(*data) if has_curve else None
        return Calibration(subset, *means, calibration_intercept(*data), calibration_slope(*data), curve)

    return {("", ""): of(measured.everyone, True)} | {
        (breakdown.name, group.name): of(group, index < with_curves)
        for index, breakdown in enumerate(measured.breakdowns)
        for group in breakdown.groups + breakdown.unknown
    }


def net_benefits(cases: Cases, measured: Measured, risk: np.ndarray) -> dict[str, np.ndarray]:
    """Of each way to refer, by its name. A retake counts as referred, as it does in the sensitivity."""
    model, everyone, label = measured.model, measured.everyone.rows, cases.label
    probability = model.score if cases.incomplete is None else np.where(cases.incomplete, np.nan, model.score)
    own = {"The model's own decisions": net_benefit(model.refers(everyone), label, risk)} if model.decides else {}
    return {
        "Refer by the model's probability": decision_curve(probability, label, risk),
        **own,
        "Refer all": net_benefit(np.ones(len(label), bool), label, risk),
        "Refer none": np.zeros(len(risk)),
    }
