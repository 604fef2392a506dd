"""Each month of each device, against the model's reference and against the deployment's first visits."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import pandas as pd
from scipy.stats import fisher_exact

from fas_monai.deploy.monitor.visits import FEATURES
from fas_monai.stats.drift import FEWEST, Moments, Shift, shift

REFERENCE, START = "reference", "start"
FIRST_VISITS = 500
FALSE_ALERTS_A_YEAR = 0.05
# Among many visits, any difference is significant. A share is in its own units, and the others in standard deviations.
SMALLEST = {"ungradable": 0.03, "referral": 0.03, "scores": 0.2, "features": 0.5}
_COLUMNS = {"scores": ["score"], "features": FEATURES}


class DriftTest(NamedTuple):
    """A test of one device, or of all if `device` is empty, over the months from `first` to `last`.

    For a share, `values` has the baseline's and the period's. `model` tells apart the tests of different models.
    """

    device: str
    against: str
    measure: str
    first: str
    last: str
    size: float
    p: float
    values: tuple[float, ...] = ()
    model: str = ""

    @property
    def series(self) -> tuple[str, ...]:
        return self.device, self.against, self.measure, self.model


@dataclass(frozen=True)
class Alert:
    """One measure has differed in every month from `since` to that of `latest`."""

    since: str
    latest: DriftTest
    is_current: bool


def _periods(visits: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """The visits of each month. A month with too few for a test is merged with the next."""
    months, count = list[pd.DataFrame](), 0
    for _, month in visits.groupby("month"):
        months, count = [*months, month], count + month["score"].notna().sum()
        # Where a camera gives no gradable image at all, the shares must still be tested.
        if count >= FEWEST or sum(map(len, months)) >= 2 * FEWEST:
            yield pd.concat(months)
            months, count = [], 0


def _moments(visits: pd.DataFrame) -> dict[str, Moments]:
    found = {measure: Moments.of(visits[columns].to_numpy()) for measure, columns in _COLUMNS.items()}
    return {measure: moments for measure, moments in found.items() if moments}


def _shares(start: pd.DataFrame, period: pd.DataFrame) -> Iterator[tuple[str, Shift, tuple[float, ...]]]:
    for measure, counted in (("ungradable", "ungradable > 0"), ("referral", "referral == 'refer'")):
        marks = [visits.eval(counted) for visits in (start, period)]
        before, after = (float(flags.mean()) for flags in marks)
        p = fisher_exact([[flags.sum(), (~flags).sum()] for flags in marks]).pvalue
        yield measure, Shift(after - before, p), (before, after)


def compare(visits: pd.DataFrame, reference: Mapping[str, Moments]) -> list[DriftTest]:
    """Test each period of each device for drift. No result depends on a later month.

    A device with too few of the deployment's first visits is compared with the first visits of all devices.
    """
    everyone, found = visits[visits["device"] == ""], []
    arrivals = visits[visits["device"] != ""].groupby("device")["month"].min().sort_values()
    for device, device_visits in visits.groupby("device"):
        for period in _periods(device_visits):
            first, last = period["month"].iloc[[0, -1]]
            if device and (arrivals <= last).sum() < 2:
                continue  # The only device is all devices.
            start = everyone[everyone["month"] < first].head(FIRST_VISITS)
            device_start = device_visits[device_visits["key"].isin(start["key"])]
            start, now = device_start if len(device_start) >= FEWEST else start, _moments(period)
            for against, moments in ((REFERENCE, reference), (START, _moments(start))):
                for measure in filter(now.__contains__, moments):
                    found.append(
                        DriftTest(device, against, measure, first, last, *shift(moments[measure], now[measure]))
                    )
            for measure, change, values in _shares(start, period) if len(start) >= FEWEST else ():
                found.append(DriftTest(device, START, measure, first, last, *change, values))
    return found


def untested(visits: pd.DataFrame, comparisons: list[DriftTest]) -> dict[str, tuple[str, int]]:
    """For each device with visits after its last test of drift: that test's month, if it had one, and their number."""
    tests, found = [test for test in comparisons if test.measure in _COLUMNS], {}
    arrivals = visits[visits["device"] != ""].groupby("device")["month"].min()
    for device, device_visits in visits[visits["device"] != ""].groupby("device"):
        # While it was the only device, the tests of all devices were its own.
        alone = [test.last for test in tests if not test.device and (arrivals.drop(device) > test.last).all()]
        last = max([*alone, *(test.last for test in tests if test.device == device)], default="")
        if count := int((device_visits["month"] > last).sum()):
            found[device] = last, count
    return found


def _by_series(comparisons: list[DriftTest]) -> list[DriftTest]:
    return sorted(comparisons, key=lambda test: (test.series, test.first))


def differing(comparisons: list[DriftTest]) -> set[DriftTest]:
    """The tests that raise or continue an alert.

    A new alert needs significance after a Bonferroni correction for twelve months and for the tests of its month. It
    continues without the correction, or a lasting drift would seem to start again and again.
    """
    count, significant = Counter(test.last for test in comparisons), set[DriftTest]()
    ordered = _by_series(comparisons)
    for before, test in pairwise([*ordered[:1], *ordered]):
        continues = before in significant and before.series == test.series and before.size * test.size > 0
        level = FALSE_ALERTS_A_YEAR / (1 if continues else 12 * count[test.last])
        if test.p < level and abs(test.size) >= SMALLEST[test.measure]:
            significant.add(test)
    return significant


def recent_since(visits: pd.DataFrame) -> str:
    """The first of the last three months, counted back from the 30th latest visit, so a wrong date has no effect."""
    present = visits.loc[visits["device"] == "", "month"].sort_values().iloc[-FEWEST:].iloc[0]
    year, month = divmod(12 * int(present[:4]) + int(present[5:]) - 3, 12)
    return f"{year:04d}-{month + 1:02d}"


def find_alerts(comparisons: list[DriftTest], visits: pd.DataFrame, current: Collection[str] = ("",)) -> list[Alert]:
    """An alert is current if it held at its last test, its model is `current`, and its device was tested recently."""
    shown, alerts, recent = differing(comparisons), [], recent_since(visits)
    for _, series in groupby(_by_series(comparisons), lambda test: test.series):
        tests = list(series)
        for (differs, _), spell in groupby(tests, lambda test: (test in shown, test.size > 0)):
            if differs:
                run = list(spell)
                is_recent = run[-1].model in current and (run[-1].last >= recent or not run[-1].device)
                alerts.append(Alert(run[0].first, run[-1], run[-1] is tests[-1] and is_recent))
    return alerts
