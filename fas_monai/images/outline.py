"""The round outline of a fundus camera's field, from a mask or from an image's edges."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_GRID = 192
_SECTORS = 72
_PAIRS, _CIRCLES = 30_000, 250


class Ellipse(NamedTuple):
    """In pixels, with its axes along the image's. Resizing to a square makes a circle one."""

    row: float
    column: float
    tall: float
    wide: float

    @property
    def radius(self) -> float:
        return (self.tall + self.wide) / 2

    def beyond(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """About how many pixels each point lies outside the outline. It is negative inside."""
        return (np.hypot((rows - self.row) / self.tall, (columns - self.column) / self.wide) - 1) * self.radius

    def beyond_each(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.beyond(np.arange(shape[0], dtype=np.float32)[:, None], np.arange(shape[1], dtype=np.float32))


def _fit(points: np.ndarray) -> Ellipse | None:
    """Least squares, for points of shape (2, N)."""
    if points.shape[1] < 12:
        return None
    centre = points.mean(axis=1)
    y, x = points - centre[:, None]
    a, b, c, d = np.linalg.lstsq(np.stack([y * y, x * x, y, x], axis=1), np.ones(len(y)), rcond=None)[0]
    if min(a, b) <= 0 or not 1 / 3 < a / b < 3:
        return None
    level = 1 + c * c / (4 * a) + d * d / (4 * b)
    return Ellipse(centre[0] - c / (2 * a), centre[1] - d / (2 * b), np.sqrt(level / a), np.sqrt(level / b))


def _curved_rim(mask: np.ndarray) -> np.ndarray:
    """Points of a region's rim, without those on the straight cuts at its sides that most cameras' fields have."""
    sides = []
    for turned in (mask, mask.T):
        lines = np.flatnonzero(turned.any(axis=1))[:: max(len(turned) // _GRID, 1)]
        first, last = turned[lines].argmax(axis=1), turned.shape[1] - 1 - turned[lines, ::-1].argmax(axis=1)
        curved = [
            np.stack([lines, first])[:, first > first.min() + 1],
            np.stack([lines, last])[:, last < last.max() - 1],
        ]
        sides.append(np.concatenate(curved, axis=1))
    return np.concatenate([sides[0], sides[1][::-1]], axis=1).astype(float)


def irregularity(mask: np.ndarray, outline: Ellipse) -> float:
    """How far the rim strays from the outline, as a share of the radius. A camera's aperture hardly does."""
    beyond = outline.beyond(*_curved_rim(mask))
    return max(float(np.median(np.abs(beyond - np.median(beyond)))) - 0.25, 0) / outline.radius if beyond.size else 0


def outline_of(mask: np.ndarray) -> Ellipse | None:
    """The outline of a region that is round but for straight cuts."""
    ellipse = _fit(points := _curved_rim(mask))
    for share in (0.04, 0.015):
        if ellipse:
            near = np.abs(ellipse.beyond(*points)) < 1 + share * ellipse.radius
            ellipse = _fit(points[:, near]) if near.mean() > 0.85 else None
    return ellipse if ellipse and ellipse.radius < max(mask.shape) else None


def _edges(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points where the colour steps, and their unit normals. The root lets a dim rim stand out from black."""
    smooth = ndimage.gaussian_filter(np.sqrt(image), 1, axes=(1, 2))
    slopes = np.stack(np.gradient(smooth, axis=(1, 2)))
    steepest = np.square(slopes).sum(axis=0).argmax(axis=0)
    slope = np.take_along_axis(slopes, steepest[None, None], axis=1)[:, 0]
    size = np.hypot(*slope)
    points = np.array(np.nonzero(size > 0.02))
    normals = slope[:, *points] / size[*points]
    ahead, behind = (ndimage.map_coordinates(size, points + side * normals, order=1) for side in (1, -1))
    crest = size[*points] >= np.maximum(ahead, behind)
    return points[:, crest].astype(np.float32), normals[:, crest]


def _circles(points: np.ndarray, normals: np.ndarray, side: int) -> list[Ellipse]:
    """The circles that touch random pairs of edge points: the two normals cross at one distance from both."""
    first, second = np.random.default_rng(0).integers(points.shape[1], size=(2, _PAIRS))
    (u, v), step = (normals[:, first], normals[:, second]), points[:, second] - points[:, first]
    sine = u[0] * v[1] - u[1] * v[0]
    along = np.stack([step[0] * w[1] - step[1] * w[0] for w in (v, u)]) / np.where(abs(sine) > 0.4, sine, np.nan)
    radius, centre = np.abs(along).mean(axis=0), points[:, first] + along[0] * u
    fits = (np.ptp(np.abs(along), axis=0) < 0.1 * radius) & (radius > 0.14 * side) & (radius < side)
    circles = np.vstack([centre, radius])[:, fits]
    _, indices, votes = np.unique((circles / 6).round(), axis=1, return_index=True, return_counts=True)
    return [Ellipse(y, x, r, r) for y, x, r in circles[:, indices[np.argsort(-votes)[:_CIRCLES]]].T]


def _on(ellipse: Ellipse, points: np.ndarray, normals: np.ndarray, reach: float) -> tuple[np.ndarray, float]:
    """The edge points that run along an outline, and the share of it that they cover."""
    near = np.flatnonzero(np.abs(ellipse.beyond(*points)) < reach)
    y, x = points[:, near] - [[ellipse.row], [ellipse.column]]
    along = np.abs(y * normals[0, near] + x * normals[1, near]) > 0.98 * np.hypot(y, x)
    sectors = np.floor(np.arctan2(y, x)[along] / (2 * np.pi) * _SECTORS)
    return points[:, near[along]], len(np.unique(sectors)) / _SECTORS


def search_outline(image: np.ndarray) -> Ellipse | None:
    """The round edge that is best seen in an image of shape (colours, rows, columns), whatever else it shows."""
    step = -(-max(image.shape[1:]) // _GRID)
    tall, wide = (length // step for length in image.shape[1:])
    if min(tall, wide) < 16:
        return None
    small = image[:, : tall * step, : wide * step].reshape(-1, tall, step, wide, step).mean(axis=(2, 4))
    points, normals = _edges(small)
    if not points.size:
        return None
    circles = sorted(_circles(points, normals, min(tall, wide)), key=lambda c: -_on(c, points, normals, 2.5)[1])
    found = []
    for ellipse in circles[:8]:
        for reach in (5, 3, 2, 1.2):
            ellipse = _fit(_on(ellipse, points, normals, reach)[0]) or ellipse
        # Among many edges, as in a sharp SLO image, any circle finds some. The circles just inside show how many.
        inner = (ellipse._replace(tall=ellipse.tall * share, wide=ellipse.wide * share) for share in (0.86, 0.9, 0.94))
        chance = np.median([_on(other, points, normals, 1.0)[1] for other in inner])
        if (seen := _on(ellipse, points, normals, 1.0)[1]) >= 0.45 + 0.7 * chance:
            found.append((seen * ellipse.radius**0.5, ellipse))
    if not found:
        return None
    row, column, *axes = np.multiply(max(found)[1], step).tolist()
    return Ellipse(row + (step - 1) / 2, column + (step - 1) / 2, *axes)
