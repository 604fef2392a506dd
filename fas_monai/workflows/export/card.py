"""The model card. It takes counts and figures from the run's tables, and never a row."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from fas_monai import __version__
from fas_monai.audit import wording
from fas_monai.audit.run_report import audit_of_views, groups_to_audit
from fas_monai.core.components import targets
from fas_monai.runs import TrainedModel
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.group_sources import in_deployment
from fas_monai.runs.migrations.decisions import with_decisions
from fas_monai.runs.outcome import Outcome
from fas_monai.runs.record import RunRecord
from fas_monai.runs.trained import has_standard_preprocessing
from fas_monai.stats.intervals import FEWEST_PATIENTS
from fas_monai.tables.attributes import read_attribute
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.reading import read_table
from fas_monai.tables.splits import SHARES
from fas_monai.tables.status import read_status
from fas_monai.workflows.export.configs import WITHOUT_GROUPS
from fas_monai.workflows.export.disclosure import FEWEST_TO_SHOW, may_show

_HIDDEN = "not shown"
_OF_GROUPS = ("gradable_share", "auc", "sensitivity", "specificity")
_OF_ATTRIBUTES = ("es_auc", "es_auc_chance", "worst_group_auc")


def _literal(value: Any) -> Any:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", re.sub(r"\s+", " ", value)) if isinstance(value, str) else value


def _groups(manifest: Manifest) -> Iterator[tuple[str, str, np.ndarray]]:
    yield "", "", np.ones(len(manifest.rows), bool)
    layout = manifest.layout
    for spec in layout.attribute:
        attribute = read_attribute(manifest.table, spec, layout.unknown, manifest.problems, layout.known)
        for code, name in [*enumerate(attribute.names), (-1, "unknown")]:
            if (attribute.codes == code).any():
                yield attribute.name, name, attribute.codes == code


def _figure(metrics: pd.DataFrame, attribute: str, group: str, metric: str) -> str:
    rows = metrics[(metrics["attribute"] == attribute) & (metrics["group"] == group) & (metrics["metric"] == metric)]
    if rows.empty or np.isnan((row := rows.iloc[0])["value"]):
        return "undefined"
    interval = wording.ends(row["ci_low"], row["ci_high"])
    return wording.number(row["value"]) + (f" ({interval})" if interval else "")


def _by_group(rule: DecisionRule, manifest: Manifest) -> dict[str, Any] | None:
    """What the card says of `--threshold_by`. It names no group of only a few patients."""
    if not (by := rule.by):
        return None
    names, people = by.names_of(manifest.table), manifest.people()
    rows = [
        [name, rule.of_group(name).in_short, "Pooled, for too few cases" if name in by.too_few else ""]
        for name in by.groups
        if len(set(people[names == name])) >= FEWEST_TO_SHOW
    ]
    return {
        "title": by.grouping.title,
        "rows": [*rows, ["Unknown or new", rule.in_short, "The lowest"]],
        "unnamed": len(by.groups) - len(rows),
        "pooled": rule.pooled.in_short,
        "deployment": in_deployment(by),
        "formats": WITHOUT_GROUPS,
    }


def model_card(trained: TrainedModel, record: RunRecord, attributes: Sequence[str]) -> str:
    """`record` is the exported one. `attributes`, if any, take the place of the run's."""
    rule = trained.rule()
    manifest = trained.manifest(attributes or groups_to_audit(trained.manifest(), rule))
    people, replicates = manifest.people(), trained.settings["replicates"]
    views = manifest.task.views
    predictions = with_decisions(trained.folder.predictions, trained.record)
    audit = audit_of_views(manifest, predictions, rule, cross=False, replicates=replicates)
    by_view = audit.metrics.fillna({"attribute": "", "group": ""})
    metrics = by_view[by_view["view"] == views[0].name] if "view" in by_view else by_view
    every, groups, unnamed = list(_groups(manifest)), [], 0
    masks, kinds = np.array([members for *_, members in every]), [attribute for attribute, *_ in every]
    splits = [np.asarray(manifest.split == split) for split in SHARES]
    if not splits[-1].any():  # An adapted model's metrics may be cross-fitted, on the rows that adapted it.
        splits = [splits[0], splits[2], splits[1]]
    status = read_status(
        tested := read_table(trained.folder.predictions, [views[0].score]), tested.column(views[0].score)
    )
    if status is not None:  # Copies of training images are in no figure, and so in no count.
        splits[-1][splits[-1].copy()] = manifest.units().take(splits[-1]).without(status == "excluded")
    shown = np.array([may_show(list(masks[:, rows]), kinds, people[rows], manifest.labels[rows]) for rows in splits]).T
    for (attribute, name, members), allowed in zip(every, shown, strict=True):
        if name and len(set(people[members])) < FEWEST_TO_SHOW:
            unnamed += 1
            continue
        cells = [members & rows for rows in splits]
        counts = [
            f"{rows.sum():,} / {(manifest.labels[rows] == 1).sum():,} / {len(set(people[rows])):,}"
            if is_shown
            else _HIDDEN
            for rows, is_shown in zip(cells, allowed, strict=True)
        ]
        fewest = min(len(set(people[cells[-1] & (manifest.labels == label)])) for label in (0, 1))
        figures = [_figure(metrics, attribute, name, metric) if allowed[-1] else _HIDDEN for metric in _OF_GROUPS]
        row = {"attribute": attribute, "name": name or "everyone", "counts": counts, "figures": figures}
        groups.append(row | {"small": fewest < FEWEST_PATIENTS})
    others, tested_rows = [], splits[-1]
    for view in views[1:]:
        view_metrics, labels = by_view[by_view["view"] == view.name], manifest.targets[tested_rows, view.output]
        allowed = may_show(
            list(masks[:, tested_rows]), kinds, people[tested_rows], np.nan_to_num(labels, nan=-1).astype(int)
        )
        rows = [
            [
                attribute,
                name or "everyone",
                *(_figure(view_metrics, attribute, name, metric) for metric in _OF_GROUPS[1:]),
            ]
            for (attribute, name, members), is_shown in zip(every, allowed, strict=True)
            if is_shown and (members & tested_rows).any()
        ]
        others.append({"name": view.name, "threshold": rule.thresholds[view.output], "rows": rows})
    # ES-AUC and the worst group's AUC would give away a hidden group's.
    hidden = {attribute for attribute, allowed in zip(kinds, shown, strict=True) if not allowed[-1]}
    attributes = [name for name in dict.fromkeys(kinds) if name and name not in hidden]
    optimizer = trained.record.config.get("optimizer", {})
    pages = Environment(
        loader=PackageLoader("fas_monai.workflows.export", "."),
        finalize=_literal,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return pages.get_template("card.md").render(
        record=record,
        settings=record.settings,
        kind=trained.kind,
        model=record.export,
        adapted=record.adaptation,
        network=record.network_name,
        custom_steps=[] if has_standard_preprocessing(record) else targets(record.preprocessing),
        optimizer=str(optimizer.get("_target_", "AdamW")).rpartition(".")[2]
        if isinstance(optimizer, dict)
        else "its own optimiser",
        groups=groups,
        task=manifest.task,
        rule=rule,
        by_group=_by_group(rule, manifest),
        others=others,
        unnamed=unnamed,
        equity={name: [_figure(metrics, name, "", metric) for metric in _OF_ATTRIBUTES] for name in attributes},
        brier=_figure(metrics, "", "", "brier") if shown[0, -1] else _HIDDEN,
        has_patients=manifest.patients is not None,
        cautions=manifest.cautions,
        leaks=leakage.cautions if (leakage := trained.leakage) else [],
        outcome=Outcome.of(record),
        tested=int(splits[-1].sum()),
        refused=0 if status is None else np.count_nonzero(status == "refused"),
        admitted=bool(trained.record.statuses),
        limits={"name": FEWEST_TO_SHOW, "judge": FEWEST_PATIENTS},
        version=__version__,
    )
