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
    """Of one device, or of all if it is empty, in the months from `first` to `last`. A share has its two `values`.

    `model` tells apart the tests of different models.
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
    """Its months. One with too few visits for a test joins the next."""
    months, count = list[pd.DataFrame](), 0
    for _, month in visits.groupby("month"):
        months, count = [*months, month], count + month["score"].notna().sum()
        # Where a camera gives no gradable image at all, the shares must still be tested.
        if count >= FEWEST or sum(map(len, months)) >= 2 * FEWEST:
            yield pd.concat(months)
            months, count = [], 0


def _moments(visits: pd.DataFrame) -> dict[str, Moments]:
    found = {measure: Moments.of(visits[columns].to_numpy()) for measure, columns in _COLUMNS.items()}
    return {measure: own for measure, own in found.items() if own}


def _shares(start: pd.DataFrame, period: pd.DataFrame) -> Iterator[tuple[str, Shift, tuple[float, ...]]]:
    for measure, counted in (("ungradable", "ungradable > 0"), ("referral", "referral == 'refer'")):
        marks = [visits.eval(counted) for visits in (start, period)]
        before, after = (float(own.mean()) for own in marks)
        p = fisher_exact([[own.sum(), (~own).sum()] for own in marks]).pvalue
        yield measure, Shift(after - before, p), (before, after)


def compare(visits: pd.DataFrame, reference: Mapping[str, Moments]) -> list[DriftTest]:
    """No result depends on a later month. A device that the first visits lack is compared with all of them."""
    everyone, found = visits[visits["device"] == ""], []
    arrivals = visits[visits["device"] != ""].groupby("device")["month"].min().sort_values()
    for device, own in visits.groupby("device"):
        for period in _periods(own):
            first, last = period["month"].iloc[[0, -1]]
            if device and (arrivals <= last).sum() < 2:
                continue  # The only device is all devices.
            start = everyone[everyone["month"] < first].head(FIRST_VISITS)
            own_start = own[own["key"].isin(start["key"])]
            start, now = own_start if len(own_start) >= FEWEST else start, _moments(period)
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
    tests, found = [own for own in comparisons if own.measure in _COLUMNS], {}
    arrivals = visits[visits["device"] != ""].groupby("device")["month"].min()
    for device, own in visits[visits["device"] != ""].groupby("device"):
        # While it was the only device, the tests of all devices were its own.
        alone = [test.last for test in tests if not test.device and (arrivals.drop(device) > test.last).all()]
        last = max([*alone, *(test.last for test in tests if test.device == device)], default="")
        if count := int((own["month"] > last).sum()):
            found[device] = last, count
    return found


def _by_series(comparisons: list[DriftTest]) -> list[DriftTest]:
    return sorted(comparisons, key=lambda test: (test.series, test.first))


def differing(comparisons: list[DriftTest]) -> set[DriftTest]:
    """A difference begins under Bonferroni's correction, over twelve months and over the comparisons of each.

    It goes on without the correction, or a lasting one would seem to begin again and again.
    """
    count, shown = Counter(own.last for own in comparisons), set[DriftTest]()
    ordered = _by_series(comparisons)
    for before, own in pairwise([*ordered[:1], *ordered]):
        goes_on = before in shown and before.series == own.series and before.size * own.size > 0
        level = FALSE_ALERTS_A_YEAR / (1 if goes_on else 12 * count[own.last])
        if own.p < level and abs(own.size) >= SMALLEST[own.measure]:
            shown.add(own)
    return shown


def _recent_since(visits: pd.DataFrame) -> str:
    """The first of the last three months. The present is where the latest visits are, so a wrong date moves nothing."""
    present = visits.loc[visits["device"] == "", "month"].sort_values().iloc[-FEWEST:].iloc[0]
    year, month = divmod(12 * int(present[:4]) + int(present[5:]) - 3, 12)
    return f"{year:04d}-{month + 1:02d}"


def find_alerts(comparisons: list[DriftTest], visits: pd.DataFrame, current: Collection[str] = ("",)) -> list[Alert]:
    """An alert is current if it held at its last test, its model is `current`, and its device was tested recently."""
    shown, alerts, recent = differing(comparisons), [], _recent_since(visits)
    for _, series in groupby(_by_series(comparisons), lambda test: test.series):
        tests = list(series)
        for (differs, _), spell in groupby(tests, lambda test: (test in shown, test.size > 0)):
            if differs:
                run = list(spell)
                is_recent = run[-1].model in current and (run[-1].last >= recent or not run[-1].device)
                alerts.append(Alert(run[0].first, run[-1], run[-1] is tests[-1] and is_recent))
    return alerts
