"""A fundus photograph in ten surrounds, and spoiled in five ways. Images are uint8 of shape (rows, columns, 3)."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage


def _pasted(page, pixels, top=40, left=70):
    page = np.array(np.broadcast_to(page, (len(pixels) + 100, pixels.shape[1] + 180, 3)), np.uint8)
    page[top : top + len(pixels), left : left + pixels.shape[1]] = pixels
    return page


def _printed(pixels, colour, *places):
    image = Image.fromarray(pixels)
    for place in places:
        ImageDraw.Draw(image).text(place, "SYNTHETIC 0042 OD 45", fill=colour, font_size=13)
    return np.asarray(image)


def _framed(pixels, colour, width):
    return np.stack([np.pad(pixels[..., i], width, constant_values=colour[i]) for i in range(3)], axis=-1)


def _cut_out(pixels, colour):
    """The field alone, without the camera's black corners."""
    lit = ndimage.binary_fill_holes(pixels.max(axis=-1) > 10)
    return _pasted(colour, np.where(lit[..., None], pixels, colour))


def _gradient(pixels):
    rows, columns = np.mgrid[0 : 1 : (len(pixels) + 100) * 1j, 0 : 1 : (pixels.shape[1] + 180) * 1j]
    return _pasted(np.stack([60 + 150 * rows, 90 + 100 * columns, 220 - 120 * rows], axis=-1), pixels)


def _patterned(pixels):
    noise = np.random.default_rng(0).normal(size=(len(pixels) + 100, pixels.shape[1] + 180, 3))
    return _pasted((140 + 200 * ndimage.gaussian_filter(noise, (2, 2, 0))).clip(0, 255), pixels)


SURROUNDS = {
    "grey page": lambda pixels: _pasted((128, 128, 128), pixels),
    "white page with print": lambda pixels: _printed(_pasted((255, 255, 255), pixels), "black", (70, 20), (5, 5)),
    "orange page": lambda pixels: _pasted((200, 110, 60), pixels),
    "thin white frame": lambda pixels: _framed(pixels, (255, 255, 255), 3),
    "two frames": lambda pixels: _framed(_framed(pixels, (20, 60, 160), 12), (0, 0, 0), 20),
    "panel at one side": lambda pixels: np.pad(pixels, ((0, 0), (0, 150), (0, 0)), constant_values=60),
    "print on black": lambda pixels: _printed(_pasted((0, 0, 0), pixels), "white", (5, 5), (70, 22)),
    "cut out on grey": lambda pixels: _cut_out(pixels, (90, 90, 90)),
    "gradient page": _gradient,
    "patterned page": _patterned,
}


def _field(pixels):
    return ndimage.binary_fill_holes(pixels.max(axis=-1) > 10)[..., None]


def _blurred(pixels):
    """By a sigma of 6 pixels where the field is 320 wide."""
    sigma = 6 / 320 * _field(pixels).any(axis=0).sum()
    return ndimage.gaussian_filter(pixels, (sigma, sigma, 0))


def _covered(pixels):
    """An eyelid's shadow over two thirds of the field."""
    field = _field(pixels)[..., 0].sum(axis=1)
    return pixels * (field.cumsum() > field.sum() * 2 / 3)[:, None, None].astype(np.uint8)


FAULTS = {
    "blurred": _blurred,
    "nearly black": lambda pixels: (pixels * 0.06).round().astype(np.uint8),
    "overexposed": lambda pixels: (pixels * 8.0).clip(0, 255).astype(np.uint8),
    "hazy": lambda pixels: np.where(_field(pixels), 0.15 * pixels + 0.85 * np.array([200, 185, 170]), 0).astype("u1"),
    "covered": _covered,
}
