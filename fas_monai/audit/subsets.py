"""Everyone and each group, with their counts and bootstrapped figures."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fas_monai.audit.cases import Cases
from fas_monai.audit.options import Options
from fas_monai.stats.bootstrap import ModelScores, bootstrap
from fas_monai.stats.groups import UNKNOWN
from fas_monai.stats.intervals import Draws
from fas_monai.stats.metrics import METRICS

WIDEST_INTERVAL = 0.2


@dataclass(frozen=True)
class Subset:
    """`ranked` are those of `rows` that have a score, which the ranking and calibration metrics need.

    `noun` says what a row is.
    """

    name: str
    rows: np.ndarray
    positives: int
    patients: int
    ranked: np.ndarray
    ranked_positives: int
    figures: dict[str, Draws]
    noun: str = "image"

    @property
    def n(self) -> int:
        return len(self.rows)

    @property
    def lacks(self) -> str:
        """The class that the subset lacks, if any. An AUC needs both."""
        if self.positives in (0, self.n):
            return "negative" if self.positives else "positive"
        if self.ranked_positives in (0, len(self.ranked)):
            return "gradable negative" if self.ranked_positives else "gradable positive"
        return ""

    def counts(self, metric: str) -> tuple[int, int]:
        """How many rows the metric rests on, and how many of them are positive."""
        base_metric = metric.removeprefix("es_").removesuffix("_gap").removesuffix("_range")
        of_decisions = ("demographic_parity", "equal_opportunity", "equalised_odds")
        of_all = not METRICS[base_metric].needs_a_score if base_metric in METRICS else base_metric in of_decisions
        return (self.n, self.positives) if of_all else (len(self.ranked), self.ranked_positives)

    def judged(self, metric: str = "auc") -> bool:
        """Whether it has enough cases for this figure to say something."""
        draws = self.figures[metric]
        narrow = metric != "auc" or draws.estimate.high - draws.estimate.low <= WIDEST_INTERVAL
        return draws.enough and narrow


@dataclass(frozen=True)
class Breakdown:
    """The metrics of one attribute's groups. Rows of unknown group do not count in its ES-AUC or its ranges."""

    name: str
    groups: list[Subset]
    unknown: list[Subset]

    def having(self, metric: str) -> list[Subset]:
        return [group for group in self.groups if group.figures[metric].defined]

    def draws(self, metric: str) -> list[Draws]:
        return [group.figures[metric] for group in self.having(metric)]


@dataclass(frozen=True)
class Measured:
    """The metrics of one model."""

    model: ModelScores
    everyone: Subset
    breakdowns: list[Breakdown]


def measure(cases: Cases, options: Options, progress: Callable[[int], object]) -> list[Measured]:
    ranked = cases.ranked
    scored = ranked if cases.has_status else None
    models = [
        ModelScores(
            score, threshold, np.nanmin(score) >= 0 and np.nanmax(score) <= 1, scored, cases.in_folds, decisions
        )
        for score, threshold, decisions in zip(cases.scores, cases.thresholds, cases.decided, strict=True)
    ]
    keys = [(i, code) for i, attribute in enumerate(cases.attributes) for code in np.unique(attribute.codes).tolist()]
    members = [np.flatnonzero(cases.attributes[i].codes == code) for i, code in keys]
    patient = cases.patient

    def subset(name: str, rows: np.ndarray, figures: dict[str, Draws]) -> Subset:
        ranked_rows, people = rows[ranked[rows]], len(np.unique(patient[rows]))
        return Subset(
            name,
            rows,
            int(cases.label[rows].sum()),
            people,
            ranked_rows,
            int(cases.label[ranked_rows].sum()),
            figures,
            cases.noun,
        )

    results = []
    tallied = bootstrap(models, cases.label, patient, members, options.replicates, options.seed, progress)
    for model, (overall, *of_groups) in zip(models, tallied, strict=True):
        breakdowns = [Breakdown(attribute.name, [], []) for attribute in cases.attributes]
        for (i, code), rows, figures in zip(keys, members, of_groups, strict=True):
            if code == UNKNOWN:
                breakdowns[i].unknown.append(subset("unknown", rows, figures))
            else:
                breakdowns[i].groups.append(subset(cases.attributes[i].names[code], rows, figures))
        results.append(Measured(model, subset("", np.arange(len(patient)), overall), breakdowns))
    return results
