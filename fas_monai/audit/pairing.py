"""Two tables of predictions as one set of cases."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fas_monai.audit.cases import Cases, read_cases
from fas_monai.audit.options import CompareOptions
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.tables.attributes import Attribute, group_key
from fas_monai.tables.columns import read_ids
from fas_monai.tables.reading import Table


def unique_ids(table: Table, column: str, problems: Problems) -> pd.Series:
    ids = read_ids(table.column(column), problems)
    repeated = ids[ids.duplicated(keep=False) & (ids != "")]
    for name, rows in repeated.groupby(repeated).groups.items():
        problems.add(rows[0], f"the id {name!r} repeats, in rows {listing(rows)}", "repeats", repr(name))
    return ids


def in_a_fixed_order(cases: Cases) -> Cases:
    """Sorted by their content, so that the bootstrap does not depend on the order of a file."""
    columns = [cases.patient, *(attribute.codes for attribute in cases.attributes), cases.label, *cases.scores]
    return cases.take(np.lexsort([*columns, *(decided for decided in cases.decided if decided is not None)]))


def _sorted_by_id(table: Table, options: CompareOptions) -> tuple[pd.Index, Cases]:
    problems = Problems(table.source)
    ids = unique_ids(table, options.id, problems) if options.id else table.frame.index.to_series()
    cases = read_cases(table, options.score, options, problems)
    order = np.argsort(ids.to_numpy(), kind="stable")
    return pd.Index(ids.iloc[order]), cases.take(order)


def _group_names(attribute: Attribute) -> np.ndarray:
    return np.array([*(repr(group_key(name)) for name in attribute.names), ""], object)[attribute.codes]


def pair(tables: tuple[Table, Table], options: CompareOptions) -> Cases:
    """The rows in the order of their ids. All but the scores and the thresholds must agree.

    Two models in one table need no ids.
    """
    (ids, a), (ids_b, b) = map(_sorted_by_id, tables, options.of_each)
    if not ids.equals(ids_b):
        alone = zip(tables, (ids.difference(ids_b), ids_b.difference(ids)), strict=True)
        lines = [
            f"  only {table.source} has {listing(map(repr, unmatched))}" for table, unmatched in alone if len(unmatched)
        ]
        advice = (
            "Two models can be compared only on the same cases. Train the second run on the first's split.csv, with "
            "the original manifest's folder as --dataset_dir."
        )
        raise InputError("\n".join([f"The values of '{options.id}' do not match:", *lines, advice]))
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
    paired = replace(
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
    return paired if options.id else in_a_fixed_order(paired)
