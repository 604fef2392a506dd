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
    """A model's scores. One at or above `threshold` is a positive decision."""

    score: np.ndarray
    threshold: float | None = None
    probabilities: bool = False


def _at_threshold(curves: Curves, threshold: float) -> dict[str, np.ndarray]:
    hits, clears = curves.true_positives(threshold), curves.true_negatives(threshold)
    rows, flagged = curves.positives + curves.negatives, hits + curves.negatives - clears
    return {
        "sensitivity": ratio(hits, curves.positives),
        "specificity": ratio(clears, curves.negatives),
        "ppv": ratio(hits, flagged),
        "npv": ratio(clears, rows - flagged),
        "accuracy": ratio(hits + clears, rows),
        "positive_rate": ratio(flagged, rows),
    }


class _Tally:
    """Collects one model's figures for one set of rows. The first weights that it sees must be all ones."""

    def __init__(self, model: Model, label: np.ndarray, rows: np.ndarray) -> None:
        self.model, self.rows, self.ranking = model, rows, Ranking(model.score, label, rows)
        self.parts: list[dict[str, np.ndarray]] = []

    def add(self, curves: Curves, pooled: dict[str, np.ndarray]) -> None:
        figures = {"auc": curves.auc()} | {name: curves.sensitivity(cut) for name, cut in pooled.items()}
        if self.model.threshold is not None:
            figures |= _at_threshold(curves, self.model.threshold)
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
        cases = dict.fromkeys(values, people(self.rows)) | dict.fromkeys(("sensitivity", *SPECIFICITIES), positives)
        cases |= {"auc": min(positives, negatives), "specificity": negatives}
        if self.model.threshold is not None:
            flagged = self.model.score[self.rows] >= self.model.threshold
            cases |= {"ppv": people(self.rows[flagged]), "npv": people(self.rows[~flagged])}
        variances = {name: share_variance(cases[name]) for name in values} | {"auc": auc_variance(positives, negatives)}
        result = {name: make_draws(values[name], cases[name], variances[name], rng) for name in values}
        if noise is not None:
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
            everyone.add(curves, pooled)
            for tally in others:
                tally.add(Curves(tally.ranking, weights), pooled)
        progress(len(weights) if i else 0)
    rng = np.random.default_rng([seed, 1])
    return [[tally.draws(patient, rng) for tally in own] for own in tallies]
