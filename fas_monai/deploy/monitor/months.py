"""`months.csv` and `alerts.csv`."""

from collections.abc import Sequence
from itertools import pairwise

import pandas as pd

from fas_monai.deploy.monitor.drift import REFERENCE, START, Alert, DriftTest

ALL_DEVICES = "all devices"
_COUNTS = ("month", "device", "visits", "images", "ungradable_share", "referral_rate", "retake_rate")
_DRIFTS = [f"{measure}_from_{against}" for against in (REFERENCE, START) for measure in ("scores", "features")]
MONTH_COLUMNS = (*_COUNTS, *_DRIFTS, "alerts")
ALERT_COLUMNS = ("device", "measure", "against", "since", "until", "is_current", "size", "p")


def month_range(visits: pd.DataFrame) -> list[str]:
    """The months with a visit, and those between. A gap of more than a year, as after a wrong date, is left out."""
    present = [pd.Period(year=int(month[:4]), month=int(month[5:]), freq="M") for month in visits["month"].unique()]
    between = [month for a, b in pairwise(present) if (b - a).n <= 12 for month in pd.period_range(a, b)]
    return sorted({f"{month.year:04d}-{month.month:02d}" for month in (*present, *between)})


def month_table(visits: pd.DataFrame, comparisons: Sequence[DriftTest], shown: set[DriftTest]) -> pd.DataFrame:
    """A device has a row for each month from its first to its last. A drift stands in its period's last month."""
    rows, months = {}, month_range(visits)
    for device, device_visits in visits.groupby("device"):
        first, last = device_visits["month"].min(), device_visits["month"].max()
        for month in months[months.index(first) : months.index(last) + 1]:
            rows[device, month] = {"month": month, "device": device or ALL_DEVICES, "visits": 0, "images": 0}
        for month, part in device_visits.groupby("month"):
            rows[device, month] |= {
                "visits": len(part),
                "images": part["images"].sum(),
                "ungradable_share": part["ungradable"].sum() / part["images"].sum(),
            }
            for column, answer in (("referral_rate", "refer"), ("retake_rate", "retake")):
                rows[device, month][column] = (part.loc[part["referral"] != "", "referral"] == answer).mean()
    for test in comparisons:
        row, name = rows[test.device, test.last], f"{test.measure}_from_{test.against}"
        row[name] = test.size
        row["alerts"] = f"{row.get('alerts', '')} {name * (test in shown)}".strip()
    table = pd.DataFrame(rows.values()).reindex(columns=MONTH_COLUMNS)
    return table.assign(alerts=table["alerts"].astype(object).where(table["alerts"].notna(), ""))


def alert_table(alerts: Sequence[Alert]) -> pd.DataFrame:
    rows = [
        (
            test.device or ALL_DEVICES,
            test.measure,
            test.against,
            alert.since,
            test.last,
            alert.is_current,
            test.size,
            test.p,
        )
        for alert, test in ((alert, alert.latest) for alert in alerts)
    ]
    return pd.DataFrame(rows, columns=ALERT_COLUMNS)
