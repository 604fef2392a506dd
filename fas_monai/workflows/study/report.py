"""A study's page and tables."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from fas_monai.audit.account import Account
from fas_monai.audit.folder import write_files
from fas_monai.audit.page import render
from fas_monai.audit.wording import NAMES
from fas_monai.core.plots import plot_style, to_svg
from fas_monai.core.report_files import REPORT
from fas_monai.tables.status import marked_synthetic
from fas_monai.workflows.study import names, outside, plots, tables
from fas_monai.workflows.study.contrasts import Contrasts
from fas_monai.workflows.study.embedding import Embeddings
from fas_monai.workflows.study.findings import (
    cautions,
    data_findings,
    withheld_findings,
)
from fas_monai.workflows.study.gallery import Gallery
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.scoring import OVERALL
from fas_monai.workflows.study.sections import Section, sections_of
from fas_monai.workflows.study.spec import Study
from fas_monai.workflows.study.verdict import at_chance, cohort, study_verdict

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
_FOREST_ROWS = 27  # As many as fit on the first screen.
STUDY_FILES = (REPORT, *_TABLES)


def _plots(section: Section, sites: pd.DataFrame | None, embeddings: Embeddings | None) -> dict[str, Figure]:
    tested = section.figures[section.figures["split"] == "test"]
    drawn = {"methods": plots.methods(section, [section.reference, *section.rivals])}
    drawn["trade_off"] = plots.trade_off(section.of_split("test"))
    if len(section.backbones) > 1:
        drawn["backbones"] = plots.backbones(section)
    if (tested["fraction"] < 1).any():
        whose = section.results.grid.fraction_group(section.attribute) or "all groups"
        drawn["sample_size"] = plots.sample_size(tested, whose)
    if sites is not None and len(rows := tables.of_section(sites, section)):
        drawn["outside"] = plots.outside(rows)
    if embeddings:
        maps = (embeddings.plot(backbone, section.attribute) for backbone in section.backbones)
        drawn |= {f"umap_{position}": figure for position, figure in enumerate(maps, 1) if figure}
    return drawn


def _draw(sections: list[Section], sites: pd.DataFrame | None, gallery: Gallery) -> tuple[str, list[dict[str, str]]]:
    """The first screen's plot, which has as many methods as fit, and each section's plots by their kind."""
    first, drawn = sections[0], []
    embeddings = Embeddings(first.results, first.plain) if first.results.grid.study.umap else None
    with plot_style():
        for number, section in enumerate(sections, 1):
            is_repeat = any(other.attribute == section.attribute for other in sections[: number - 1])
            title = section.attribute + f", for {section.view}" * bool(section.view)
            figures = _plots(section, sites, None if is_repeat else embeddings)
            drawn.append({kind: gallery.add(number, title, kind, figure) for kind, figure in figures.items()})
        if len(first.rivals) <= (room := max(_FOREST_ROWS // len(first.groups) - 2, 1)):
            return drawn[0]["methods"], drawn
        return to_svg(plots.methods(first, [first.reference, *first.rivals[:room]])), drawn


def _tested_on(study: Study) -> str:
    if study.folds:
        return f", in {study.folds}-fold cross-validation"
    return ", by models that never saw their site" * bool(study.outside)


def write_study(results: Results, out: Path) -> str:
    """Write the page, the tables and the plots, and return what the terminal shows."""
    grid, study, contrasts, gallery = results.grid, results.grid.study, Contrasts(results), Gallery(out)
    figures, comparisons, more_data = results.figures_table(), contrasts.against_plain(), contrasts.more_data()
    costs, runs = results.costs_table(), results.runs_table()
    sites = outside.outside_table(results) if study.outside else None
    sections = sections_of(results, contrasts.baseline, figures, comparisons)
    verdict, findings = study_verdict(sections, comparisons)
    findings += [] if sites is None or sites.empty else outside.outside_findings(sites, contrasts.baseline)
    findings += dict.fromkeys(withheld_findings(results))
    findings += data_findings(results, contrasts.baseline, figures, comparisons, more_data)
    account = Account(
        verdict,
        list(filter(None, [at_chance(results), *cautions(results, contrasts.baseline, comparisons)])),
        list(dict.fromkeys(note for data in grid.data.values() for note in data.notes)),
        findings,
    )
    opening_plot, drawn = _draw(sections, sites, gallery)
    page = render(
        "workflows/study/study.html",
        options={"title": study.title, "replicates": study.replicates, "seed": 0},
        by_patient=all(seeds[min(seeds)].cases.patients is not None for seeds in results.test.values()),
        study=study,
        names=names,
        tables=tables,
        cohort=cohort(sections[0]),
        tested_on=_tested_on(study),
        account=account,
        sections=sections,
        opening_plot=opening_plot,
        forest_rows=len(sections[0].groups) * (len(sections[0].rivals) + 2),
        drawn=drawn,
        sites=sites,
        costs=costs,
        any_frozen=any(run.settings.frozen for run in grid.runs.values()),
        failures=results.failures,
        run_count=len(grid.runs),
        budgets=sorted({grid.budget(backbone) for backbone in grid.backbones}),
        untuned=[entry.name for entry in study.methods if not entry.tuned],
        select_by=sorted({NAMES[run.settings.select_by] for run in grid.runs.values()}),
    )
    made = zip(_TABLES.items(), (figures, comparisons, more_data, costs, runs, sites), strict=True)
    mark = marked_synthetic if results.synthetic else pd.DataFrame
    files = {name: None if rows is None else mark(rows[columns]) for (name, columns), rows in made}
    write_files(out, page, files | gallery.files)
    opening = [study.title, study.note, *(f"Caution: {caution}" for caution in account.cautions)]
    shown = [f"By {section.name}, with 95% intervals:\n{tables.as_text(section)}" for section in sections]
    parts = [opening, *([text] for text in shown), map(str, verdict), map(str, findings)]
    return "\n\n".join(filter(None, ("\n".join(filter(None, part)) for part in parts)))
