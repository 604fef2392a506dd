"""A study's page and tables."""

from pathlib import Path
from typing import Any

import pandas as pd

from fas_monai.audit.account import Account
from fas_monai.audit.folder import write_files
from fas_monai.audit.page import render
from fas_monai.audit.wording import NAMES, ends, number
from fas_monai.core.plots import plot_style
from fas_monai.core.report_files import REPORT
from fas_monai.tables.status import marked_synthetic
from fas_monai.workflows.study import outside, plots
from fas_monai.workflows.study.contrasts import Contrasts
from fas_monai.workflows.study.embedding import Embeddings
from fas_monai.workflows.study.findings import (
    cautions,
    data_findings,
    method_findings,
    study_verdict,
    withheld_findings,
)
from fas_monai.workflows.study.gallery import Gallery
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.scoring import OVERALL, TITLES
from fas_monai.workflows.study.spec import Study

_CELL = ["backbone", "attribute", "fraction", "method"]
_TESTS = ["group", "metric", "difference", "ci_low", "ci_high", "p_bootstrap", "p_seeds", "seeds", "p_holm", "verdict"]
_COSTS = ["parameters", "trained_parameters", "training_seconds", "seconds_per_image"]
_COUNTS = ["unit", "n", "positives", "patients"]
_FIGURES = ["split", "group", "metric", "mean", "sd", "seeds", "settings", "view", "ci_low", "ci_high"]
_TABLES = {
    "results.csv": [*_CELL, *_FIGURES, *_COUNTS],
    "comparisons.csv": ["backbone", "attribute", "method", *_TESTS, "view"],
    "sample_size.csv": [*_CELL, *_TESTS, "view"],
    "costs.csv": ["backbone", "method", *_COSTS],
    "runs.csv": [*_CELL, "settings", "seed", "run", "status", "chosen", *(f"val_{m}" for m in OVERALL), "left_out"],
    "outside.csv": outside.COLUMNS,
}
STUDY_FILES = (REPORT, *_TABLES)


