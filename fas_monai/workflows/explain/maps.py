"""Saliency maps by integrated gradients, and their pictures for the page."""

import numpy as np
import torch
from matplotlib import colormaps
from scipy.ndimage import gaussian_filter, zoom

from fas_monai.images.thumbnails import data_url
from fas_monai.runs.predictor import Predictor, Reading

_STEPS = 4
_SIDE = 256


def evidence_map(predictor: Predictor, reading: Reading, output: int = 0) -> np.ndarray:
    """How much each pixel of the network's input raises a logit, by integrated gradients.

    The path starts at a blurred copy, which has no lesions. Unlike Grad-CAM, this asks nothing of the architecture,
    and is finer than the network's stride.
    """
    assert reading.image is not None
    sides, image = np.array(reading.image.shape[1:]), reading.image.float()
    group = [] if reading.group is None else [torch.tensor([reading.group])]
    detail = image - torch.from_numpy(gaussian_filter(image.numpy(), (0, *sides / 8)))
    gradient = torch.zeros_like(image)
    for step in range(_STEPS):
        point = (image - (step + 0.5) / _STEPS * detail)[None].requires_grad_()
        logit = predictor.network(point.to(predictor.device), *group)[0, output]
        gradient += torch.autograd.grad(logit, point)[0][0] / _STEPS
    return gaussian_filter((gradient * detail).sum(dim=0).numpy(), np.maximum(sides / 64, 1)).clip(0)


def _as_square(colours: np.ndarray) -> str:
    square = zoom(colours, (_SIDE / len(colours), _SIDE / colours.shape[1], 1), order=1, mode="nearest", grid_mode=True)
    return data_url(square)


def _as_colours(image: np.ndarray) -> np.ndarray:
    """Channel last, from 0 to 1."""
    low, high = np.quantile(image, [0.002, 0.998])
    return np.broadcast_to(np.moveaxis((image - low) / (high - low + 1e-12), 0, -1), (*image.shape[1:], 3))


def _overlay(heat: np.ndarray, image: np.ndarray) -> str:
    grey, opacity = 0.7 * _as_colours(image).mean(axis=-1, keepdims=True), 0.85 * heat[..., None]
    return _as_square(grey * (1 - opacity) + colormaps["autumn"](heat)[..., :3] * opacity)


def views_of(image: np.ndarray, evidence: np.ndarray) -> dict[str, str]:
    """JPEG data URLs by caption. A volume is shown by the B-scan at the map's peak, and from the front."""
    heat = evidence / (evidence.max() or 1)
    if heat.ndim == 2:
        return {"The map": _overlay(heat, image)}
    scan = int(heat.max(axis=(1, 2)).argmax())
    return {
        f"B-scan {scan + 1} of {len(heat)}, as resized": _as_square(_as_colours(image[:, scan])),
        "Its map": _overlay(heat[scan], image[:, scan]),
        "The map over all B-scans": _overlay(heat.max(axis=1), image.mean(axis=2)),
    }


def views_of_volume(predictor: Predictor, reading: Reading, output: int) -> dict[str, str]:
    """For a model of single B-scans: the one that gave the volume its score, and its map."""
    if reading.image is None or reading.stack is None:
        return {}
    pairs = zip(reading.stack.scans, predictor.score_b_scans(reading), strict=True)
    admitted = [(scan, result.logits) for scan, result in pairs if not scan.verdict.reason]
    index = int(np.argmax([-np.inf if logits is None else logits[output] for _, logits in admitted]))
    highest = reading._replace(image=reading.image[index], stack=None)
    image = reading.image[index].float().numpy()
    (overlay,) = views_of(image, evidence_map(predictor, highest, output)).values()
    caption = f"B-scan {admitted[index][0].number} of {len(reading.stack.scans)}"
    return {caption: _as_square(_as_colours(image)), "Its map": overlay}
