"""Synthetic retinas with vessels, and synthetic OCT volumes with layers."""

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter


def retina(seed=0, side=256, lesions=False, colours=(190, 95, 45), whole_frame=False):
    rng, large = np.random.default_rng(seed), 2 * side
    vessels, disc = Image.new("L", (large, large)), np.array([0.5 + rng.choice([-0.25, 0.25]), 0.5]) * large
    for angle in np.linspace(0, 2 * np.pi, 22, endpoint=False):
        turns = angle + np.cumsum(rng.normal(0, 0.09, 40))
        points = disc + np.cumsum(np.stack([np.cos(turns), np.sin(turns)], axis=1) * large / 50, axis=0)
        ImageDraw.Draw(vessels).line(points.ravel().tolist(), fill=255, width=int(rng.integers(3, 7)))
    blood = np.asarray(vessels.resize((side, side), Image.Resampling.LANCZOS))[..., None] / 255
    rows, columns = np.mgrid[0 : 1 : side * 1j, 0 : 1 : side * 1j]
    radius = 2 * np.hypot(rows - 0.5, columns - 0.5)
    light = 1 - 0.3 * np.minimum(radius, 1) ** 2 + 0.06 * gaussian_filter(rng.normal(size=radius.shape), 1.5)
    bright = np.exp(-((rows - 0.5) ** 2 + (columns - disc[0] / large) ** 2) / 0.004)
    for row, column in rng.uniform(0.25, 0.75, (12 * lesions, 2)):
        bright += 0.7 * np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 0.0004)
    pixels = (light[..., None] * colours + bright[..., None] * [50, 90, 50]) * (1 - blood * [0.12, 0.35, 0.3])
    return (pixels.clip(0, 255) * (whole_frame | (radius < 0.98))[..., None]).astype(np.uint8)


def volume(seed=0, shape=(12, 48, 64)):
    """uint8 of shape (B-scans, rows, columns). No flip of it equals it."""
    rng = np.random.default_rng(seed)
    scans, rows, columns = np.mgrid[[slice(0, 1, length * 1j) for length in shape]]
    depth = rows - 0.3 * (columns - 0.4) ** 2 - rng.uniform(0.05, 0.1) * scans
    layers = 170 * np.exp(-(((depth - 0.3) / 0.05) ** 2)) + 110 * np.exp(-(((depth - 0.55) / 0.04) ** 2))
    return (layers + rng.uniform(0, 40, shape)).astype(np.uint8)


def as_image(pixels):
    """As the decoder gives it."""
    return np.ascontiguousarray(np.moveaxis(np.atleast_3d(pixels), -1, 0)).astype(np.float32) / 255
