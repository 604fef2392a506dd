"""Synthetic images of any kind, for trying the bundles without data.

Lesions are bright in the majority and dark in the minority, whose healthy eyes also have bright spots.
So the two groups pull a model in different directions.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fas_monai.core.files import replacing
from fas_monai.images.kinds.base import ImageKind
from fas_monai.tables.writing import write_csv

_MINORITY = 0.2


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


def phantom_lesions(rng: np.random.Generator, grid: np.ndarray, label: int, minority: bool, width: float) -> np.ndarray:
    """What the lesions add at each point of `grid`, whose first axis has the coordinates from -1 to 1."""
    spots = rng.uniform(0.15, 0.4) * _spots(rng, grid, int(rng.integers(3, 8)), width)
    if minority:
        return -spots if label else spots * 0.6 * (rng.random() < 0.5)
    return spots * label


def phantoms(kind: ImageKind) -> Iterator[Phantom]:
    """They never vary, so that any two runs can be compared."""
    rng = np.random.default_rng(0)
    for split, size in kind.phantom_counts.items():
        for i in range(size):
            label, minority = i % 2, i < size * _MINORITY
            image, lesions = kind.phantom(rng, label, minority)
            pixels = (image.clip(0, 1) * 255).astype(np.uint8)
            yield Phantom(pixels, lesions, label, split, "minority" if minority else "majority")


def write_phantoms(folder: Path, kind: ImageKind) -> Path:
    """Write the images and return their manifest."""
    rows: list[tuple] = []
    for phantom in phantoms(kind):
        name = f"synthetic_{len(rows):04d}"
        with replacing(folder / f"{name}.npy") as scratch:
            np.save(scratch, phantom.image)
        rows.append((f"{name}.npy", phantom.label, name, phantom.split, phantom.group))
    write_csv(pd.DataFrame(rows, columns=["image", "label", "patient", "split", "group"]), folder / "manifest.csv")
    return folder / "manifest.csv"
