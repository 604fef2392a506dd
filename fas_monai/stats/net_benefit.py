"""Decision curve analysis (Vickers and Elkin, Med Decis Making 26:565, 2006)."""

import numpy as np


def net_benefit(referred: np.ndarray, label: np.ndarray, risk: np.ndarray) -> np.ndarray:
    """Of fixed decisions at each threshold probability: true positives less weighted false ones, for each case."""
    hits, false_alarms = np.mean(referred & (label == 1)), np.mean(referred & (label == 0))
    return hits - false_alarms * risk / (1 - risk)


def decision_curve(probability: np.ndarray, label: np.ndarray, risk: np.ndarray) -> np.ndarray:
    """The net benefit of referring at or above each threshold probability. NaN is a retake, which is referred."""
    return np.array([net_benefit(~(probability < threshold), label, threshold) for threshold in risk])
