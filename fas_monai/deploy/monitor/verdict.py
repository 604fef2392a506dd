"""The monitor's first screen: whether anything has changed, how good the model is, and what to do next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from scipy.stats import binomtest

from fas_monai.audit.advice import as_typed
from fas_monai.audit.verdict import clearest_first, for_whom, where
from fas_monai.audit.wording import HOW_GOOD, MARGIN, WHAT_NEXT, Conclusion, brief, count
from fas_monai.core.errors import listing
from fas_monai.deploy.monitor.diagnoses import Followup
from fas_monai.deploy.monitor.drift import START, Alert, DriftTest, recent_since
from fas_monai.deploy.monitor.wording import month_name
from fas_monai.stats.drift import FEWEST

_CHANGED = "Has anything changed?"
MOST_ALERTS, _MOST_GAPS = 2, 2


def rate_tiles(visits: pd.DataFrame, has_referral: bool) -> list[tuple[str, str, str, str]]:
    """The shares of the last three months' visits, with Wilson's intervals."""
    recent = visits[visits["month"] >= (since := recent_since(visits))]
    marks = {"Referred": recent["referral"] == "refer", "Need a retake": recent["referral"] == "retake"}
    marks = (marks if has_referral else {}) | {"Ungradable image": recent["ungradable"] > 0}
    tiles = []
    for name, marked in marks.items():
        low, high = binomtest(int(marked.sum()), len(marked)).proportion_ci(method="wilson")
        meaning = f"of visits since {month_name(max(since, recent['month'].min()), short=True)}"
        tiles.append((name, f"{marked.mean():.0%}", f"95% CI {low:.0%} to {high:.0%}", meaning))
    return tiles


def _changes(alerts: Sequence[Conclusion], tests: Sequence[DriftTest]) -> Iterator[Conclusion]:
    if not tests:
        needs = f"A comparison needs {FEWEST} visits, and as many earlier ones or a reference from the model's export."
        yield Conclusion("open", "Nothing could be tested yet.", needs)
    elif not alerts:
        limit = "A change in accuracy that leaves the images and scores alike shows only in later diagnoses."
        yield Conclusion("bounded", f"No alert up to {month_name(max(test.last for test in tests))}.", limit)
    yield from alerts[:MOST_ALERTS]
    if more := len(alerts[MOST_ALERTS:]):
        yield Conclusion("fact", "", f"The list below has {count(more, 'more alert')}.")


def _how_good(followup: Followup) -> Conclusion:
    everyone = followup.overall.measured.everyone
    text = f"Of {everyone.n:,} visits with a later diagnosis, {everyone.positives:,} needed a referral."
    if len(followup.periods) > 1:
        name, latest = max(followup.periods.items())
        shares = [
            f"{metric} {brief(metric, share.value)} ({brief(metric, share.low)} to {brief(metric, share.high)})"
            for metric in ("sensitivity", "specificity")
            for share in [latest.figures[metric].estimate]
        ]
        text += f" In {name} alone: {', '.join(shares)}."
    return Conclusion("fact", "", text, heading=HOW_GOOD)


def _steps(alerts: Sequence[Alert], followup: Followup | None, has_referral: bool) -> Iterator[str]:
    if new := [alert for alert in alerts if alert.latest.against == START]:
        devices = list(dict.fromkeys(filter(None, (alert.latest.device for alert in new))))
        yield (
            f"Find out what changed{f' for {listing(devices, most=2)}' * bool(devices)} in "
            f"{month_name(min(alert.since for alert in new))}: the camera, its settings, its operator, or who is "
            "screened. Until you know, have a person check the model's answers."
        )
    elif alerts and not followup:
        yield "The model was validated on other images than yours, so its published metrics may not hold here."
    if followup and (shown := clearest_first([gap for row in followup.gaps for gap in row], ())):
        yield f"Review the errors {where(shown[0])}: the images' quality, and the diagnoses."
    elif followup and not new:
        yield "Go on having a random sample of all visits diagnosed, and repeat this report every month."
    elif not has_referral:
        yield "Add diagnoses to a copy of results.csv, and give that to `fas-monai audit`."


def verdict(
    lines: Sequence[Conclusion],
    alerts: Sequence[Alert],
    tests: Sequence[DriftTest],
    followup: Followup | None,
    *,
    has_referral: bool,
    folders: tuple[Path, Path],
) -> tuple[list[Conclusion], list[Conclusion]]:
    """The verdict, and the lines for which it has no room. `lines` put the current `alerts` into words."""
    changes = [replace(line, heading=_CHANGED) for line in _changes(lines, tests)]
    steps = [Conclusion("fact", "", text, heading=WHAT_NEXT) for text in _steps(alerts, followup, has_referral)]
    if followup:
        whom = list(for_whom(followup.gaps, [row[0].breakdown.name for row in followup.gaps], MARGIN))
        shown = [_how_good(followup), *whom[:_MOST_GAPS], *changes, *steps]
        return shown, [*lines[MOST_ALERTS:], *whom[_MOST_GAPS:]]
    text = "Only later diagnoses can show how many cases the model misses."
    unknown = Conclusion("open", "Not known.", text, heading="How good is it, and for whom is it worse?")
    if has_referral:
        command = "fas-monai monitor {} --out {} --diagnoses diagnoses.csv".format(*map(as_typed, folders))
        text = "Have a random sample of all visits diagnosed, and add the diagnoses:"
        steps.append(Conclusion("fact", "", text, heading=WHAT_NEXT, command=command))
    return [*changes, unknown, *steps], list(lines[MOST_ALERTS:])
