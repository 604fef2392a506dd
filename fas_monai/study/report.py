"""A study's page and tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from fas_monai.audit.page import REPORT, write_report
from fas_monai.audit.wording import NAMES, Finding, number
from fas_monai.drawing import plot_style
from fas_monai.study import plots
from fas_monai.study.contrasts import Contrasts
from fas_monai.study.embedding import Embeddings
from fas_monai.study.findings import cautions, data_findings, method_findings, withheld_findings
from fas_monai.study.results import Results
from fas_monai.tables.status import marked_synthetic

TABLES = ("results.csv", "comparisons.csv", "sample_size.csv", "costs.csv", "runs.csv")
STUDY_FILES = (REPORT, *TABLES)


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
    notes = [grid.study.note, *cautions(results, contrasts.baseline, comparisons)]
    findings = [Finding("caution", "Note:", note) for note in notes if note]
    findings += [*dict.fromkeys(withheld_findings(results)), *method_findings(comparisons)]
    findings += data_findings(results, contrasts.baseline, figures, comparisons, more_data)
    embeddings = Embeddings(results, contrasts.baseline) if grid.study.umap else None
    with plot_style():
        attributes = figures.loc[figures["fraction"] == 1, "attribute"].unique()
        sections = [_section(results, attribute, figures, embeddings) for attribute in attributes]
    settings = [run.settings for run in grid.runs.values()]
    has_patients = all(seeds[min(seeds)].cases.patients is not None for seeds in results.test.values())
    options = {"title": grid.study.title, "replicates": grid.study.replicates, "seed": 0, "worse_eye": False}
    tables = (figures, comparisons, more_data, costs, runs)
    write_report(
        out,
        "study/study.html",
        dict(zip(TABLES, map(marked_synthetic, tables) if results.synthetic else tables, strict=True)),
        {},
        options=options | {"positive": settings[0].positive, "patient": has_patients},
        findings=findings,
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
    return "\n".join([grid.study.title, *shown, "", *map(str, findings)])
