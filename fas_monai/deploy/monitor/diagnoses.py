"""Later diagnoses, and the audit over time."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from fas_monai.audit.gaps import Gap
from fas_monai.audit.single import Audit, audit_predictions
from fas_monai.audit.subsets import Subset
from fas_monai.core.errors import InputError, Problems
from fas_monai.deploy.monitor.matching import VISIT_COLUMNS, match
from fas_monai.deploy.monitor.options import MonitorOptions
from fas_monai.deploy.schema import DeployedModel
from fas_monai.tables.attributes import MAX_GROUPS, read_attribute
from fas_monai.tables.labels import Classes, describe_labels, is_unlabelled
from fas_monai.tables.reading import read_table

ALL_TIME = "all"
METRICS = ("sensitivity", "specificity", "auc")
AUDIT_COLUMNS = ("period", "attribute", "group", "metric", "value", "ci_low", "ci_high", "n", "positives")
_PERIODS_COMPARED = 12


class Followup(NamedTuple):
    """`overall` audits all periods together, and compares them as it does groups. `periods` has everyone in each."""

    table: pd.DataFrame
    overall: Audit
    periods: dict[str, Subset]
    notes: list[str]
    cautions: list[str]

    @property
    def gaps(self) -> list[list[Gap]]:
        """Of the attributes with groups to compare, which a clinic's only device is not."""
        return [row for row in self.overall.gaps if len(row[0].breakdown.groups) > 1]


def _matched(visits: pd.DataFrame, options: MonitorOptions) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The visits that have a diagnosis, with it and their groups; the groups' columns; and notes."""
    assert options.diagnoses
    table = read_table(options.diagnoses, [options.label, *VISIT_COLUMNS], encoding=options.encoding)
    classes, problems = Classes(options.positive, options.negative, options.ungradable), Problems(table.source)
    total, named = len(table.frame), [*options.positive, *options.negative]
    table = table.select(~is_unlabelled(table.column(options.label), named))
    if table.frame.empty:
        raise InputError(f"{table.source} has no diagnosis in its column '{options.label}'.")
    labels = classes.read(table.column(options.label), problems)
    attributes = [read_attribute(table, spec, [], problems) for spec in options.groups]
    problems.raise_any()
    groups = {column.name: np.array([*column.names, ""])[column.codes] for column in attributes}
    candidates, how = match(table, visits, options)
    visit_of_row = [matches[0] if len(matches) == 1 else -1 for matches in candidates]
    rows = pd.DataFrame({"@label": labels, **groups}, index=visit_of_row)
    rows = rows[(rows.index >= 0) & (labels >= 0)].sort_values("@label", kind="stable")
    counts = Counter(min(len(matches), 2) for matches in candidates)
    left_out = {
        "have no diagnosis": total - np.count_nonzero(labels >= 0),
        "match no visit": counts[0],
        "match several visits, which a column visit_key, study_uid or date would tell apart": counts[2],
    }
    reasons = " ".join(f"Rows that {reason}: {count:,}." for reason, count in left_out.items() if count)
    if rows.empty:
        raise InputError(
            f"No row of {table.source} is about one visit. {reasons} {how}".strip()
            + " Ids must be as in referrals.csv."
        )
    rows = rows[~rows.index.duplicated(keep="last")]  # A visit with a row for each eye has the worse diagnosis.
    notes = [f"{len(rows):,} of {len(visits):,} visits have a diagnosis.", how, reasons]
    return rows, list(groups), [*filter(None, notes), describe_labels(table.column(options.label), labels)]


def _verification_bias(visits: pd.DataFrame, diagnosed: pd.Index) -> list[str]:
    """A caution if referred and other visits were diagnosed at clearly different rates."""
    shares = pd.Series(visits.index.isin(diagnosed), visits.index).groupby(visits["referral"] != "no referral").mean()
    if len(shares) < 2 or shares.min() >= 0.8 * shares.max():
        return []
    return [
        f"{shares[True]:.0%} of the visits that were referred or needed a retake have a diagnosis, and "
        f"{shares[False]:.0%} of the others. Sensitivity and specificity are therefore biased. Have a random sample of "
        "all visits diagnosed."
    ]


def _period(dates: pd.Series, step: str) -> pd.Series:
    quarters = dates.str[:4] + "-Q" + ((dates.str[5:7].astype(int) + 2) // 3).astype(str)
    return {"month": dates.str[:7], "quarter": quarters, "year": dates.str[:4]}[step]


def follow_up(visits: pd.DataFrame, models: Mapping[str, DeployedModel], options: MonitorOptions) -> Followup:
    """Each visit counts once, with its answer and its highest probability. A retake counts as referred."""
    rows, groups, notes = _matched(visits, options)
    diagnosed = visits.loc[rows.index]
    # The user's columns keep their names, so ours have names that no table has.
    person = diagnosed["patient"].str.casefold() + " " + diagnosed["known_by"]
    person = person.where(diagnosed["patient"] != "", diagnosed["key"])
    rows["@score"], rows["@patient"] = diagnosed["probability"], person.factorize(sort=True)[0]
    rows["image_status"] = np.where(diagnosed["referral"] == "retake", "ungradable", "ok")
    rows["@decision"] = diagnosed["referral"].map({"refer": "1", "no referral": "0"})
    if "model" not in groups and diagnosed["model"].nunique() > 1:
        names = {key: f"{model.label} at {model.shown_threshold}" for key, model in models.items()}
        rows["model"], groups = diagnosed["model"].map(names), [*groups, "model"]
    if "device" not in groups:
        busiest = diagnosed["devices"].value_counts().index[:MAX_GROUPS]
        rows["device"], groups = diagnosed["devices"].where(diagnosed["devices"].isin(busiest), ""), [*groups, "device"]

    def audit(part: pd.DataFrame, groups: list[str]) -> Audit:
        columns = {"score": "@score", "label": "@label", "patient": "@patient", "groups": groups, "split": "all"}
        draws = {"replicates": options.replicates, "seed": options.seed}
        return audit_predictions(part, **columns, **draws, decision="@decision", cross=False)

    def has_both_classes(part: pd.DataFrame) -> bool:
        return part.dropna(subset="@score")["@label"].nunique() == 2

    if not has_both_classes(rows):
        raise InputError(
            f"An audit needs gradable visits with a positive and with a negative diagnosis. {' '.join(notes)}"
        )
    periods = dict(iter(rows.groupby(period := _period(diagnosed["date"], options.period))))
    over_time = [options.period] * (options.period not in groups)
    latest = dict.fromkeys(over_time, period.where(period.isin(sorted(periods)[-_PERIODS_COMPARED:]), ""))
    audits = {ALL_TIME: audit(rows.assign(**latest), groups + over_time)}
    audits |= {name: audit(part, groups) for name, part in periods.items() if has_both_classes(part)}
    if lacking := [name for name in periods if name not in audits]:
        notes.append(
            f"These periods lack positive or negative diagnoses, and count only in 'all': {', '.join(lacking)}."
        )
    table = pd.concat([found.metrics.assign(period=name) for name, found in audits.items()], ignore_index=True)
    table = table.loc[table["metric"].isin(METRICS) & ~table["attribute"].isin(over_time), list(AUDIT_COLUMNS)]
    overall = audits.pop(ALL_TIME)
    cautions = [*_verification_bias(visits, rows.index), *overall.account.cautions]
    return Followup(table, overall, {name: found.measured.everyone for name, found in audits.items()}, notes, cautions)
