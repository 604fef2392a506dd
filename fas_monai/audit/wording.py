"""How the reports name metrics and print numbers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from fas_monai.stats.intervals import Estimate
from fas_monai.stats.metrics import METRICS

LEVEL = 0.05
MARGIN = 0.05  # The smallest gap that matters, unless the user says otherwise.

# The three questions that a report's first screen answers.
HOW_GOOD, FOR_WHOM, WHAT_NEXT = "How good is it?", "For whom is it worse?", "What to do next"

NAMES = {
    **{name: title for metric in METRICS.values() for name, title in metric.columns.items()},
    "es_auc": "ES-AUC",
    "es_auc_chance": "ES-AUC by chance",
    "worst_group_auc": "Worst group's AUC",
    "auc_range": "Highest minus lowest AUC",
    "mean_disparity": "Mean disparity",
    "max_disparity": "Max disparity",
    "es_sensitivity_at_spec90": "ES-sensitivity at specificity 0.90",
    "es_sensitivity_at_spec95": "ES-sensitivity at specificity 0.95",
    "specificity_range": "Highest minus lowest specificity",
    "es_accuracy": "ES-accuracy",
    "demographic_parity": "Demographic parity difference",
    "equal_opportunity": "Equal opportunity difference",
    "equalised_odds": "Equalised odds difference",
    "gradable_share_range": "Highest minus lowest gradable share",
    "calibration_intercept": "Calibration intercept",
    "calibration_slope": "Calibration slope",
}


@dataclass(frozen=True)
class Conclusion:
    """`shown` is a gap or a difference, `bounded` one that is no larger than a stated size.

    `subject` stands for the conclusion in a verdict that lists several. In a page's verdict it stands under
    `heading`, and ends with a `command` to copy.
    """

    kind: Literal["fact", "shown", "bounded", "open", "caution"]
    lead: str
    text: str
    subject: str = ""
    heading: str = ""
    command: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.lead, self.text, self.command)))


def under_headings(verdict: Iterable[Conclusion]) -> list[tuple[str, list[Conclusion]]]:
    return [(heading, list(lines)) for heading, lines in groupby(verdict, lambda line: line.heading)]


def by_source(cautions: Mapping[str, Iterable[str]]) -> list[str]:
    """Each caution once, after the names of the findings or folds that have it."""
    sources = defaultdict(list)
    for source, texts in cautions.items():
        for text in texts:
            sources[text].append(source)
    return [f"{', '.join(names)}: {text}" for text, names in sources.items()]


def number(value: float, sign: str = "") -> str:
    return "undefined" if math.isnan(value) else f"{value:{sign}z.3f}"


def brief(metric: str, value: float) -> str:
    """For a first screen: an AUC with two decimals, and a share as a percentage. Only perfection prints as such."""
    if metric == "auc":
        return f"{value:.3f}" if 0.995 <= value < 0.9995 else f"{value:.2f}"
    return f"{value:.1%}" if 0.995 <= value < 0.9995 else f"{value:.0%}"


def gap_size(metric: str, gap: float, unit: bool = True) -> str:
    """With one more digit where a gap would otherwise print as zero."""
    extra = int(abs(gap) < 0.01)
    return f"{gap:z.{2 + extra}f}" if metric == "auc" else f"{100 * gap:z.{extra}f}{' points' * unit}"


def threshold(value: float | str) -> str:
    return f"each row's value of '{value}'" if isinstance(value, str) else f"{value:.6g}"


def positive_decision(given: float | str | None, column: str | None) -> str:
    """What counted as a positive decision, in words."""
    if column:
        return f"A yes in the column '{column}'"
    return "" if given is None else f"A score of {threshold(given)} or more"


def at_threshold(value: float | np.ndarray | None) -> str:
    if value is None:
        return "the model's own decisions"
    return "each image's own threshold" if isinstance(value, np.ndarray) else f"threshold {value:.4g}"


def rounded_up(bound: float) -> str:
    return number(math.ceil(bound * 1000) / 1000)


def in_a_sentence(metric: str) -> str:
    name = NAMES[metric]
    return name if name[1].isupper() else name[0].lower() + name[1:]


def ends(low: float, high: float, sign: str = "") -> str:
    if math.isnan(low):
        return ""
    return f"{number(low, sign)} or more" if math.isnan(high) else f"{number(low, sign)} to {number(high, sign)}"


def with_interval(estimate: Estimate, sign: str = "") -> str:
    return f"{number(estimate.value, sign)} (95% CI {ends(estimate.low, estimate.high, sign)})"


def p_value(p: float) -> str:
    return "" if math.isnan(p) else "< 0.001" if p < 0.001 else f"{p:.3f}"


def p_is(p: float) -> str:
    return f"p {p_value(p)}" if p < 0.001 else f"p = {p_value(p)}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
