"""Whether an attribute's groups differ in a metric: a gap, no gap that matters, or too few cases to tell."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fas_monai.audit.subsets import Breakdown, Measured, Subset
from fas_monai.audit.wording import NAMES, Conclusion, number, rounded_up, with_interval
from fas_monai.core.errors import listing
from fas_monai.stats.intervals import Estimate
from fas_monai.stats.metrics import GRADABLE
from fas_monai.stats.pairwise import all_pairs

TESTED = ("auc", "sensitivity", "specificity", GRADABLE)
_MOST_PAIRS = 3


@dataclass(frozen=True)
class Pair:
    lower: Subset
    higher: Subset
    difference: Estimate

    @property
    def bound(self) -> float:
        """The largest gap, in either direction, that its interval allows."""
        return max(self.difference.high, -self.difference.low)


@dataclass(frozen=True)
class Gap:
    """`pairs` start with the clearest gap. `bound` is the largest gap that their intervals allow."""

    breakdown: Breakdown
    metric: str
    kind: Literal["shown", "bounded", "open"]
    pairs: list[Pair]
    bound: float

    @classmethod
    def of(cls, breakdown: Breakdown, metric: str, margin: float, views: int = 1) -> "Gap":
        groups = breakdown.having(metric)
        if len(groups) < 2:
            return cls(breakdown, metric, "open", [], 1.0)
        found = all_pairs(breakdown.draws(metric), metric, views)
        pairs, extent = [Pair(groups[j], groups[i], found.pair(i, j)) for i, j in found.ranked()], found.range
        if extent.high <= margin and len(groups) == len(breakdown.groups):
            return cls(breakdown, metric, "bounded", pairs, extent.high)
        return cls(breakdown, metric, "shown" if extent.low > 0 else "open", pairs, extent.high)

    @property
    def name(self) -> str:
        return f"{NAMES[self.metric]} by {self.breakdown.name}"

    @property
    def pair(self) -> Pair:
        """The pair of groups to report: the clearest gap, or else the largest difference."""
        return self.pairs[0] if self.kind == "shown" else max(self.pairs, key=lambda pair: pair.difference.value)

    @property
    def answer(self) -> str:
        if self.kind == "bounded":
            return f"no gap larger than {rounded_up(self.bound)}"
        return "a gap" if self.kind == "shown" else "too few cases to tell"

    def value_of(self, group: Subset) -> str:
        return f"{number(group.figures[self.metric].estimate.value)} for {group.name}"

    def _describe(self, pair: Pair) -> str:
        values = f"{self.value_of(pair.lower)} and {self.value_of(pair.higher)}"
        return f"It is {values}, a difference of {with_interval(pair.difference)}."

    def _sentences(self) -> Iterator[str]:
        if not self.pairs:
            yield (
                "Fewer than two groups have this metric." if len(self.breakdown.groups) > 1 else "It needs two groups."
            )
            return
        shown = [pair for pair in self.pairs if pair.difference.low > 0] if self.kind == "shown" else [self.pair]
        for pair in shown[:_MOST_PAIRS]:
            yield self._describe(pair)
        if len(shown) > _MOST_PAIRS:
            yield f"In all, {len(shown):,} pairs of groups differ."
        if self.kind == "open":
            if (widest := max(self.pairs, key=lambda pair: pair.bound)) is not self.pair:
                yield self._describe(widest)
            between = f"{widest.lower.name} and {widest.higher.name}"
            yield f"A gap of up to {number(widest.bound)} is possible between {between}."
        if lacking := [group.name for group in self.breakdown.groups if not group.figures[self.metric].defined]:
            yield f"It is undefined for {listing(lacking)}."

    def finding(self) -> Conclusion:
        return Conclusion(self.kind, f"{self.name}: {self.answer}.", " ".join(self._sentences()))


def find_gaps(measured: Measured, margin: float, views: int = 1) -> list[list[Gap]]:
    """A row for each attribute, and a column for each metric that the audit has."""
    everyone = measured.everyone
    metrics = [metric for metric in TESTED if metric in everyone.figures]
    if len(everyone.ranked) == everyone.n:  # Where nothing was ungradable, no group can have more of it.
        metrics = [metric for metric in metrics if metric != GRADABLE]
    return [[Gap.of(breakdown, metric, margin, views) for metric in metrics] for breakdown in measured.breakdowns]
