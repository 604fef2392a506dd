"""Checks a model's outputs and labels, and gives the scores by which each class is ranked against the rest."""

import numpy as np
from scipy.special import logsumexp


def _rows(mask: np.ndarray | np.bool_) -> str:
    rows = np.flatnonzero(mask)
    return ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10} more" if len(rows) > 10 else "")


def _log_odds(logits: np.ndarray) -> np.ndarray:
    """Each class's log-odds. They rank as the softmax does, without rounding confident rows to ties at 1."""
    logits = logits - logits.max(axis=1, keepdims=True)
    others = [logsumexp(np.delete(logits, column, axis=1), axis=1) for column in range(logits.shape[1])]
    return logits - np.stack(others, axis=1)


def _label_columns(y: np.ndarray, columns: int) -> tuple[np.ndarray, bool]:
    """Labels of shape (N, columns), and whether each row has one of several classes."""
    if y.shape[1] not in (1, columns):
        raise ValueError(f"y has {y.shape[1]} columns and y_pred has {columns}: give index labels, or as many columns.")
    indices, missing = y.shape[1] < columns, np.isnan(y)
    one_class = columns > 1 and (indices or bool(((y.sum(axis=1) == 1) | missing.all(axis=1)).all()))
    classes = np.arange(columns if indices else 2)
    allowed = np.isin(y, classes) | (missing & (columns > 1 and not one_class))
    if (bad := ~allowed.all(axis=1)).any():
        raise ValueError(f"y must be a whole number from 0 to {classes[-1]}, and is not in rows {_rows(bad)}.")
    return ((y == classes) if indices else y).astype(np.float64), one_class


def one_against_rest(y_pred: np.ndarray, y: np.ndarray, softmax: bool | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Scores and labels of shape (N, classes). Binary input has one column. NaN marks a missing label among several.

    With one class a row, scores are logits if any of them is outside 0 to 1, unless `softmax` says.
    """
    if y_pred.ndim not in (1, 2) or y.ndim not in (1, 2) or len(y) != len(y_pred):
        raise ValueError(f"y_pred and y must have shape (N,) or (N, C), got {y_pred.shape} and {y.shape}.")
    y_pred, y = (array[:, None] if array.ndim == 1 else array for array in (y_pred, y))
    if (bad := ~np.isfinite(y_pred).all(axis=1)).any():
        raise ValueError(f"y_pred is NaN or infinite in rows {_rows(bad)}.")
    if y_pred.shape[1] == 1 and (y_pred % 1 == 0).all() and y.shape[1] > 1:
        raise ValueError("y_pred holds hard decisions, and an AUC needs scores: pass the logits or the probabilities.")
    labels, one_class = _label_columns(y, y_pred.shape[1])
    if softmax and not one_class:
        raise ValueError("softmax=True needs y_pred of shape (N, C), and one class for each row of y.")
    if one_class and (((y_pred < 0) | (y_pred > 1)).any() if softmax is None else softmax):
        y_pred = _log_odds(y_pred)
    return y_pred, labels


def refuse_decisions(scores: np.ndarray, labels: np.ndarray) -> None:
    """The AUC of hard decisions is only their balanced accuracy. If all are right, any scores behind them give 1."""
    if np.isin(scores, (0, 1)).all() and scores.any() and not scores.all() and (scores == 1 - labels).any():
        raise ValueError(
            "y_pred holds hard decisions, 0 and 1, and an AUC needs scores: pass the logits or the probabilities. "
            "Behind AsDiscreted, use ESAUC(raw=True)."
        )
