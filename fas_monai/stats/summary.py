"""The figures of one set of predictions, without intervals: what a training loop needs."""

import warnings
from typing import Any

import numpy as np

from fas_monai.stats.equity import DISPARITIES, disparity, equity_scaled
from fas_monai.stats.groups import UNKNOWN, Groups
from fas_monai.stats.roc import SPECIFICITIES, observed


def _rows(mask: np.ndarray | np.bool_) -> str:
    rows = np.flatnonzero(mask)
    return ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10} more" if len(rows) > 10 else "")


def one_against_rest(y_pred: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Check scores and labels, and give both the shape (N, classes). Binary input has one column."""
    if y_pred.ndim not in (1, 2) or y.ndim not in (1, 2) or len(y) != len(y_pred):
        raise ValueError(f"y_pred and y must have shape (N,) or (N, C), got {y_pred.shape} and {y.shape}.")
    y_pred, y = (array[:, None] if array.ndim == 1 else array for array in (y_pred, y))
    columns = y_pred.shape[1]
    if y.shape[1] not in (1, columns):
        raise ValueError(f"y has {y.shape[1]} columns and y_pred has {columns}: give index labels, or as many columns.")
    if (bad := ~np.isfinite(y_pred).all(axis=1)).any():
        raise ValueError(f"y_pred is NaN or infinite in rows {_rows(bad)}.")
    classes = np.arange(2 if y.shape == y_pred.shape else columns)
    if (bad := ~np.isin(y, classes).all(axis=1)).any():
        raise ValueError(f"y must be a whole number from 0 to {classes[-1]}, and is not in rows {_rows(bad)}.")
    return y_pred, y == (1 if y.shape == y_pred.shape else classes)


def _figures(score: np.ndarray, label: np.ndarray, members: list[np.ndarray]) -> np.ndarray:
    """AUC and the sensitivities (rows) of everyone and of each set of members (columns)."""
    curves = [observed(score, label, rows) for rows in (np.arange(len(score)), *members)]
    thresholds = [curves[0].threshold_at(specificity) for specificity in SPECIFICITIES.values()]
    return np.array([[curve.auc()[0], *(curve.sensitivity(t)[0] for t in thresholds)] for curve in curves]).T


def summarise(y_pred: np.ndarray, y: np.ndarray, groups: Groups) -> dict[str, Any]:
    """Overall, equity-scaled and group figures. With several classes, each AUC is the macro average."""
    scores, labels = one_against_rest(y_pred, y)
    if len(groups.codes) != len(scores):
        raise ValueError(f"There are {len(scores)} scores and {len(groups.codes)} groups: give one group a sample.")
    known = len(groups.names)
    members = [np.flatnonzero(groups.codes == code) for code in (*range(known), UNKNOWN)]
    table = np.mean([_figures(s, t, members) for s, t in zip(scores.T, labels.T, strict=True)], axis=0)
    names = ["auc", *SPECIFICITIES]
    result: dict[str, Any] = {}
    for name, row in zip(names, table, strict=True):
        defined = row[1:-1][~np.isnan(row[1:-1])]
        result[name] = float(row[0])
        result[f"es_{name}"] = float(equity_scaled(row[0], defined)) if len(defined) else np.nan
    auc, group_aucs = table[0, 0], table[0, 1:-1]
    undefined = [name for name, value in zip(groups.names, group_aucs, strict=True) if np.isnan(value)]
    defined = group_aucs[~np.isnan(group_aucs)]
    result["worst_group_auc"] = float(defined.min()) if len(defined) else np.nan
    for name, measure in DISPARITIES.items():
        result[name] = float(disparity(measure(defined), auc)) if len(defined) > 1 else np.nan
    rows = [
        {"n": len(rows), **dict(zip(names, column.tolist(), strict=True)), "auc_gap": float(column[0] - auc)}
        for rows, column in zip(members, table.T[1:], strict=True)
    ]
    result["groups"] = dict(zip(groups.names, rows, strict=False))
    result["unknown"] = rows[-1] if len(members[-1]) else None
    if np.isnan(auc):
        warnings.warn("AUC is undefined: the labels do not hold every class.", stacklevel=3)
    elif undefined:
        warnings.warn(f"These groups lack a class, have no AUC and are left out of ES-AUC: {undefined}.", stacklevel=3)
    elif not known:
        warnings.warn("ES-AUC is undefined: every sample's group is unknown.", stacklevel=3)
    return result
