"""Which pixels of a fundus image are retina, whatever frame, panel, page or print lies around it.

An image as a camera writes it, on black, is cut by brightness alone. Any other is first brought back to that form, so
that a model sees the same pixels either way. Images have the shape (1 or 3, rows, columns).
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from fas_monai.images.outline import Ellipse, outline_of, search_outline

Window = tuple[slice, slice]


class Retina(NamedTuple):
    """`mask` is empty in a blank image. `outline` is that of a round field, which may be only partly lit.

    `reframed` says that something around the retina was taken away, which brightness alone would have kept.
    """

    mask: np.ndarray
    outline: Ellipse | None
    reframed: bool = False


def bounds(mask: np.ndarray) -> Window:
    rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _largest(mask: np.ndarray) -> np.ndarray:
    """The largest region, with its holes filled."""
    regions, count = ndimage.label(mask)
    if not count:
        return mask
    largest = regions == np.bincount(regions[mask]).argmax()
    outside, _ = ndimage.label(np.pad(~largest, 1, constant_values=True))
    return outside[1:-1, 1:-1] != outside[0, 0]


def _top(bright: np.ndarray) -> float:
    step = max(len(bright) // 128, 1)
    return float(np.quantile(bright[::step, ::step], 0.99))


def _lit(image: np.ndarray) -> np.ndarray:
    """The largest region that stands out from a dark or a white surround."""
    bright, corners = image.max(axis=0), image[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    surround, top = float(np.sort(corners.max(axis=0))[1]), _top(bright)
    if np.ptp(bright) == 0:
        return np.zeros(bright.shape, bool)
    if np.sort(corners.min(axis=0))[1] > 0.97 * top:
        return _largest(image.min(axis=0) < 0.94 * top)
    # Bright corners mean that the retina fills the frame, as in an SLO image.
    return _largest(bright > 0.05 * top + (surround if surround < 0.15 * top else 0))


def _lit_within(image: np.ndarray, window: Window) -> np.ndarray:
    mask = np.zeros(image.shape[1:], bool)
    mask[window] = _lit(image[:, *window])
    return mask


def _colour_at(image: np.ndarray, outline: Ellipse, rows: np.ndarray, columns: np.ndarray, offset: float) -> np.ndarray:
    """The colours `offset` pixels outside the outline, in the directions of these points."""
    stretch = (outline.radius + offset) / np.maximum(outline.radius + outline.beyond(rows, columns), 1)
    indices = (
        np.rint(centre + (position - centre) * stretch).astype(int).clip(0, length - 1)
        for position, centre, length in zip((rows, columns), outline[:2], image.shape[1:], strict=True)
    )
    return image[:, *indices]


def _margin(outline: Ellipse) -> float:
    """How far the true rim may lie from a fitted outline."""
    return 2 + 0.02 * outline.radius


def _without_print(image: np.ndarray, mask: np.ndarray, outline: Ellipse) -> np.ndarray:
    """Cut off what touches the field and would widen the crop. A camera's notch stays: it has the rim's colour."""
    window, margin = bounds(mask), _margin(outline)
    reaches = [
        abs(end - centre) - half
        for side, centre, half in zip(window, outline[:2], outline[2:], strict=True)
        for end in (side.start, side.stop - 1)
    ]
    if max(reaches) < 2:
        return mask
    beyond = outline.beyond_each(mask.shape)
    rows, columns = np.nonzero(mask & (beyond > margin))
    foreign = mask & (beyond > 6 * margin)
    rim = _colour_at(image, outline, rows, columns, -margin)
    foreign[rows, columns] |= (image[:, rows, columns] - rim).max(axis=0) > 0.4
    if not foreign.any():
        return mask
    cleared = _largest(mask & ~ndimage.binary_propagation(foreign, mask=mask & (beyond > 0)))
    return cleared if cleared.any() and bounds(cleared) != window else mask


def _black_box(dark: np.ndarray, ring: np.ndarray) -> Window:
    """The camera's own frame, which its black corners span. The opening keeps black print out of them."""
    solid = ndimage.binary_opening(dark, np.ones((3, 3)))
    corners = ndimage.binary_propagation(solid & ring, mask=solid)
    return bounds(corners) if corners.any() else (slice(None), slice(None))


def _cut_out(image: np.ndarray, outline: Ellipse, beyond: np.ndarray) -> np.ndarray:
    """The field, where a page reaches right up to it. The page is known by its colour next to the rim."""
    margin = _margin(outline)
    rows, columns = np.nonzero(beyond < margin)
    page = _colour_at(image, outline, rows, columns, margin + 1)
    spread = np.abs(page - _colour_at(image, outline, rows, columns, margin + 4)).max(axis=0)
    grain = np.median(spread)
    alike = beyond >= margin
    alike[rows, columns] = np.abs(image[:, rows, columns] - page).max(axis=0) <= 0.012 + 3 * grain
    if grain > 0.012:  # On a pattern only the outline tells.
        alike = beyond > 0
    surround = ndimage.binary_propagation(beyond >= margin, mask=alike)
    # Compression leaves specks along the rim, which would widen the crop.
    return _largest(ndimage.binary_opening(~surround, np.ones((2, 2))) if np.mean(spread > 0) > 0.2 else ~surround)


