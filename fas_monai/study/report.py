"""A study's page and tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.folder import REPORT, Files
from fas_monai.audit.page import write_report
from fas_monai.audit.wording import NAMES, number
from fas_monai.drawing import plot_style
from fas_monai.study import plots
from fas_monai.study.contrasts import COLUMNS, Contrasts
from fas_monai.study.embedding import Embeddings
from fas_monai.study.findings import cautions, data_findings, method_findings, study_verdict, withheld_findings
from fas_monai.study.grid import Cell
from fas_monai.study.results import OVERALL, Results
from fas_monai.tables.status import marked_synthetic

_COSTS = ["parameters", "trained_parameters", "training_seconds", "seconds_per_image"]
TABLES: Files = {
    "results.csv": [*Cell._fields, "split", "group", "metric", "mean", "sd", "seeds", "settings"],
    "comparisons.csv": [*(name for name in COLUMNS if name != "fraction"), "p_holm", "verdict"],
    "sample_size.csv": [*COLUMNS, "p_holm", "verdict"],
    "costs.csv": ["backbone", "method", *_COSTS],
    "runs.csv": [*Cell._fields, "settings", "seed", "run", "status", "chosen", *(f"val_{name}" for name in OVERALL)],
}
STUDY_FILES: Files = {REPORT: (), **TABLES}


def wide(figures: pd.DataFrame) -> pd.DataFrame:
    """A row for each backbone and method, with the mean and the seeds' standard deviation of each figure."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for row in figures.itertuples():
        own = rows.setdefault((row.backbone, row.method), {"Backbone": row.backbone, "Method": row.method})
        own["Settings"], own["Seeds"] = row.settings, row.seeds
        spread = "" if pd.isna(row.sd) else f" \N{PLUS-MINUS SIGN} {row.sd:.3f}"
        own[f"AUC, {row.group}" if row.group else NAMES[row.metric]] = number(row.mean) + spread
    return pd.DataFrame(rows.values()).fillna("")


def _section(results: Results, attribute: str, figures: pd.DataFrame, embeddings: Embeddings | None) -> dict[str, Any]:
    own = figures[figures["attribute"] == attribute]
    tested, whole = own[own["split"] == "test"], own[own["fraction"] == 1]
    test = whole[whole["split"] == "test"]
    drawn: dict[str, str | None] = {
        "method": plots.bars(test, "backbone", "method"),
        "trade_off": plots.trade_off(test),
    }
    drawn["backbone"] = plots.bars(test, "method", "backbone") if test["backbone"].nunique() > 1 else None
    whose = results.grid.fraction_group(attribute) or "all groups"
    drawn["sample_size"] = plots.sample_size(tested, whose) if (tested["fraction"] < 1).any() else None
    maps = [embeddings.plot(backbone, attribute) for backbone in test["backbone"].unique()] if embeddings else []
    tables = {"test": wide(test), "val": wide(whole[whole["split"] == "val"])}
    return {"attribute": attribute, "plots": drawn, "maps": [svg for svg in maps if svg], **tables}


def write_study(results: Results, out: Path) -> str:
    """Write the page and the tables, and return what the terminal shows."""
    grid, contrasts = results.grid, Contrasts(results)
    figures, comparisons, more_data = results.figures_table(), contrasts.against_plain(), contrasts.more_data()
    costs, runs = results.costs_table(), results.runs_table()
    findings = [*dict.fromkeys(withheld_findings(results)), *method_findings(comparisons)]
    findings += data_findings(results, contrasts.baseline, figures, comparisons, more_data)
    account = Account(
        list(study_verdict(results, comparisons)),
        list(filter(None, [grid.study.note, *cautions(results, contrasts.baseline, comparisons)])),
        list(dict.fromkeys(note for data in grid.data.values() for note in data.notes)),
        findings,
    )
    embeddings = Embeddings(results, contrasts.baseline) if grid.study.umap else None
    with plot_style():
        attributes = figures.loc[figures["fraction"] == 1, "attribute"].unique()
        sections = [_section(results, attribute, figures, embeddings) for attribute in attributes]
    settings = [run.settings for run in grid.runs.values()]
    has_patients = all(seeds[min(seeds)].cases.patients is not None for seeds in results.test.values())
    options = {"title": grid.study.title, "replicates": grid.study.replicates, "seed": 0, "worse_eye": False}
    made = zip(TABLES.items(), (figures, comparisons, more_data, costs, runs), strict=True)
    tables = {name: rows[list(columns)] for (name, columns), rows in made}
    write_report(
        out,
        "study/study.html",
        {name: marked_synthetic(rows) if results.synthetic else rows for name, rows in tables.items()},
        {},
        options=options,
        by_patient=has_patients,
        account=account,
        sections=sections,
        comparisons=comparisons,
        costs=costs,
        failures=results.failures,
        run_count=len(grid.runs),
        budgets=sorted({grid.budget(backbone) for backbone in grid.backbones}),
        untuned=[entry.name for entry in grid.study.methods if not entry.tuned],
        select_by=sorted({NAMES[own.select_by] for own in settings}),
    )
    shown = [f"\nTest split, by {s['attribute']}\n{s['test'].to_string(index=False)}" for s in sections]
    return "\n".join([grid.study.title, *account.opening, *shown, "", *map(str, findings)])
