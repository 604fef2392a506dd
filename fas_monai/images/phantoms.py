"""Synthetic fundus pictures and OCT volumes, for trying the bundles without data.

Lesions are bright in the majority and dark in the minority, whose healthy eyes also have bright spots.
So the two groups pull a model in different directions.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from fas_monai.core.files import replacing
from fas_monai.tables.writing import write_csv

_MINORITY = 0.2
_SPLITS = {2: {"train": 600, "val": 150, "test": 400}, 3: {"train": 240, "val": 60, "test": 160}}


class Phantom(NamedTuple):
    """`lesions` is what the lesions, or a healthy eye's spots, add to the brightness of each pixel."""

    image: np.ndarray
    lesions: np.ndarray
    label: int
    split: str
    group: str


def _spots(rng: np.random.Generator, grid: np.ndarray, count: int, width: float) -> np.ndarray:
    centres = rng.uniform(-0.55, 0.55, (count, len(grid), *[1] * len(grid)))
    return np.exp(-((grid - centres) ** 2).sum(axis=1) / (2 * width**2)).sum(axis=0)


def _lesions(rng: np.random.Generator, grid: np.ndarray, label: int, minority: bool, width: float) -> np.ndarray:
    spots = rng.uniform(0.15, 0.4) * _spots(rng, grid, int(rng.integers(3, 8)), width)
    if minority:
        return -spots if label else spots * 0.6 * (rng.random() < 0.5)
    return spots * label


def _fundus(rng: np.random.Generator, label: int, minority: bool) -> tuple[np.ndarray, np.ndarray]:
    grid = np.mgrid[-1:1:64j, -1:1:64j]
    radius = np.hypot(*grid)
    disc = np.exp(-(grid[0] ** 2 + (grid[1] - rng.choice([-0.7, 0.7])) ** 2) / 0.02)
    texture = 0.15 * gaussian_filter(rng.normal(size=radius.shape), 1.2)
    lesions = _lesions(rng, grid, label, minority, 0.045)
    grey = 0.6 - 0.15 * radius**2 + 0.25 * disc + texture + lesions
    return (grey.clip(0.15) * (radius < 0.97))[..., None] * np.array([1.0, 0.6, 0.3]) * rng.uniform(0.8, 1.1), lesions


def _oct(rng: np.random.Generator, label: int, minority: bool) -> tuple[np.ndarray, np.ndarray]:
    grid = np.mgrid[-1:1:32j, -1:1:32j, -1:1:32j]
    depth = grid[1] + rng.uniform(-0.1, 0.1) * grid[0] + rng.uniform(-0.1, 0.1) * grid[2]
    layers = (np.abs(depth) < 0.75) * (0.35 + 0.05 * np.cos(12 * depth)) + 0.08
    lesions = 1.3 * _lesions(rng, grid, label, minority, 0.13)
    return layers + lesions + rng.normal(0, 0.04, depth.shape), lesions


def phantoms(spatial_dims: int) -> Iterator[Phantom]:
    """They never vary, so that any two runs can be compared."""
    rng = np.random.default_rng(0)
    for split, size in _SPLITS[spatial_dims].items():
        for i in range(size):
            label, minority = i % 2, i < size * _MINORITY
            image, lesions = (_fundus if spatial_dims == 2 else _oct)(rng, label, minority)
            pixels = (image.clip(0, 1) * 255).astype(np.uint8)
            yield Phantom(pixels, lesions, label, split, "minority" if minority else "majority")


def write_phantoms(folder: Path, spatial_dims: int) -> Path:
    """Write the images and return their manifest."""
    rows: list[tuple] = []
    for phantom in phantoms(spatial_dims):
        name = f"synthetic_{len(rows):04d}"
        with replacing(folder / f"{name}.npy") as scratch:
            np.save(scratch, phantom.image)
        rows.append((f"{name}.npy", phantom.label, name, phantom.split, phantom.group))
    write_csv(pd.DataFrame(rows, columns=["image", "label", "patient", "split", "group"]), folder / "manifest.csv")
    return folder / "manifest.csv"
