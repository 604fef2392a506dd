"""A model against a reader in plain sentences. Sensitivity and specificity are co-primary endpoints."""

from collections.abc import Iterator
from typing import Any, Literal

from fas_monai.audit.comparison_verdict import HOW_GOOD_IS_EACH, errors_of_each, for_whom
from fas_monai.audit.differences import Differences, change_with_interval, shown_as
from fas_monai.audit.wording import WHAT_NEXT, Conclusion

ENDPOINTS = ("sensitivity", "specificity")
Outcome = Literal["non-inferior", "inconclusive", "inferior"]


def outcome_of(row: Any, margin: float) -> Outcome:
    return "non-inferior" if row.ci_low > -margin else "inferior" if row.ci_high < -margin else "inconclusive"


def _endpoints(differences: Differences, outcome: Outcome) -> str:
    """The names of the endpoints that have this outcome."""
    rows, margin = differences.overall, differences.margin
    return " and ".join(name for name in ENDPOINTS if margin and outcome_of(rows[name], margin) == outcome)


def _lead(differences: Differences) -> Conclusion:
    (reader, model), (sensitivity, specificity) = differences.names, differences.overall.values()
    reader = "the reader" if reader.casefold() == "reader" else f"the reader '{reader}'"
    figures = (
        f"the model's sensitivity differs by {change_with_interval(sensitivity, 'percentage points')} "
        f"and its specificity by {change_with_interval(specificity)}."
    )
    if differences.margin is None:
        found = f"{shown_as('sensitivity', sensitivity.b)} of {differences.everyone.noun}s with {differences.finding}"
        lead = f"The model '{model}' finds {found}, and {reader} {shown_as('sensitivity', sensitivity.a)}:"
        return Conclusion("fact", lead, figures)
    kind: Literal["shown", "open", "bounded"]
    if _endpoints(differences, "inferior"):
        kind, claim = "shown", "is inferior"
    elif _endpoints(differences, "inconclusive"):
        kind, claim = "open", "is not shown to be non-inferior"
    else:
        kind, claim = "bounded", "is non-inferior"
    margin = f"{100 * differences.margin:g}-point margin"
    lead = f"The model '{model}' {claim} to {reader} for {differences.finding}, at a {margin}:"
    return Conclusion(kind, lead, figures)


def _what_next(differences: Differences) -> str:
    if differences.margin is None:
        return (
            "No margin was given, so non-inferiority was not tested. Pass the largest loss that your protocol accepts, "
            "such as --margin 0.05 for 5 points. It must not be chosen from these results."
        )
    points = f"{100 * differences.margin:g} points"
    if failed := _endpoints(differences, "inferior"):
        return (
            f"Do not use the model in the reader's place: it loses more than {points} of {failed}. "
            "If you change its threshold, test it again on new patients."
        )
    if unsure := _endpoints(differences, "inconclusive"):
        hopeless = any(row.difference <= -differences.margin for row in differences.overall.values())
        remedy = "The estimate itself is beyond the margin, so improve the model before you test more patients."
        remedy = remedy if hopeless else "A new study with more patients could settle it."
        return f"Do not claim non-inferiority: a loss of more than {points} of {unsure} is not ruled out. {remedy}"
    groups = " Report the groups for which it is worse, too." * bool(differences.losses(1))
    return (
        f"A loss of more than {points} is ruled out for both sensitivity and specificity. You can report that for "
        f"this reader, if the margin was set beforehand.{groups}"
    )


def reader_verdict(differences: Differences, threshold: str) -> Iterator[Conclusion]:
    """The first line is the whole answer in one sentence. `threshold` says where the model's came from."""
    yield _lead(differences)
    yield errors_of_each(differences)
    yield Conclusion("fact", "", threshold, heading=HOW_GOOD_IS_EACH)
    yield from for_whom(differences)
    yield Conclusion("fact", "", _what_next(differences), heading=WHAT_NEXT)