def _within(image: np.ndarray, outline: Ellipse) -> np.ndarray:
    """The mask of the field that has this outline."""
    bright, beyond = image.max(axis=0), outline.beyond_each(image.shape[1:])
    ring = (beyond > _margin(outline)) & (beyond < 4 * _margin(outline))
    if not ring.any():
        return _lit(image)
    top, floor = float(np.quantile(bright[beyond < 0], 0.99)), float(np.quantile(bright[ring], 0.1))
    if floor < 0.08 * top:
        mask = _lit_within(image, _black_box(bright <= floor + max(0.03 * top, 0.012), ring))
        return _without_print(image, mask, outline) if mask.any() else mask
    field = _cut_out(image, outline, beyond)
    return _lit_within(image * field, bounds(field)) if field.any() else field


def _on_its_page(image: np.ndarray) -> Window:
    """What is left once each frame or page of one colour is taken from around a rectangle."""
    top, left = 0, 0
    for _ in range(4):
        border = np.concatenate([image[:, 0], image[:, -1], image[:, :, 0], image[:, :, -1]], axis=1)
        corners = image[:, [0, 0, -1, -1], [0, -1, 0, -1]].T
        shares = [(np.abs(border - colour[:, None]).max(axis=0) < 0.006).mean() for colour in corners]
        if max(shares) < 0.25:
            break
        content = _largest(np.abs(image - corners[np.argmax(shares), :, None, None]).max(axis=0) > 0.02)
        if not content.any():
            break
        rows, columns = bounds(content)
        if content[rows, columns].mean() < 0.95 or content[rows, columns].shape == content.shape:
            break
        image, top, left = image[:, rows, columns], top + rows.start, left + columns.start
    return slice(top, top + image.shape[1]), slice(left, left + image.shape[2])


def _round_field(image: np.ndarray, mask: np.ndarray) -> Retina | None:
    outline = outline_of(mask) if mask.any() else None
    if outline is None:
        return None
    cleared = _without_print(image, mask, outline)
    # More than a few letters is a panel, whose edge the outline alone would not find.
    return Retina(cleared, outline) if cleared is mask or cleared.sum() > 0.98 * mask.sum() else None


def _ends_at_edges(image: np.ndarray, mask: np.ndarray) -> bool:
    """Whether the colour steps along the mask's rim. In a montage of fields, an outline runs on through the retina."""
    rim = np.array(np.nonzero(mask & ~ndimage.binary_erosion(mask, border_value=1)))
    if not rim.size:
        return bool(mask.any())
    reach = 2 + max(mask[bounds(mask)].shape) // 200
    steps = np.array([[reach, -reach, 0, 0], [0, 0, reach, -reach]])[..., None]
    around = image[:, *(rim[:, None] + steps).clip(0, np.array(mask.shape)[:, None, None] - 1)]
    top = np.quantile(around.max(axis=0), 0.95)
    runs_on = (np.ptp(around, axis=1).max(axis=0) < 0.08 * top) & (around.max(axis=0).min(axis=0) > 0.15 * top)
    return bool(runs_on.mean() < 0.12)


def _unframed(image: np.ndarray) -> Retina:
    mask = _lit_within(image, _on_its_page(image))
    if found := _round_field(image, mask):
        return found
    outline = search_outline(image)
    if outline and _ends_at_edges(image, field := _within(image, outline)):
        return Retina(field, outline)
    return Retina(mask, None)


def _apart(image: np.ndarray, found: Retina) -> Retina:
    """A field that stands free on a dark page. The level that cuts it out must not depend on the rest of it."""
    mask, outline, _ = found
    bright, window = image.max(axis=0), bounds(mask)
    top, page = float(bright[mask].max()), float(np.sort(bright[[0, 0, -1, -1], [0, -1, 0, -1]])[1])
    if outline is None or page > 0.15 * top or np.count_nonzero(~mask[window]) < 3:
        return found
    box = slice(None), slice(None)
    # The page may be dark itself, and still lighter than the camera's black.
    floor = float(np.quantile(bright[window][~mask[window]][::3], 0.25))
    is_lighter = page > floor + 0.02 * top and np.mean(bright[[0, -1]] == page) > 0.9
    if is_lighter or np.mean((bright > 0.15 * top) & ~mask) > 0.005:
        beyond, black = outline.beyond_each(mask.shape), (page + floor) / 2 if is_lighter else 0.06 * top
        box = _black_box(~mask & (bright < black), (beyond > _margin(outline)) & (beyond < 4 * _margin(outline)))
    # A camera fills its frame with the field, from top to bottom at least.
    if all(side < 0.8 * whole for side, whole in zip(mask[window].shape, mask[box].shape, strict=True)):
        box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in window)  # type: ignore[assignment]
    if mask[box].shape == mask.shape or np.count_nonzero(mask[box]) < 0.99 * np.count_nonzero(mask):
        return found
    return _round_field(image, _lit_within(image, box)) or found


def find_retina(image: np.ndarray) -> Retina:
    """Tries the cheapest reading first: a field on black, then one inside plain frames, then any round edge."""
    lit = _lit(image)
    found = _round_field(image, lit)
    found = _apart(image, found) if found else _unframed(image)
    return found._replace(reframed=not np.array_equal(found.mask, lit))
