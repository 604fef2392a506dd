"""Every figure of every set of rows, observed and in each bootstrap replicate. Rows are sorted only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fas_monai.stats.calibration import brier_and_excess
from fas_monai.stats.intervals import Draws, less_noise, make_draws
from fas_monai.stats.power import auc_variance, share_variance
from fas_monai.stats.resampling import bootstrap_weights
from fas_monai.stats.roc import SPECIFICITIES, Curves, Ranking, ratio


@dataclass(frozen=True)
class Model:
    """A model's scores, with NaN for an ungradable image. That, or a score at or above `threshold`, is a referral.

    `ranked` marks the rows of the ranking and calibration metrics, which all need a score. With it, the share of
    gradable rows is a metric too.
    """

    score: np.ndarray
    threshold: float | None = None
    probabilities: bool = False
    ranked: np.ndarray | None = None

    def refers(self, rows: np.ndarray) -> np.ndarray:
        return ~(self.score[rows] < (np.inf if self.threshold is None else self.threshold))

    def split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the rows that are ranked, and the others."""
        return (rows, rows[:0]) if self.ranked is None else (rows[self.ranked[rows]], rows[~self.ranked[rows]])


DECISIONS = ("sensitivity", "specificity", "ppv", "npv", "accuracy", "positive_rate")
GRADABLE = "gradable_share"


def _decisions(hits: np.ndarray, clears: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> dict:
    rows, flagged = positives + negatives, hits + negatives - clears
    return {
        "sensitivity": ratio(hits, positives),
        "specificity": ratio(clears, negatives),
        "ppv": ratio(hits, flagged),
        "npv": ratio(clears, rows - flagged),
        "accuracy": ratio(hits + clears, rows),
        "positive_rate": ratio(flagged, rows),
    }


class _Tally:
    """Collects one model's figures for one set of rows. The first weights that it sees must be all ones."""

    def __init__(self, model: Model, label: np.ndarray, rows: np.ndarray) -> None:
        self.ranked, others = model.split(rows)
        self.model, self.rows, self.ranking = model, rows, Ranking(model.score, label, self.ranked)
        self.positive = label[rows].astype(bool)
        positive, referred = label[others].astype(bool), model.refers(others)
        kinds = (positive & referred, ~positive & ~referred, positive, ~positive, np.isnan(model.score[others]))
        self.unranked = [others[kind] for kind in kinds]
        self.parts: list[dict[str, np.ndarray]] = []

    def add(self, weights: np.ndarray, curves: Curves, pooled: dict[str, np.ndarray]) -> None:
        figures = {"auc": curves.auc()} | {name: curves.sensitivity(cut) for name, cut in pooled.items()}
        hits, clears, positives, negatives, ungradable = (weights[:, rows].sum(axis=1) for rows in self.unranked)
        positives, negatives = positives + curves.positives, negatives + curves.negatives
        if (threshold := self.model.threshold) is not None:
            hits, clears = hits + curves.true_positives(threshold), clears + curves.true_negatives(threshold)
            figures |= _decisions(hits, clears, positives, negatives)
        if self.model.ranked is not None:
            figures[GRADABLE] = 1 - ratio(ungradable, positives + negatives)
        if self.model.probabilities:
            figures["brier"], excess = brier_and_excess(curves)
            if not self.parts:
                self.excess = excess
            figures["calibration_error"] = np.abs(excess).sum(axis=1)
            figures["calibration_noise"] = np.abs(excess - self.excess).sum(axis=1)
        self.parts.append(figures)

    def draws(self, patient: np.ndarray, rng: np.random.Generator) -> dict[str, Draws]:
        def people(rows: np.ndarray) -> int:
            return len(np.unique(patient[rows]))

        values = {name: np.concatenate([part[name] for part in self.parts]) for name in self.parts[0]}
        noise = values.pop("calibration_noise", None)
        positives, negatives = people(self.ranking.positives), people(self.ranking.negatives)
        cases = dict.fromkeys(values, people(self.rows)) | dict.fromkeys(SPECIFICITIES, positives)
        cases |= dict.fromkeys(("brier", "calibration_error"), people(self.ranked)) | {"auc": min(positives, negatives)}
        if self.model.threshold is not None:
            flagged = self.model.refers(self.rows)
            bases = {"sensitivity": self.positive, "specificity": ~self.positive, "ppv": flagged, "npv": ~flagged}
            cases |= {name: people(self.rows[own]) for name, own in bases.items()}
        variances = {name: share_variance(cases[name]) for name in values} | {"auc": auc_variance(positives, negatives)}
        result = {name: make_draws(values[name], cases[name], variances[name], rng) for name in values}
        if noise is not None and result["calibration_error"].defined:
            error = result["calibration_error"]
            # With few rows the replicates hardly vary, and the widened ones show the noise better.
            noise = np.fmax(noise, np.abs(error.widened - error.plain))[1:]
            result["calibration_error"] = replace(error, estimate=less_noise(error.estimate, noise))
        return result


def bootstrap(
    models: Sequence[Model],
    label: np.ndarray,
    patient: np.ndarray,
    subsets: Sequence[np.ndarray],
    replicates: int,
    seed: int,
    progress: Callable[[int], object],
) -> list[list[dict[str, Draws]]]:
    """For each model, the figures of all rows and then of each subset. All models see the same draws of patients."""
    tallies = [[_Tally(model, label, rows) for rows in (np.arange(len(label)), *subsets)] for model in models]
    drawn = bootstrap_weights(patient, replicates, np.random.default_rng([seed, 0]))
    for i, weights in enumerate(chain([np.ones((1, len(label)), np.int32)], drawn)):
        for everyone, *others in tallies:
            curves = Curves(everyone.ranking, weights)
            pooled = {name: curves.threshold_at(specificity) for name, specificity in SPECIFICITIES.items()}
            everyone.add(weights, curves, pooled)
            for tally in others:
                tally.add(weights, Curves(tally.ranking, weights), pooled)
        progress(len(weights) if i else 0)
    rng = np.random.default_rng([seed, 1])
    return [[tally.draws(patient, rng) for tally in own] for own in tallies]
