"""The measures of a fundus image. They are taken inside the retina, at 224 pixels across or fewer."""

import numpy as np
from PIL import Image
from scipy import ndimage

from fas_monai.images.outline import irregularity
from fas_monai.images.retina import Retina, bounds, find_retina

_SIDE = 224
_WINDOW = 21
_ALONG = np.linspace(-7, 7, 7, dtype=np.float32)[:, None]
_FEWEST_LEVELS = 8


def _shrunk(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The colours and the mask, with the colours carried on to the rim so that it makes no edge."""
    scale = min(_SIDE / max(mask.shape), 1)
    size = [max(round(length * scale), 1) for length in mask.shape[::-1]]
    planes = (Image.fromarray(plane) for plane in (*(image * mask), mask.astype(np.float32)))
    layers = np.stack([np.asarray(plane.resize(size, Image.Resampling.BILINEAR, reducing_gap=3)) for plane in planes])
    layers[:-1] /= np.maximum(layers[-1], 1e-3)
    return layers


def _field(retina: Retina) -> float:
    """The share of a whole round field that is lit."""
    mask, outline, _ = retina
    area = np.count_nonzero(mask)
    whole = np.pi / 4 * max(mask[bounds(mask)].shape) ** 2
    if outline:
        step = max(mask.shape) // 128 + 1
        rows, columns = np.ogrid[: mask.shape[0] : step, : mask.shape[1] : step]
        whole = max(whole, np.count_nonzero(outline.beyond(rows, columns) < 0) * step**2)
    return float(area / whole)


def _has_twin(image: np.ndarray, retina: Retina) -> bool:
    """Whether a second round field lies beside this one, as when both eyes are on one page."""
    if retina.outline is None:
        return False
    rows, columns = bounds(retina.mask)
    sides = image[:, : rows.start], image[:, rows.stop :], image[:, :, : columns.start], image[:, :, columns.stop :]
    others = (find_retina(side).outline for side in sides if min(side.shape[1:]) > 1.4 * retina.outline.radius)
    return any(other and other.radius > 0.6 * retina.outline.radius for other in others)


def _lines(level: np.ndarray, inside: np.ndarray, weight: np.ndarray) -> list[float]:
    """The shares of pixels on long dark lines and on long bright ones."""
    yy, xx, xy = np.zeros((3, *level.shape), np.float32)
    yy[1:-1], xx[:, 1:-1] = np.diff(level, 2, axis=0), np.diff(level, 2, axis=1)
    xy[1:-1, 1:-1] = (level[2:, 2:] + level[:-2, :-2] - level[2:, :-2] - level[:-2, 2:]) / 2
    curvature, skew = (xx + yy) * inside, xx - yy
    usual = np.maximum(ndimage.uniform_filter(np.abs(curvature), _WINDOW), 0) / weight
    least = 0.7 * (usual + 0.3 * np.median(usual[inside][::3]) + 1e-6)
    elongated, width, found = skew**2 + xy**2 > least**2, level.shape[1], []
    for sign in (1, -1):
        is_line = (elongated & (sign * curvature > least)).ravel()
        at = np.flatnonzero(is_line)
        angle = np.arctan2(sign * xy.take(at), sign * skew.take(at)) / 2
        down, right = np.cos(angle), -np.sin(angle)
        along = (np.rint(_ALONG * down) * width + np.rint(_ALONG * right)).astype(int)
        long = is_line.take(at + along, mode="clip").all(axis=0)
        at, across = at[long], (np.rint(3 * right[long]) * width - np.rint(3 * down[long])).astype(int)
        walls = sign * (level.take([at + across, at - across], mode="clip") - level.take(at))
        found.append(np.count_nonzero(walls.min(axis=0) > 0.35 * walls.max(axis=0)))
    return [float(count / np.count_nonzero(inside)) for count in found]


def _red_contrast(red: np.ndarray, green: np.ndarray, inside: np.ndarray) -> float:
    """How much of the green channel's detail the red one has. Blood absorbs green light, and a shadow all colours."""
    in_red, in_green = (ndimage.laplace(level)[inside] for level in (red, green))
    return float((in_red * in_green).sum() / (np.square(in_green).sum() + 1e-12))


def _streaks(band: np.ndarray, inside: np.ndarray) -> float:
    """How much the detail runs in one direction, from 0 to 1, as after a movement of the eye."""
    down, across = (np.clip(slope[inside], -0.02, 0.02) for slope in np.gradient(band))
    return float(np.hypot(down @ down - across @ across, 2 * down @ across) / (down @ down + across @ across + 1e-12))


def measure_fundus(image: np.ndarray, retina: Retina) -> dict[str, float]:
    """The measures that `FundusLimits` bounds. A mere sliver has only those of its outline.

    levels: the median of the brightest channel, in the file's own steps.
    clipped, shadow: the shares of pixels at full brightness, and under a quarter of the lit pixels' brightness.
    detail: the median local contrast of the green channel, between blurs of 0.8 and 2 pixels.
    grain: the contrast of finer structure, over the detail. Noise has much of it.
    sharpness: the detail, over the contrast of coarser structure.
    patchiness: how much the hue varies, as under a flare.
    dark_lines: the share of pixels on long dark lines, as vessels are.
    """
    window = bounds(retina.mask)
    mask, cropped = retina.mask[window], image[:, *window]
    measures = {"side": max(mask.shape), "field": _field(retina), "round": float(retina.outline is not None)}
    measures["aperture"] = float(retina.outline is not None and irregularity(retina.mask, retina.outline) < 0.004)
    measures["twin"] = float(_has_twin(image, retina))
    layers = _shrunk(cropped, mask)
    inside = ndimage.minimum_filter(layers[-1] > 0.99, 13, mode="constant")
    if np.count_nonzero(inside) < 64:
        return measures
    # Levels are counted in the file's own steps, since 12 bits in a 16-bit file look dark and lack nothing.
    step = max(mask.shape) // 96 + 1
    values = np.unique(cropped[:, ::step, ::step])
    quantum = max(float(np.diff(values).min(initial=1 / 255)), 1e-6)
    colours = layers[:-1, inside][:, ::5]
    brightest = colours.max(axis=0)
    white = 1.0 if quantum > 1 / 300 else values[-1]
    red, green = layers[0] / white, layers[len(image) // 2] / white
    fine, coarse = ndimage.gaussian_filter(green, 0.8), ndimage.gaussian_filter(green, 2, truncate=3)
    lit, weight = (ndimage.uniform_filter(part.astype(np.float32), _WINDOW) + 1e-6 for part in (layers[-1], inside))
    background = ndimage.uniform_filter(green * layers[-1], _WINDOW) / lit

    def contrast(band: np.ndarray) -> np.ndarray:
        energy = ndimage.uniform_filter(np.square(band / (background + 0.01)) * inside, _WINDOW) / weight
        return np.sqrt(np.maximum(energy[inside][::5], 0))

    detail, shading = contrast(fine - coarse), contrast(coarse - background)
    # A sensor may level off below its file's white.
    ceiling = max(0.97 * float(np.quantile(brightest, 0.99)), 0.88 * white)
    clipped = colours[len(image) // 2] > ceiling
    measures["clipped_red"] = float((colours[0] > 0.98 * white).mean())
    measures["shadow"] = float((brightest < 0.25 * np.quantile(brightest, 0.85)).mean())
    measures["grain"] = float(np.median(contrast(green - fine)) / (np.median(detail) + 1e-9))
    measures["streaks"] = _streaks((fine - coarse) / (background + 0.01), inside)
    measures["levels"] = float(np.median(brightest) / quantum)
    measures["clipped"] = float(clipped.mean())
    measures["detail"] = float(np.median(detail * (brightest > _FEWEST_LEVELS * quantum) * ~clipped))
    measures["sharpness"] = float(np.median(detail) / (np.median(shading) + 1e-9))
    middle, peak = np.quantile(ndimage.uniform_filter(coarse, 15)[inside][::5], [0.5, 0.995])
    measures["peak"] = float(peak / (middle + 1e-9))
    green, red = (np.log(ndimage.gaussian_filter(plane, 1.1, truncate=3) + 0.01) for plane in (green, red))
    measures["dark_lines"], bright_lines = _lines(green, inside, weight)
    measures["vessels"] = measures["dark_lines"] - 2 * bright_lines  # A texture or an edge has both alike.
    # Compression leaves a grey image with a trace of colour.
    if np.ptp(colours, axis=0).mean() > 0.02 * colours.mean():
        measures["red_contrast"] = _red_contrast(red, green, inside)
        shares = colours / (colours.sum(axis=0) + 0.03 * white)
        measures["patchiness"] = float(np.abs(shares - np.median(shares, axis=1)[:, None]).sum(axis=0).mean())
        measures |= zip(("red", "green", "blue"), (colours.sum(axis=1) / colours.sum()).tolist(), strict=True)
        measures["saturation"] = float(np.ptp(colours.sum(axis=1)) / colours.sum())
    return measures