def wide(figures: pd.DataFrame) -> pd.DataFrame:
    """A row for each backbone and method, with each metric's mean, the seeds' standard deviation and any interval."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for row in figures.itertuples():
        cells = rows.setdefault((row.backbone, row.method), {"Backbone": row.backbone, "Method": row.method})
        cells["Settings"], cells["Seeds"] = row.settings, row.seeds
        spread = "" if pd.isna(row.sd) else f" \N{PLUS-MINUS SIGN} {row.sd:.3f}"
        interval = "" if pd.isna(row.ci_low) else f" ({ends(row.ci_low, row.ci_high)})"
        cells[plots.title(row.metric, row.group)] = number(row.mean) + spread + interval
    return pd.DataFrame(rows.values()).fillna("")


def _counts(test: pd.DataFrame) -> pd.DataFrame:
    """Models that were tested on other rows, or in another unit, add rows of their own."""
    rows = test.loc[test["metric"] == "auc", ["group", "unit", "n", "positives", "patients"]].drop_duplicates()
    rows = rows.replace({"group": {"": "everyone"}})
    return rows.set_axis(["Group", "Unit", "Number", "Positive", "Patients"], axis=1)


class _Sections:
    """A section of the page for each attribute and view."""

    def __init__(self, results: Results, baseline: str | None, sites: pd.DataFrame | None, gallery: Gallery) -> None:
        self.results, self.sites, self.gallery = results, sites, gallery
        self.embeddings = Embeddings(results, baseline) if results.grid.study.umap else None
        self.made: list[dict[str, Any]] = []

    def add(self, attribute: str, view: str, figures: pd.DataFrame) -> None:
        tested, whole = figures[figures["split"] == "test"], figures[figures["fraction"] == 1]
        if (test := whole[whole["split"] == "test"]).empty:
            return
        drawn = {"methods": plots.bars(test, "backbone", "method"), "trade_off": plots.trade_off(test)}
        if test["backbone"].nunique() > 1:
            drawn["backbones"] = plots.bars(test, "method", "backbone")
        if (tested["fraction"] < 1).any():
            drawn["sample_size"] = plots.sample_size(
                tested, self.results.grid.fraction_group(attribute) or "all groups"
            )
        tables = {"test": wide(test), "val": wide(whole[whole["split"] == "val"]), "counts": _counts(test)}
        if self.sites is not None and len(sites := self.sites.query("attribute == @attribute and view == @view")):
            drawn["outside"], tables["outside"] = (
                plots.outside(sites[sites["side"] != outside.CHANGE]),
                outside.side_by_side(sites),
            )
        if self.embeddings and all(section["attribute"] != attribute for section in self.made):
            maps = (self.embeddings.plot(backbone, attribute) for backbone in test["backbone"].unique())
            drawn |= {f"umap_{position}": figure for position, figure in enumerate(maps, 1) if figure}
        name = f"{attribute}, for {view}" if view else attribute
        svgs = {kind: self.gallery.add(len(self.made) + 1, name, kind, figure) for kind, figure in drawn.items()}
        self.made.append({"attribute": attribute, "view": view, "name": name, "plots": svgs, **tables})


def _tested_on(study: Study) -> str:
    if study.folds:
        return f"The test rows of {study.folds} folds"
    return "Each site, tested by the models that left it out" if study.outside else "Test split"


def write_study(results: Results, out: Path) -> str:
    """Write the page, the tables and the plots, and return what the terminal shows."""
    grid, study, contrasts, gallery = results.grid, results.grid.study, Contrasts(results), Gallery(out)
    figures, comparisons, more_data = results.figures_table(), contrasts.against_plain(), contrasts.more_data()
    costs, runs = results.costs_table(), results.runs_table()
    sites = outside.outside_table(results) if study.outside else None
    findings = [] if sites is None or sites.empty else list(outside.outside_findings(sites, contrasts.baseline))
    findings += [*dict.fromkeys(withheld_findings(results)), *method_findings(comparisons)]
    findings += data_findings(results, contrasts.baseline, figures, comparisons, more_data)
    account = Account(
        list(study_verdict(results, comparisons)),
        list(filter(None, [study.note, *cautions(results, contrasts.baseline, comparisons)])),
        list(dict.fromkeys(note for data in grid.data.values() for note in data.notes)),
        findings,
    )
    sections = _Sections(results, contrasts.baseline, sites, gallery)
    with plot_style():
        for (attribute, view), section_figures in figures.groupby(["attribute", "view"], sort=False):
            sections.add(attribute, view, section_figures)
    page = render(
        "workflows/study/study.html",
        options={"title": study.title, "replicates": study.replicates, "seed": 0},
        by_patient=all(seeds[min(seeds)].cases.patients is not None for seeds in results.test.values()),
        study=study,
        titles=TITLES,
        tested_on=_tested_on(study),
        account=account,
        sections=sections.made,
        comparisons=comparisons,
        costs=costs,
        failures=results.failures,
        run_count=len(grid.runs),
        budgets=sorted({grid.budget(backbone) for backbone in grid.backbones}),
        untuned=[entry.name for entry in study.methods if not entry.tuned],
        select_by=sorted({NAMES[run.settings.select_by] for run in grid.runs.values()}),
    )
    made = zip(_TABLES.items(), (figures, comparisons, more_data, costs, runs, sites), strict=True)
    mark = marked_synthetic if results.synthetic else pd.DataFrame
    tables = {name: None if rows is None else mark(rows[columns]) for (name, columns), rows in made}
    write_files(out, page, tables | gallery.files)
    shown = [f"\n{_tested_on(study)}, by {s['name']}\n{s['test'].to_string(index=False)}" for s in sections.made]
    return "\n".join([study.title, *account.opening, *shown, "", *map(str, findings)])
