"""The data on which the causes of a gap are tested, and the result of a test."""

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

    `case` is each row's index among the audited cases, or -1. `features` are the last layer's input for the rows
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
    """The audited cases, and what else the tests of causes can use.

    `factors` are the columns of `--by`, and `quality` is a measure that is higher for a better image. Both have a value
    for each case. `specs` maps each attribute's name to its spelling in a flag, such as age:40:60.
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
        """Each case's decision threshold. In cross-validation it is that of the case's fold.

        Where a retake or another output overrules the score, it is -inf or inf, so that it reproduces the decision.
        """
        threshold = np.broadcast_to(np.asarray(self.cases.thresholds[0], float), self.score.shape)
        is_referred = self.cases.decided[0] != 0
        return np.where(is_referred == ~(self.score < threshold), threshold, np.where(is_referred, -np.inf, np.inf))

    def on_logit_scale(self, score: np.ndarray) -> np.ndarray:
        is_probability = np.nanmin(self.score) >= 0 and np.nanmax(self.score) <= 1
        return logit(np.clip(score, 1e-9, 1 - 1e-9)) if is_probability else score

    def resample(self, statistic: Statistic, patient: np.ndarray | None = None) -> np.ndarray:
        """The statistic's observed value, followed by its bootstrap replicates. Every call draws the same patients."""
        patient = self.cases.patient if patient is None else np.unique(patient, return_inverse=True)[1]
        drawn = bootstrap_weights(patient, self.replicates, np.random.default_rng([self.seed, 0]))
        return np.concatenate([statistic(weights) for weights in chain([np.ones((1, len(patient)), np.int32)], drawn)])


def estimate(draws: np.ndarray) -> Estimate:
    """A percentile interval from the output of `Evidence.resample`. There is none if half the replicates are NaN."""
    replicates = draws[1:][np.isfinite(draws[1:])]
    if np.isnan(draws[0]) or len(replicates) < len(draws) / 2:
        return Estimate(float(draws[0]))
    return Estimate(float(draws[0]), float(replicates.std()), *percentile_interval(replicates))


@dataclass(frozen=True)
class CauseTest:
    """The result of testing one cause. `closed` is the part of the gap that it accounts for, and `left` the rest.

    `factor` is the column that was tested. Of the causes that fit, the one with the largest `weight` is named first.
    The weight is `closed` as a share of the gap, where the test measures that.
    """

    cause: Cause
    result: Result
    text: str
    factor: str = ""
    closed: Estimate = field(default_factory=Estimate)
    weight: float = 0.0
    left: Estimate = field(default_factory=Estimate)
    may_be_a_shortcut: bool = False

    def shares_of(self, gap: float) -> np.ndarray:
        """`closed` and the ends of its interval."""
        return np.array([self.closed.value, self.closed.low, self.closed.high]) / gap

    @property
    def title(self) -> str:
        cause = self.cause + " or a shortcut" * self.may_be_a_shortcut
        return f"{cause} ({self.factor})" if self.factor else cause


@dataclass(frozen=True)
class Question:
    """Why is the `metric` lower for one group of an attribute than for another?

    `draws` holds the observed gap and its replicates, from `Evidence.resample`.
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
            group.ranked if self.metric == "auc" else group.rows for group in (self.pair.lower, self.pair.higher)
        )
        return worse, better

    @property
    def gap(self) -> float:
        return self.pair.difference.value

    def judge(self, cause: Cause, text: str, draws: np.ndarray, factor: str = "", *, holds: bool = True) -> CauseTest:
        """Judge a cause by the `draws` of the part of the gap that it closes. It never fits unless `holds` is true."""
        closed = estimate(draws)
        share = closed.value / self.gap
        result: Result = "does not fit" if not holds or closed.high < self.gap / 3 else "cannot tell"
        if holds and closed.low > 0 and share >= SMALLEST_SHARE:
            result = "fits"
        part = f" That is {share:.0%} of it." if 0 < share < 0.995 else " That is all of it." * (share > 0)
        closes = f"narrows the gap by {number(closed.value)} (95% CI {ends(closed.low, closed.high)})."
        return CauseTest(
            cause, result, f"{text} {closes}{part}", factor, closed, min(share, 1.0), estimate(self.draws - draws)
        )
