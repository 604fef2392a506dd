"""Each model on the test patients of the sites that it was trained on, and on the site that it never saw."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.audit.wording import Conclusion
from fas_monai.stats.bootstrap import ModelScores, bootstrap
from fas_monai.stats.difference import difference
from fas_monai.stats.intervals import Draws
from fas_monai.workflows.study.names import change, method_name, metric_name
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.scoring import Scored, counts, on_common_rows, read_scored

METRICS = ("auc", "sensitivity", "specificity")
SIDES = ("inside", "outside")
CHANGE = "outside minus inside"
_KEYS = ["backbone", "attribute", "method", "view", "left_out"]
COLUMNS = [*_KEYS, "side", "metric", "mean", "sd", "seeds", "ci_low", "ci_high", "unit", "n", "positives", "patients"]


def _measure(scored: Scored, seed: int) -> dict[str, Draws]:
    """As in the audit, a retake counts as referred."""
    units = scored.units
    model = ModelScores(units.scores[0], ranked=units.ranked, decisions=units.decided[0])
    return bootstrap([model], units.label, units.patient, [], scored.options.replicates, seed, int)[0][0]


def _rows(sides: dict[str, list[Scored]]) -> Iterator[dict[str, Any]]:
    """The inside and the outside test sets have different patients, so they are resampled independently."""
    measured = {side: [_measure(scored, SIDES.index(side)) for scored in seeds] for side, seeds in sides.items()}
    for metric in METRICS:
        draws = {side: [of_seed[metric] for of_seed in seeds] for side, seeds in measured.items()}
        estimates = {side: [draw.estimate for draw in seeds] for side, seeds in draws.items()}
        if len(sides) == len(SIDES):
            pairs = zip(*(draws[side] for side in SIDES), strict=True)
            estimates[CHANGE] = [difference(inside, outside) for inside, outside in pairs]
        for side, seeds in estimates.items():
            table = pd.DataFrame(
                [(estimate.value, estimate.low, estimate.high) for estimate in seeds],
                columns=["mean", "ci_low", "ci_high"],
            )
            row = {"side": side, "metric": metric, "sd": table["mean"].std(), "seeds": len(seeds), **table.mean()}
            first = sides[side][0] if side in sides else None
            yield row | (counts(first.cases if metric == "auc" else first.units) if first else {})


def outside_table(results: Results) -> pd.DataFrame:
    study, test = results.grid.study, {}
    for cell, trials in results.chosen.items():
        for trial, side in ((trial, side) for trial in trials for side in SIDES if cell.fraction == 1):
            for view, scored in read_scored([trial.run], cell.attribute, side, study.replicates).items():
                test[(cell.backbone, cell.attribute, cell.method, view, trial.left_out), side, trial.seed] = scored
    models: dict[tuple[str, ...], dict[str, list[Scored]]] = defaultdict(lambda: defaultdict(list))
    for (key, side, _), scored in on_common_rows(test).items():
        models[key][side].append(scored)
    rows = [dict(zip(_KEYS, key, strict=True)) | row for key, sides in models.items() for row in _rows(sides)]
    return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(("n", "positives", "patients"), "Int64"))


def outside_findings(table: pd.DataFrame, baseline: str | None) -> Iterator[Conclusion]:
    """For plain training, or else the first method, the change of each metric at each site."""
    changes = table[(table["side"] == CHANGE) & (table["attribute"] == table["attribute"].iloc[0])]
    method = baseline or table["method"].iloc[0]
    for (backbone, view, site), rows in changes[changes["method"] == method].groupby(
        ["backbone", "view", "left_out"], sort=False
    ):
        texts = (f"{metric_name(r.metric)} {change(r.metric, r.mean, r.ci_low, r.ci_high)}" for r in rows.itertuples())
        model = f"{method_name(method)} with {backbone}" + f", for {view}" * bool(view)
        text = f"{model}, against the sites that trained it: {'; '.join(texts)}."
        yield Conclusion(
            "shown" if np.any(rows["ci_high"] < 0) else "fact", f"At {site}, a site that it never saw:", text
        )
