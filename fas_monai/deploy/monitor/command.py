"""`fas-monai monitor`: from a deployment's folder, which it only reads, to one page."""

from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.folder import check_folder
from fas_monai.audit.page import write_report
from fas_monai.audit.verdict import overall
from fas_monai.core.errors import InputError
from fas_monai.core.plots import plot_style
from fas_monai.core.report_files import REPORT
from fas_monai.deploy.migration import reading
from fas_monai.deploy.monitor import drift, plots, wording
from fas_monai.deploy.monitor.diagnoses import Followup, follow_up
from fas_monai.deploy.monitor.models import about_groups, changes, compare_by_model, model_table, reference_of
from fas_monai.deploy.monitor.months import alert_table, month_table
from fas_monai.deploy.monitor.options import MonitorOptions
from fas_monai.deploy.monitor.verdict import rate_tiles, verdict
from fas_monai.deploy.monitor.visits import screenings, visit_table
from fas_monai.stats.drift import FEWEST
from fas_monai.tables.status import SYNTHETIC, marked_synthetic

_TABLES = ("months.csv", "alerts.csv", "audit_over_time.csv", "models.csv")
_PLOTS = ("activity.svg", "drift.svg", "groups.svg", "audit_over_time.svg")
MONITOR_FILES = (REPORT, *_TABLES, *_PLOTS)
_ACTIVITY = {
    "features_from_start": ("Change in the images", "features_from_start"),
    "scores_from_start": ("Change in the scores", "scores_from_start"),
    "referral_rate": ("Visits referred", "referral_from_start"),
    "ungradable_share": ("Ungradable images", "ungradable_from_start"),
    "retake_rate": ("Visits that need a retake", ""),
    "visits": ("Visits", ""),
}
_AGAINST_THE_REFERENCE = {
    "features_from_reference": ("Difference in the images", "features_from_reference"),
    "scores_from_reference": ("Difference in the scores", "scores_from_reference"),
}


def _drawn(months: pd.DataFrame, followup: Followup | None, history: pd.DataFrame) -> dict[str, str | None]:
    with plot_style():
        marks = sorted(history["first_date"].str[:7])[1:]
        drawn = [plots.by_month(months, panels, marks) for panels in (_ACTIVITY, _AGAINST_THE_REFERENCE)]
        drawn += [plots.diagnosed_forest(followup), plots.audit_over_time(followup.table)] if followup else [None] * 2
    return dict(zip(_PLOTS, drawn, strict=True))


def monitor_folder(folder: Path, out: Path, options: MonitorOptions) -> None:
    with reading(folder) as ledger:
        check_folder(out, MONITOR_FILES, [options.diagnoses])
        models, screened = ledger.models(), list(screenings(ledger))
    if not screened:
        raise InputError(f"{folder} holds no visit yet.")
    table = visit_table(screened)
    undated, table = table.query("date == '' and device == ''"), table[table["date"] != ""]
    if table.empty:
        raise InputError(f"No image of {folder} has a study, acquisition or content date, so there are no months.")
    visits = table[table["device"] == ""]
    models = {key: model for key, model in models.items() if (visits["model"] == key).any()}
    model, is_synthetic = list(models.values())[-1], any(model.synthetic for model in models.values())
    if not model.has_referral and options.diagnoses:
        raise InputError(
            "The audit over time is of referrals, and this model has none. "
            "Add your diagnoses to a copy of results.csv, and give that to fas-monai audit."
        )
    reference, source = reference_of(model), (model.reference or {}).get("source", "validation")
    comparisons, history = compare_by_model(table, models), model_table(visits, models)
    alerts = drift.find_alerts(comparisons, table, (model.key, model.label))
    current, past = ([alert for alert in alerts if alert.is_current == now] for now in (True, False))
    lines, tests = wording.alert_lines(current, source), [c for c in comparisons if c.model in (model.key, model.label)]
    followup = follow_up(visits, models, options) if options.diagnoses else None
    never_tested, not_yet_tested = wording.untested(drift.untested(table[table["weights"] == model.label], tests))
    notes = [
        f"There are {len(visits):,} visits with {visits['images'].sum():,} images.",
        *[f"Visits without a date, which are left out: {len(undated):,}."] * bool(len(undated)),
        *changes(history),
        *about_groups(screened, model),
        wording.baselines(source, reference["scores"].n if reference else 0, "features" in reference),
        *not_yet_tested,
        *([] if model.has_referral else [f"The model gives no referral. The scores are those of '{model.score}'."]),
        *(followup.notes if followup else ()),
    ]
    cautions = [f"{SYNTHETIC}."] * is_synthetic + never_tested
    cautions += followup.cautions if followup else ()
    opening, findings = verdict(lines, current, tests, followup, has_referral=model.has_referral, folders=(folder, out))
    account = Account(opening, cautions, notes, [*findings, *wording.alert_lines(past, source)])
    months = month_table(table, comparisons, drift.differing(comparisons))
    audits = followup.table if followup else None
    tables = {
        name: marked_synthetic(rows) if rows is not None and is_synthetic else rows
        for name, rows in zip(_TABLES, (months, alert_table(alerts), audits, history), strict=True)
    }
    page = write_report(
        out,
        "deploy/monitor/monitor.html",
        tables,
        _drawn(months, followup, history),
        account=account,
        options=SimpleNamespace(**dict(options), title=f"Monitor of {model.label}"),
        threshold=model.shown_threshold if model.has_referral else None,
        models=history,
        model=model,
        rates=rate_tiles(visits, model.has_referral),
        month_name=wording.month_name,
        alerts=len(lines),
        months=months,
        followup=followup,
        source=source,
        drift=drift,
        fewest=FEWEST,
    )
    figures = [str(overall(followup.overall.measured, "the diagnosed visits"))] if followup else []
    parts = (
        "\n".join([*figures, *account.opening]),
        "\n".join(map(str, findings)),
        " ".join(notes),
        f"The report is {page}",
    )
    print(*filter(None, parts), sep="\n\n")
