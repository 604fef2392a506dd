"""The metrics of one set of predictions, without intervals: what a training loop needs."""

import warnings
from typing import Any

import numpy as np

from fas_monai.stats.equity import DISPARITIES, disparity, equity_scaled, summed_gaps, worst_group
from fas_monai.stats.groups import UNKNOWN, Groups
from fas_monai.stats.roc import SPECIFICITIES, observed, ratio


def _members(groups: Groups, samples: int) -> list[np.ndarray]:
    """The rows of each group, and last those of the unknown one."""
    if len(groups.codes) != samples:
        raise ValueError(f"There are {samples} scores and {len(groups.codes)} groups: give one group a sample.")
    return [np.flatnonzero(groups.codes == code) for code in (*range(len(groups.names)), UNKNOWN)]


def _by_group(names: list[str], rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"groups": dict(zip(names, rows, strict=False)), "unknown": rows[-1] if rows[-1]["n"] else None}


def _table(score: np.ndarray, label: np.ndarray, members: list[np.ndarray]) -> np.ndarray:
    """AUC and the sensitivities (rows) of everyone and of each set of members (columns)."""
    curves = [observed(score, label, rows[~np.isnan(label[rows])]) for rows in (np.arange(len(score)), *members)]
    thresholds = [curves[0].threshold_at(specificity) for specificity in SPECIFICITIES.values()]
    return np.array([[curve.auc()[0], *(curve.sensitivity(t)[0] for t in thresholds)] for curve in curves]).T


def _named(table: np.ndarray, sizes: list[int], group_names: list[str]) -> dict[str, Any]:
    names = ["auc", *SPECIFICITIES]
    result: dict[str, Any] = {}
    for name, row in zip(names, table, strict=True):
        defined = row[1:-1][~np.isnan(row[1:-1])]
        result[name] = float(row[0])
        result[f"es_{name}"] = float(equity_scaled(row[0], defined)) if len(defined) else np.nan
    auc, group_aucs = table[0, 0], table[0, 1:-1]
    defined = group_aucs[~np.isnan(group_aucs)]
    result["worst_group_auc"] = float(worst_group(group_aucs))
    for name, measure in DISPARITIES.items():
        result[name] = float(disparity(measure(defined), auc)) if len(defined) > 1 else np.nan
    rows = [
        {"n": size, **dict(zip(names, column.tolist(), strict=True)), "auc_gap": float(column[0] - auc)}
        for size, column in zip(sizes, table.T[1:], strict=True)
    ]
    return result | _by_group(group_names, rows)


def summarise(scores: np.ndarray, labels: np.ndarray, groups: Groups) -> dict[str, Any]:
    """Overall, equity-scaled and group metrics of checked scores. Several columns give their macro average."""
    members = _members(groups, len(scores))
    scores, labels = (array.reshape(len(array), -1).T.astype(np.float64) for array in (scores, labels))
    tables = [_table(score, label, members) for score, label in zip(scores, labels, strict=True)]
    result = _named(np.mean(tables, axis=0), [len(rows) for rows in members], groups.names)
    if len(tables) > 1:
        sizes = [[int(known[rows].sum()) for rows in members] for known in ~np.isnan(labels)]
        result["classes"] = [_named(table, size, groups.names) for table, size in zip(tables, sizes, strict=True)]
    if np.isnan(result["auc"]):
        warnings.warn("AUC is undefined: the labels do not hold every class.", stacklevel=4)
    elif undefined := [name for name, figures in result["groups"].items() if np.isnan(figures["auc"])]:
        warnings.warn(f"These groups lack a class, have no AUC and are left out of ES-AUC: {undefined}.", stacklevel=4)
    elif not groups.names:
        warnings.warn("ES-AUC is undefined: every sample's group is unknown.", stacklevel=4)
    return result


def _mean(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis, ignoring NaN."""
    return ratio(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


def summarise_means(values: np.ndarray, groups: Groups, higher_is_better: bool) -> dict[str, Any]:
    """Overall, equity-scaled and group means of `values`, which have shape (samples, classes)."""
    samples = _mean(values)
    mean = float(_mean(samples))
    rows = [
        {"n": int((~np.isnan(samples[rows])).sum()), "mean": float(_mean(samples[rows]))}
        for rows in _members(groups, len(values))
    ]
    result: dict[str, Any] = {"es_mean": np.nan, "mean": mean, "worst_group_mean": np.nan}
    if len(means := np.array([row["mean"] for row in rows[:-1] if row["n"]])):
        result["worst_group_mean"] = float(means.min() if higher_is_better else means.max())
        if higher_is_better:
            result["es_mean"] = float(equity_scaled(mean, means))
        else:
            result["es_mean"] = mean + float(summed_gaps(means - mean)) if np.isfinite(mean) else mean
    if values.shape[1] > 1:
        result["classes"] = [summarise_means(column[:, None], groups, higher_is_better) for column in values.T]
    return result | _by_group(groups.names, rows)
