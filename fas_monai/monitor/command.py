"""`fas-monai monitor`: from a deployment's folder, which it only reads, to one page."""

from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.folder import REPORT, Files, check_folder
from fas_monai.audit.page import write_report
from fas_monai.deploy.record import read_record
from fas_monai.drawing import plot_style
from fas_monai.errors import InputError
from fas_monai.monitor import drift, plots, wording
from fas_monai.monitor.diagnoses import AUDIT_COLUMNS, follow_up
from fas_monai.monitor.months import ALERT_COLUMNS, MONTH_COLUMNS, alert_table, month_range, month_table
from fas_monai.monitor.options import MonitorOptions
from fas_monai.monitor.visits import read_images, visit_table
from fas_monai.stats.drift import FEWEST, Moments
from fas_monai.tables.status import SYNTHETIC, marked_synthetic

_TABLES = {"months.csv": MONTH_COLUMNS, "alerts.csv": ALERT_COLUMNS, "audit_over_time.csv": AUDIT_COLUMNS}
_PLOTS = ("activity.svg", "drift.svg", "audit_over_time.svg")
MONITOR_FILES: Files = {REPORT: (), **_TABLES, **dict.fromkeys(_PLOTS, ())}
_ACTIVITY = {
    "images": ("Images", ""),
    "ungradable_share": ("Ungradable images", "ungradable_from_start"),
    "referral_rate": ("Visits referred", "referral_from_start"),
    "retake_rate": ("Visits that need a retake", ""),
}


def _drawn(months: pd.DataFrame, audits: pd.DataFrame | None, source: str) -> dict[str, str | None]:
    baselines = {drift.REFERENCE: f"the {source} data", drift.START: "the first visits"}
    drifts = {
        (column := f"{measure}_from_{against}"): (f"{measure.capitalize()}, against {name}", column)
        for against, name in baselines.items()
        for measure in ("scores", "features")
    }
    with plot_style():
        over_time = None if audits is None else plots.audit_over_time(audits)
        return dict(
            zip(_PLOTS, (plots.by_month(months, _ACTIVITY), plots.by_month(months, drifts), over_time), strict=True)
        )


def monitor_folder(folder: Path, out: Path, options: MonitorOptions) -> None:
    if not (record := read_record(folder)):
        raise InputError(f"{folder} is not a deployment's folder: pass the --out of fas-monai deploy or serve.")
    check_folder(out, MONITOR_FILES, [options.diagnoses])
    if not (images := read_images(folder, record["format_version"])):
        raise InputError(f"{folder} holds no visit yet.")
    if not (has_referral := record.get("has_referral", True)) and options.diagnoses:
        raise InputError(
            "The audit over time is of referrals, and this model has none. "
            "Add your diagnoses to a copy of results.csv, and give that to fas-monai audit."
        )
    table = visit_table(images, record["threshold"])
    table = table if has_referral else table.assign(referral="")
    undated, table = table.query("date == '' and device == ''"), table[table["date"] != ""]
    if table.empty:
        raise InputError(f"No image of {folder} has a study, acquisition or content date, so there are no months.")
    visits, stored = table[table["device"] == ""], record.get("reference") or {}
    reference = {name: Moments.from_json(stored[name]) for name in ("scores", "features") if stored.get(name)}
    source, comparisons = stored.get("source", "validation"), drift.compare(table, reference)
    alerts = drift.find_alerts(comparisons, month_range(table))
    current, past = ([own for own in alerts if own.is_current == now] for now in (True, False))
    lines = wording.alert_lines(current, source)
    followup = follow_up(visits, record["threshold"], options) if options.diagnoses else None
    never_tested, not_yet_tested = wording.untested(drift.untested(table, comparisons))
    notes = [
        f"There are {len(visits):,} visits with {visits['images'].sum():,} images.",
        *[f"Visits without a date, which are left out: {len(undated):,}."] * bool(len(undated)),
        wording.baselines(source, reference["scores"].n if reference else 0, "features" in reference),
        *not_yet_tested,
        *([] if has_referral else [f"The model gives no referral. The scores are those of '{record['score']}'."]),
        *(followup.notes if followup else ()),
    ]
    cautions = [f"{SYNTHETIC}."] * bool(record.get("synthetic")) + never_tested
    cautions += followup.cautions if followup else ()
    verdict = wording.verdict(lines, comparisons)
    findings = [*(line for line in lines if line not in verdict), *wording.alert_lines(past, source)]
    account, months = (
        Account(verdict, cautions, notes, findings),
        month_table(table, comparisons, drift.differing(comparisons)),
    )
    audits = followup.table if followup else None
    tables = {
        name: marked_synthetic(rows) if rows is not None and record.get("synthetic") else rows
        for name, rows in zip(_TABLES, (months, alert_table(alerts), audits), strict=True)
    }
    page = write_report(
        out,
        "monitor/monitor.html",
        tables,
        _drawn(months, audits, source),
        account=account,
        options=SimpleNamespace(**dict(options), title=f"Monitor of {record['name']} {record['version']}"),
        threshold=record["threshold"] if has_referral else None,
        months=months,
        followup=followup,
        source=source,
        drift=drift,
        fewest=FEWEST,
    )
    print("\n".join(account.opening), " ".join(notes), f"The report is {page}", sep="\n\n")
