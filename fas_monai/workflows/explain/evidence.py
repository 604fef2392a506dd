"""What the causes of a gap are tested on, and what a test says."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Literal

import numpy as np
from scipy.special import logit

from fas_monai.audit.cases import Cases
from fas_monai.audit.gaps import Pair
from fas_monai.audit.wording import ends, number
from fas_monai.stats.intervals import Estimate, percentile_interval
from fas_monai.stats.resampling import bootstrap_weights
from fas_monai.tables.attributes import Attribute

# From row weights of shape (replicates, rows) to a value for each replicate.
Statistic = Callable[[np.ndarray], np.ndarray]
Cause = Literal["chance", "case mix", "image quality", "shifted scores", "shortcut", "too few examples", "wrong labels"]
Result = Literal["fits", "cannot tell", "does not fit", "not tested"]

SMALLEST_SHARE = 0.15  # A cause that accounts for less of a gap is not named.


@dataclass(frozen=True)
class ManifestRows:
    """All the rows of a run's manifest.

    `case` is each row's place among the audited cases, or -1. `features` are the last layer's input for the rows
    `encoded`. `columns` has the audited attributes, and the other columns that could be a shortcut.
    """

    label: np.ndarray
    patient: np.ndarray
    trained: np.ndarray
    case: np.ndarray
    columns: dict[str, Attribute]
    encoded: np.ndarray
    features: np.ndarray


@dataclass(frozen=True)
class Evidence:
    """`factors` and `quality`, a measure that is higher for a better image, have a value for each of the cases.

    `specs` has each attribute as a flag would give it, such as age:40:60, under its name.
    """

    cases: Cases
    factors: list[Attribute]
    replicates: int
    seed: int
    quality: np.ndarray | None = None
    cohort: ManifestRows | None = None
    specs: dict[str, str] = field(default_factory=dict)

    @property
    def score(self) -> np.ndarray:
        return self.cases.scores[0]

    @property
    def threshold(self) -> np.ndarray:
        """Each case's. In cross-validation it is that of the case's fold.

        It is infinite where a retake or another output decides otherwise than the score would.
        """
        threshold = np.broadcast_to(np.asarray(self.cases.thresholds[0], float), self.score.shape)
        is_referred = self.cases.decided[0] != 0
        return np.where(is_referred == ~(self.score < threshold), threshold, np.where(is_referred, -np.inf, np.inf))

    def on_logit_scale(self, score: np.ndarray) -> np.ndarray:
        is_probability = np.nanmin(self.score) >= 0 and np.nanmax(self.score) <= 1
        return logit(np.clip(score, 1e-9, 1 - 1e-9)) if is_probability else score

    def resample(self, statistic: Statistic, patient: np.ndarray | None = None) -> np.ndarray:
        """Its observed value, and then its value in each replicate. Every call draws the same patients."""
        patient = self.cases.patient if patient is None else np.unique(patient, return_inverse=True)[1]
        drawn = bootstrap_weights(patient, self.replicates, np.random.default_rng([self.seed, 0]))
        return np.concatenate([statistic(weights) for weights in chain([np.ones((1, len(patient)), np.int32)], drawn)])


def estimate(draws: np.ndarray) -> Estimate:
    """From the observed value and its replicates, of which a few may have drawn no case."""
    replicates = draws[1:][np.isfinite(draws[1:])]
    if np.isnan(draws[0]) or len(replicates) < len(draws) / 2:
        return Estimate(float(draws[0]))
    return Estimate(float(draws[0]), float(replicates.std()), *percentile_interval(replicates))


@dataclass(frozen=True)
class CauseTest:
    """One cause's test. `closed` is the part of the gap that goes with it, and `left` is the rest.

    `factor` is the column that it is about. Of the causes that fit, the one with the largest `weight` is named first.
    That is the share of the gap that it accounts for, where there is one.
    """

    cause: Cause
    result: Result
    text: str
    factor: str = ""
    closed: Estimate = field(default_factory=Estimate)
    weight: float = 0.0
    left: Estimate = field(default_factory=Estimate)
    may_be_a_shortcut: bool = False

    @property
    def title(self) -> str:
        cause = self.cause + " or a shortcut" * self.may_be_a_shortcut
        return f"{cause} ({self.factor})" if self.factor else cause


@dataclass(frozen=True)
class Question:
    """Why is the `metric` lower for one group of an attribute than for another?

    `draws` are those of the gap, from `Evidence.resample`.
    """

    attribute: str
    metric: str
    pair: Pair
    draws: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def worse(self) -> str:
        return self.pair.lower.name

    @property
    def better(self) -> str:
        return self.pair.higher.name

    @cached_property
    def rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The cases of the worse group and of the better one that the metric counts."""
        worse, better = (
            own.ranked if self.metric == "auc" else own.rows for own in (self.pair.lower, self.pair.higher)
        )
        return worse, better

    @property
    def gap(self) -> float:
        return self.pair.difference.value

    def answer(self, cause: Cause, text: str, draws: np.ndarray, factor: str = "", *, holds: bool = True) -> CauseTest:
        """Judge a cause by the draws of the part of the gap that it closes. `holds` is for its other conditions."""
        closed = estimate(draws)
        share = closed.value / self.gap
        result: Result = "does not fit" if not holds or closed.high < self.gap / 3 else "cannot tell"
        if holds and closed.low > 0 and share >= SMALLEST_SHARE:
            result = "fits"
        part = f" That is {share:.0%} of it." if 0 < share < 0.995 else " That is all of it." * (share > 0)
        closes = f"closes {number(closed.value)} of the gap (95% CI {ends(closed.low, closed.high)})."
        return CauseTest(
            cause, result, f"{text} {closes}{part}", factor, closed, min(share, 1.0), estimate(self.draws - draws)
        )
