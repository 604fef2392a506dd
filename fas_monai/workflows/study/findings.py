"""What a study's tables say, in plain sentences."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.audit.wording import Conclusion, count, ends, number
from fas_monai.core.errors import listing
from fas_monai.runs.migrations.records import FORMAT_VERSION
from fas_monai.tables.attributes import group_key
from fas_monai.workflows.study.names import method_name, metric_name
from fas_monai.workflows.study.results import Results

_GAINS = ("higher", "may be higher")


def _change(row: Any) -> str:
    return f"{number(row.difference, '+')} (95% CI {ends(row.ci_low, row.ci_high, '+')}; {row.verdict})"


def cautions(results: Results, baseline: str | None, comparisons: pd.DataFrame) -> Iterator[str]:
    grid = results.grid
    if results.synthetic:
        yield "The images are SYNTHETIC phantoms. The results say nothing about patients."
    chosen = (trial.run for cell, trials in results.chosen.items() for trial in trials if cell.fraction == 1)
    leaks = (text for run in chosen if (leakage := run.record.leakage) for text in leakage.cautions)
    yield from islice(leaks, 1)  # The runs share their manifest.
    if earlier := len(grid.runs_before(FORMAT_VERSION)):
        which = "these runs" if earlier == len(grid.runs) else f"{earlier:,} of these runs"
        yield f"An earlier release trained {which}, with its own defaults. For today's, pass another --out."
    if results.failures:
        yield f"{count(len(results.failures), 'run')} of {len(grid.runs):,} failed. The metrics are from the others."
    if lost := [name for name in dict.fromkeys(t.left_out for t in grid.trials) if name not in results.left_out]:
        yield f"The metrics lack the test patients of {listing(lost)}, since no run without them finished."
    if views := results.untested_views:
        yield f"No AUC is defined for {listing(views)}, whose test cases are all of one class."
    if len(grid.study.seeds) < 2 and len(comparisons):
        yield "One seed cannot show the noise of training, so no method is called better."
    if baseline is None:
        yield "The study has no plain training to compare with."
        return
    compared = set(zip(comparisons["backbone"], comparisons["attribute"], comparisons["method"], strict=True))
    cells = [cell for cell in results.chosen if cell.fraction == 1 and cell.method != baseline]
    if alone := {cell.method for cell in cells if (cell.backbone, cell.attribute, cell.method) not in compared}:
        yield f"Not compared, for want of a plain run with the same seed and test images: {listing(sorted(alone))}."
    methods = {run.settings.method: run.settings.training_method for run in grid.runs.values()}
    for name in (name for name, method in methods.items() if method.needs_group_in_use):
        yield f"A {name} model needs each patient's group when it is used. The other methods do not."


def withheld_findings(results: Results) -> Iterator[Conclusion]:
    """For each test set and attribute, the images that have no result and each group's gradable share."""
    for seeds in results.test.values():
        table = seeds[min(seeds)].table
        usable, groups = ~table.left_out["excluded"], table.attributes[0]
        scored = table.ranked & usable
        if scored.all():
            continue
        members = {name: usable & (groups.codes == code) for code, name in enumerate(groups.names)}
        shares = [f"{number(scored[rows].mean())} for {name}" for name, rows in members.items() if rows.any()]
        by_patient = ", and no patient with an ungradable eye" * (seeds[min(seeds)].options.unit == "patient")
        yield Conclusion(
            "fact",
            f"Images without a result, by {groups.name}:",
            f"of {count(len(usable), 'test image')}, {(usable & ~scored).sum():,} were ungradable or refused, and "
            f"{(~usable).sum():,} left out. Every AUC uses only the {scored.sum():,} that all runs "
            f"scored{by_patient}. The gradable share is {listing(shares, most=50)}.",
        )


def data_findings(
    results: Results, baseline: str | None, figures: pd.DataFrame, comparisons: pd.DataFrame, more_data: pd.DataFrame
) -> Iterator[Conclusion]:
    """Compares the gain from the last doubling of the data with that of the best method on validation."""
    plain = more_data[more_data["method"] == baseline]
    methods = {entry.name: entry.settings["method"] for entry in results.grid.study.methods}
    for key, rows in plain.groupby(["backbone", "attribute", "view"], sort=False):
        backbone, attribute, view = key
        group = results.grid.fraction_group(attribute)

        def target(table: pd.DataFrame, key: tuple = key, group: str | None = group) -> pd.DataFrame:
            table = table[(table["backbone"] == key[0]) & (table["attribute"] == key[1]) & (table["view"] == key[2])]
            if not group:
                return table[table["metric"] == "worst_group_auc"]
            table = table[table["metric"] == "auc"]
            return table.loc[[group_key(name) == group_key(group) for name in table["group"]]]

        if (rows := target(rows)).empty:
            continue
        data = rows.iloc[np.argmin(np.abs(rows["fraction"] - 0.5))]
        text = (
            f"Going from {data.fraction:.0%} to all of {'its' if group else 'the'} training patients changes "
            f"plain training's {metric_name(data.metric, data.group)} by {_change(data)}."
        )
        tested, reweighting = target(comparisons), False
        rivals = target(figures).query("split == 'val' and fraction == 1").dropna(subset="mean")
        rivals = rivals[rivals["method"].isin(tested["method"]) & (rivals["method"].map(methods) != "plain")]
        if len(rivals):
            best = tested[tested["method"] == rivals.loc[rivals["mean"].idxmax(), "method"]].iloc[0]
            text += f" The best method on validation, {method_name(best.method)}, changes it by {_change(best)}."
            reweighting = best.verdict in _GAINS
        advice = {
            (True, True): "both more data and the method help.",
            (True, False): "collect more data.",
            (False, True): "the method helps, and more data is not shown to.",
            (False, False): "neither more data nor a method is shown to help.",
        }[data.verdict in _GAINS, reweighting]
        whose = f"{group or 'the worst group'} ({attribute})" + f", for {view}" * bool(view)
        yield Conclusion("fact", f"{backbone}, {whose}: {advice}", text)
