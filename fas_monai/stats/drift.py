"""A test of equal means for two samples of scores or features, from their moments alone."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

SKETCH_SIZE = 16
FEWEST = 30
_LARGEST_LOGIT = 12


def sketch(features: np.ndarray) -> np.ndarray:
    """A random projection of the last axis to 16 values. The signs are fixed, since sketches are stored."""
    width = features.shape[-1]
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"fas_monai").digest(width * SKETCH_SIZE // 8), np.uint8))
    return (features @ (2.0 * bits.reshape(width, SKETCH_SIZE) - 1) / np.sqrt(width)).astype("<f4")


def log_odds(probability: Any) -> np.ndarray:
    return np.clip(special.logit(np.asarray(probability, float)), -_LARGEST_LOGIT, _LARGEST_LOGIT)


class Moments(NamedTuple):
    """The mean and covariance of `n` independent rows, such as patients."""

    n: int
    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, clusters: np.ndarray | None = None) -> "Moments | None":
        """A cluster counts once, with the mean of its rows, and NaN is left out. Fewer than 30 have no moments."""
        rows = pd.DataFrame(values, dtype=float)
        rows = (rows if clusters is None else rows.groupby(clusters).mean()).dropna().to_numpy()
        return cls(len(rows), rows.mean(axis=0), np.atleast_2d(np.cov(rows.T))) if len(rows) >= FEWEST else None

    def to_json(self) -> dict[str, Any]:
        return {"n": self.n, "mean": self.mean.tolist(), "covariance": self.covariance.tolist()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Moments":
        return cls(stored["n"], np.array(stored["mean"]), np.array(stored["covariance"]))


class Shift(NamedTuple):
    """`size` is the bias-corrected Mahalanobis distance between the means, or in one dimension Cohen's d."""

    size: float
    p: float


def shift(before: Moments, after: Moments) -> Shift:
    """Hotelling's test without equal covariances, with Krishnamoorthy and Yu's degrees of freedom.

    In one dimension it is Welch's t-test. Directions in which neither sample varies are left out.
    """
    errors = [sample.covariance / sample.n for sample in (before, after)]
    variances, axes = np.linalg.eigh(errors[0] + errors[1])
    varying = variances > max(1e-9 * variances.max(), 1e-24)
    if not (rank := int(varying.sum())):
        return Shift(0.0, 1.0)
    whiten, difference = axes[:, varying] / np.sqrt(variances[varying]), after.mean - before.mean
    gap, shares = difference @ whiten, [whiten.T @ error @ whiten for error in errors]
    spread = sum(
        (np.trace(share @ share) + np.trace(share) ** 2) / (sample.n - 1)
        for share, sample in zip(shares, (before, after), strict=True)
    )
    df = (rank + rank**2) / spread
    p = special.fdtrc(rank, df - rank + 1, gap @ gap * (df - rank + 1) / (df * rank))
    pooled = sum((sample.n - 1) * sample.n * share for share, sample in zip(shares, (before, after), strict=True))
    inverse = np.linalg.inv(pooled / (before.n + after.n - 2))
    if len(difference) == 1:
        return Shift(float(np.sign(difference[0]) * np.sqrt(gap @ inverse @ gap)), float(p))
    return Shift(float(np.sqrt(max(gap @ inverse @ gap - np.trace(inverse), 0))), float(p))
