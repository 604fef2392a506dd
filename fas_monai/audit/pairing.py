"""Two tables of predictions as one set of cases."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fas_monai.audit.cases import Cases, read_cases
from fas_monai.audit.options import CompareOptions, Options
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.tables.attributes import Attribute, group_key
from fas_monai.tables.columns import read_ids
from fas_monai.tables.reading import Table


def _sorted_by_id(table: Table, id_column: str, options: Options) -> tuple[pd.Index, Cases]:
    problems = Problems(table.source)
    ids = read_ids(table.column(id_column), problems)
    repeated = ids[ids.duplicated(keep=False) & (ids != "")]
    for name, rows in repeated.groupby(repeated).groups.items():
        problems.add(rows[0], f"the id {name!r} repeats, in rows {listing(rows)}", "repeats", repr(name))
    cases = read_cases(table, options.score, options, problems)
    order = np.argsort(ids.to_numpy(), kind="stable")
    return pd.Index(ids.iloc[order]), cases.take(order)


def _group_names(attribute: Attribute) -> np.ndarray:
    return np.array([*(repr(group_key(name)) for name in attribute.names), ""], object)[attribute.codes]


def pair(tables: tuple[Table, Table], options: CompareOptions) -> Cases:
    """The rows in the order of their ids. All but the scores and the thresholds must agree."""
    id_column = options.id
    (ids, a), (ids_b, b) = (
        _sorted_by_id(t, id_column, model) for t, model in zip(tables, options.of_each, strict=True)
    )
    if not ids.equals(ids_b):
        alone = zip(tables, (ids.difference(ids_b), ids_b.difference(ids)), strict=True)
        lines = [
            f"  only {table.source} has {listing(map(repr, unmatched))}" for table, unmatched in alone if len(unmatched)
        ]
        advice = "Two models can be compared only on the same cases. Runs need one split: train B on A's split.csv."
        raise InputError("\n".join([f"The values of '{id_column}' do not match:", *lines, advice]))
    differs = {options.label: a.label != b.label}
    differs |= {x.name: _group_names(x) != _group_names(y) for x, y in zip(a.attributes, b.attributes, strict=True)}
    if a.patients is not None and b.patients is not None:
        differs[options.patient or "patient"] = np.asarray(a.patients) != np.asarray(b.patients)
    eyes = [model_cases.units for model_cases in (a, b) if model_cases.units and model_cases.units.eye_column]
    if len(eyes) == 2:
        differs[str(eyes[0].eye_column)] = eyes[0].side != eyes[1].side
    named = b if a.patients is None else a
    if lines := [
        f"  '{name}' for the ids {listing(map(repr, ids[rows]))}" for name, rows in differs.items() if rows.any()
    ]:
        raise InputError("\n".join([f"{tables[0].source} and {tables[1].source} disagree on:", *lines]))
    return replace(
        a,
        scores=a.scores + b.scores,
        thresholds=a.thresholds + b.thresholds,
        decisions=a.decisions + b.decisions,
        units=eyes[0] if eyes else named.units,
        patients=named.patients,
        notes=named.notes,
        left_out=a.left_out | {why: rows | a.left_out.get(why, False) for why, rows in b.left_out.items()},
        has_status=a.has_status or b.has_status,
        synthetic=a.synthetic or b.synthetic,
    )
