"""The metrics that an audit gives for everyone and for each group.

A new one is an entry of `METRICS`. Its intervals, its rows in `metrics.csv` and its columns in the report follow.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from fas_monai.stats.calibration import brier_and_excess
from fas_monai.stats.roc import SPECIFICITIES, Curves, ratio

GRADABLE = "gradable_share"


@dataclass(frozen=True)
class Counts:
    """The confusion counts and ROC curves of one set of rows, with a value for each bootstrap replicate.

    `curves` hold the rows that have a score. The counts include retakes, as referred. `hits` and `clears` are the
    true positives and true negatives. `pooled` gives everyone's threshold at a specificity.
    """

    curves: Curves
    pooled: Callable[[float], np.ndarray]
    positives: np.ndarray
    negatives: np.ndarray
    ungradable: np.ndarray
    hits: np.ndarray
    clears: np.ndarray
    retakes: np.ndarray
    positive_retakes: np.ndarray

    @property
    def rows(self) -> np.ndarray:
        return self.positives + self.negatives

    @property
    def referred(self) -> np.ndarray:
        return self.hits + self.negatives - self.clears

    @cached_property
    def calibration(self) -> tuple[np.ndarray, np.ndarray]:
        return brier_and_excess(self.curves)


@dataclass(frozen=True)
class AuditMetric:
    """A value from 0 to 1 for any set of rows.

    Attributes:
        name: its name in `metrics.csv`.
        title: its name in the report.
        compute: its value in each replicate, or NaN where it has none.
        needs: what the table or the flags must give.
        table: the caption of the report's table that shows it.
        has_gap: whether each group also gets its value minus everyone's.
        rests_on: the rows in its denominator. With few patients among them, the score interval is used too.
        is_average: whether it is a mean over cases or pairs of them, as a share and the AUC are, and so gets the logit
            interval.
        gap_title: its gap's name in the report, by default the title followed by "gap".
    """

    name: str
    title: str
    compute: Callable[[Counts], np.ndarray]
    needs: Literal["scores", "probabilities", "threshold", "status", "retakes"] = "threshold"
    table: str = "Decisions at the threshold"
    has_gap: bool = False
    rests_on: Literal["all", "positive", "negative", "referred", "cleared", "rarer class"] = "all"
    is_average: bool = True
    gap_title: str = ""

    @property
    def needs_a_score(self) -> bool:
        """Whether it leaves ungradable images out."""
        return self.needs in ("scores", "probabilities")

    @property
    def columns(self) -> dict[str, str]:
        """Its title, and that of its gap, by their names."""
        gap = {f"{self.name}_gap": self.gap_title or f"{self.title} gap"} if self.has_gap else {}
        return {self.name: self.title} | gap


def _sensitivity_at(name: str, specificity: float) -> AuditMetric:
    def compute(counts: Counts) -> np.ndarray:
        return counts.curves.sensitivity(counts.pooled(specificity))

    return AuditMetric(
        name,
        f"Sensitivity at specificity {specificity:.2f}",
        compute,
        "scores",
        "Ranking",
        has_gap=True,
        rests_on="positive",
        is_average=False,
        gap_title=f"Sensitivity gap at specificity {specificity:.2f}",
    )


def _error(name: str, side: Literal["positive", "negative"], compute: Callable[[Counts], np.ndarray]) -> AuditMetric:
    return AuditMetric(name, name.capitalize(), compute, table="Errors at the threshold", has_gap=True, rests_on=side)


def _calibration(
    name: str, title: str, compute: Callable[[Counts], np.ndarray], is_average: bool = True
) -> AuditMetric:
    return AuditMetric(name, title, compute, "probabilities", "Calibration", is_average=is_average)


METRICS = {
    metric.name: metric
    for metric in (
        AuditMetric("auc", "AUC", lambda c: c.curves.auc(), "scores", "Ranking", has_gap=True, rests_on="rarer class"),
        *(_sensitivity_at(name, specificity) for name, specificity in SPECIFICITIES.items()),
        _error("sensitivity", "positive", lambda c: ratio(c.hits, c.positives)),
        _error("specificity", "negative", lambda c: ratio(c.clears, c.negatives)),
        AuditMetric("ppv", "Positive predictive value", lambda c: ratio(c.hits, c.referred), rests_on="referred"),
        AuditMetric(
            "npv", "Negative predictive value", lambda c: ratio(c.clears, c.rows - c.referred), rests_on="cleared"
        ),
        AuditMetric("accuracy", "Accuracy", lambda c: ratio(c.hits + c.clears, c.rows)),
        AuditMetric("positive_rate", "Positive rate", lambda c: ratio(c.referred, c.rows)),
        AuditMetric("retake_rate", "Retake rate", lambda c: ratio(c.retakes, c.rows), "retakes", "Retakes"),
        AuditMetric(
            "sensitivity_from_retakes",
            "Sensitivity from retakes",
            lambda c: ratio(c.positive_retakes, c.positives),
            "retakes",
            "Retakes",
            rests_on="positive",
        ),
        AuditMetric(
            GRADABLE, "Gradable share", lambda c: 1 - ratio(c.ungradable, c.rows), "status", "Gradable images", True
        ),
        _calibration("brier", "Brier score", lambda c: c.calibration[0]),
        _calibration(
            "calibration_error", "Calibration error", lambda c: np.abs(c.calibration[1]).sum(axis=1), is_average=False
        ),
    )
}
