"""The sentences of the monitor's report."""

import calendar
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fas_monai.audit.wording import Conclusion
from fas_monai.deploy.monitor.drift import FIRST_VISITS, SMALLEST, START, Alert, DriftTest
from fas_monai.stats.drift import FEWEST

_SHARES = {"ungradable": "the share of visits with an ungradable image", "referral": "the referral rate"}


def month_name(month: str, short: bool = False) -> str:
    """
    >>> month_name("2024-04")
    'April 2024'
    """
    return f"{(calendar.month_abbr if short else calendar.month_name)[int(month[5:])]} {month[:4]}"


def _change(test: DriftTest) -> str:
    if test.measure == "features":
        return f"the images look different to the model, by {test.size:.1f} standard deviations"
    if test.measure == "scores":
        return f"the scores are {abs(test.size):.1f} standard deviations {'higher' if test.size > 0 else 'lower'}"
    return f"{_SHARES[test.measure]} went from {test.values[0]:.0%} to {test.values[1]:.0%}"


def alert_lines(alerts: Sequence[Alert], source: str) -> list[Conclusion]:
    """A line for what began together on one device. Changes since the start come first, and of those the devices'."""
    together = defaultdict(list)
    for alert in sorted(
        alerts, key=lambda a: (a.latest.against == START, bool(a.latest.device), a.since), reverse=True
    ):
        test = alert.latest
        together[test.device, test.against, alert.since, "" if alert.is_current else test.last].append(test)
    lines = []
    for (device, against, since, until), tests in together.items():
        first, last = month_name(since), until and month_name(until)
        when = f"since {first}" if not last else f"in {first}" if first == last else f"from {first} to {last}"
        baseline = "the deployment's first visits" if against == START else f"the model's {source} data"
        lead = f"{'Earlier alert' if until else 'Alert'} for {device or 'all devices'}, {when}."
        tests.sort(key=lambda test: list(SMALLEST).index(test.measure))
        text = f"Compared with {baseline}, {'; '.join(map(_change, tests))}."
        lines.append(Conclusion("open" if until else "shown", lead, text))
    return lines


def untested(devices: Mapping[str, tuple[str, int]]) -> tuple[list[str], list[str]]:
    """A caution about the devices that were never tested for drift, and a note about those whose last visits wait."""
    never = "; ".join(f"{name} (visits: {count:,})" for name, (last, count) in devices.items() if not last)
    later = "; ".join(f"{name} ({count:,} after {last})" for name, (last, count) in devices.items() if last)
    caution = (
        f"These devices were never tested for drift, so they can have no such alert: {never}. "
        f"A test needs {FEWEST} gradable visits, and as many earlier ones or a reference."
    )
    note = f"These devices' latest visits are too few to have been tested for drift: {later}."
    return [caution] * bool(never), [note] * bool(later)


def baselines(source: str, patients: int, has_features: bool) -> str:
    start = f"the deployment's first {FIRST_VISITS} visits, or as many as came before it"
    if not patients:
        return (
            f"The model's export has no reference, so each month was compared only with {start}. A difference from "
            "the model's validation data that was there from the start cannot be seen."
        )
    lacking = " That reference has scores and no features." * (not has_features)
    reference = f"the {patients:,} patients of the model's {source} data"
    return f"Each month was compared with {start}, and with {reference}.{lacking}"
