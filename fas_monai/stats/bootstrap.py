"""Every metric of every set of rows, observed and in each bootstrap replicate. Rows are sorted only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import TypeAlias

import numpy as np

from fas_monai.stats.intervals import Draws, allowing_for_folds, less_noise, make_draws
from fas_monai.stats.metrics import METRICS, AuditMetric, Counts
from fas_monai.stats.power import auc_variance, share_variance
from fas_monai.stats.resampling import bootstrap_weights
from fas_monai.stats.roc import Curves, Ranking

Threshold: TypeAlias = float | np.ndarray | None  # An array has one for each row.


def decide(score: np.ndarray, threshold: Threshold) -> np.ndarray:
    """1 for a score at or above the threshold, 0 for one below it, and NaN for no score."""
    return np.where(np.isnan(score), np.nan, score >= (np.inf if threshold is None else threshold))


@dataclass(frozen=True)
class ModelScores:
    """A model's scores, with NaN for an image without a result.

    `decisions` are 1 for a referral, 0 for none and NaN for a retake, which counts as referred. Without them, they
    follow from `threshold`. `ranked` marks the rows of the ranking and calibration metrics, which all need a score.
    With it, the share of gradable rows is a metric too. With `in_folds`, the scores are pooled from a cross-validation.
    """

    score: np.ndarray
    threshold: Threshold = None
    probabilities: bool = False
    ranked: np.ndarray | None = None
    in_folds: bool = False
    decisions: np.ndarray | None = None

    @property
    def decides(self) -> bool:
        return self.threshold is not None or self.decisions is not None

    @cached_property
    def decided(self) -> np.ndarray:
        return decide(self.score, self.threshold) if self.decisions is None else self.decisions

    @property
    def metrics(self) -> list[AuditMetric]:
        has = {"threshold": self.decides, "status": self.ranked is not None}
        has |= {"retakes": self.decides and (has["status"] or bool(np.isnan(self.decided).any()))}
        has |= {"scores": True, "probabilities": self.probabilities}
        return [metric for metric in METRICS.values() if has[metric.needs]]

    def refers(self, rows: np.ndarray) -> np.ndarray:
        return self.decided[rows] != 0

    def split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split `rows` into the ranked ones and the others."""
        return (rows, rows[:0]) if self.ranked is None else (rows[self.ranked[rows]], rows[~self.ranked[rows]])


class _Tally:
    """Collects one model's metrics for one set of rows. The first weights that it sees must be all ones."""

    def __init__(self, model: ModelScores, label: np.ndarray, rows: np.ndarray) -> None:
        self.ranked, others = model.split(rows)
        self.model, self.rows, self.ranking = model, rows, Ranking(model.score, label, self.ranked)
        self.label, self.metrics = label, model.metrics
        positive, referred, is_retake = label[rows].astype(bool), model.refers(rows), np.isnan(model.decided[rows])
        # Only errors, retakes and unranked rows are summed, as they are few. The other counts follow by subtraction.
        self.counted_rows = [others[label[others] == kind] for kind in (1, 0)] + [others[np.isnan(model.score[others])]]
        self.counted_rows += [
            rows[kind] for kind in (positive & ~referred, ~positive & referred, is_retake, is_retake & positive)
        ]
        self.parts: list[dict[str, np.ndarray]] = []

    def add(self, weights: np.ndarray, curves: Curves, pooled: Callable[[float], np.ndarray]) -> None:
        positives, negatives, ungradable, missed, false_alarms, *retakes = (
            weights[:, rows].sum(axis=1) for rows in self.counted_rows
        )
        positives, negatives = positives + curves.positives, negatives + curves.negatives
        counts = Counts(
            curves, pooled, positives, negatives, ungradable, positives - missed, negatives - false_alarms, *retakes
        )
        values = {metric.name: metric.compute(counts) for metric in self.metrics}
        if self.model.probabilities:
            _, excess = counts.calibration
            if not self.parts:
                self.excess = excess
            values["calibration_noise"] = np.abs(excess - self.excess).sum(axis=1)
        self.parts.append(values)

    def draws(self, patient: np.ndarray, rng: np.random.Generator) -> dict[str, Draws]:
        @cache
        def patients(scored: bool, side: str) -> int:
            rows = self.ranked if scored else self.rows
            positive, referred = self.label[rows].astype(bool), self.model.refers(rows)
            sides = {"positive": positive, "negative": ~positive, "referred": referred, "cleared": ~referred}
            return len(np.unique(patient[rows if side == "all" else rows[sides[side]]]))

        values = {name: np.concatenate([part[name] for part in self.parts]) for name in self.parts[0]}
        noise, result = values.get("calibration_noise"), {}
        for metric in self.metrics:
            if metric.rests_on == "rarer class":
                classes = patients(metric.needs_a_score, "positive"), patients(metric.needs_a_score, "negative")
                cases, variance = min(classes), auc_variance(*classes)
            else:
                variance = share_variance(cases := patients(metric.needs_a_score, metric.rests_on))
            result[metric.name] = make_draws(values[metric.name], cases, variance, rng, metric.is_average)
        if self.model.in_folds:
            result["auc"] = replace(result["auc"], estimate=allowing_for_folds(result["auc"].estimate))
        if noise is not None and result["calibration_error"].defined:
            error = result["calibration_error"]
            # With few rows the replicates hardly vary, and the widened ones show the noise better.
            noise = np.fmax(noise, np.abs(error.widened - error.plain))[1:]
            result["calibration_error"] = replace(error, estimate=less_noise(error.estimate, noise))
        return result


def bootstrap(
    models: Sequence[ModelScores],
    label: np.ndarray,
    patient: np.ndarray,
    subsets: Sequence[np.ndarray],
    replicates: int,
    seed: int,
    progress: Callable[[int], object],
) -> list[list[dict[str, Draws]]]:
    """For each model, the metrics of all rows and then of each subset. All models see the same draws of patients."""
    tallies = [[_Tally(model, label, rows) for rows in (np.arange(len(label)), *subsets)] for model in models]
    drawn = bootstrap_weights(patient, replicates, np.random.default_rng([seed, 0]))
    for i, weights in enumerate(chain([np.ones((1, len(label)), np.int32)], drawn)):
        for everyone, *others in tallies:
            curves = Curves(everyone.ranking, weights)
            pooled = cache(curves.threshold_at)
            everyone.add(weights, curves, pooled)
            for tally in others:
                tally.add(weights, Curves(tally.ranking, weights), pooled)
        progress(len(weights) if i else 0)
    rng = np.random.default_rng([seed, 1])
    return [[tally.draws(patient, rng) for tally in of_model] for of_model in tallies]
