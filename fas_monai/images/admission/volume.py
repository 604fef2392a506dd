"""The measures of an OCT volume."""

import numpy as np
from scipy import ndimage

_SAMPLE = 64


def measure_volume(volume: np.ndarray) -> dict[str, float]:
    """docs/admission.md defines each measure."""
    sample = volume[0][tuple(slice(None, None, -(-length // _SAMPLE)) for length in volume.shape[1:])].astype(float)
    sample -= sample.mean()
    variance = sample.var() + 1e-30
    smooth = ndimage.uniform_filter(sample, 3)
    # The mean of 27 voxels keeps a 27th of the variance of noise.
    measures = {"signal": float((smooth.var() / variance - 1 / 27) / (1 - 1 / 27))}
    for axis in range(3):
        others = tuple({0, 1, 2} - {axis})
        measures[f"layering_{axis}"] = float(sample.mean(axis=others).var() / variance)
    # A blink or a lost signal empties whole lines of sight. Which axis those run along is for the model to say.
    smoother = ndimage.uniform_filter(smooth, 3)
    for axis in range(3):
        lines = smoother.std(axis=axis)
        measures[f"empty_{axis}"] = float((lines <= 0.25 * np.quantile(lines, 0.95)).mean())
    return measures
