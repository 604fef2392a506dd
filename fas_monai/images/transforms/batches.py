"""MONAI's random transforms on a whole batch at once, wherever it lies.

Each sample gets its own draw, from the transform's own distribution. The draws are made on the host, from PyTorch's
generator, so a GPU is never waited for.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from monai.transforms import RandFlipd, RandRotate90d, RandRotated, RandScaleIntensityd, RandSpatialCropd
from monai.transforms.utils import map_spatial_axes
from monai.utils import fall_back_tuple
from torch import Tensor
from torch.nn import functional as F


def _to_device_of(values: Tensor, images: Tensor) -> Tensor:
    return values.to(images.device, non_blocking=images.is_cuda)


def _change(images: Tensor, chosen: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    if chosen.all() or not chosen.any():
        return change(images) if chosen.all() else images
    rows = _to_device_of(chosen.nonzero()[:, 0], images)
    return images.index_copy_(0, rows, change(images.index_select(0, rows)))


def _axes(images: Tensor, spatial: Any) -> list[int]:
    return [axis + 1 for axis in map_spatial_axes(images.ndim - 1, spatial)]


def _crop(transform: Any, images: Tensor) -> Tensor:
    windows, starts = images, []
    for axis, size in enumerate(fall_back_tuple(transform.cropper.roi_size, images.shape[2:]), start=2):
        windows = windows.unfold(axis, min(size, images.shape[axis]), 1)
        starts.append(_to_device_of(torch.randint(windows.shape[axis], (len(images),)), images))
    index: Any = (torch.arange(len(images), device=images.device), slice(None), *starts)
    return windows[index]


def _flip(transform: RandFlipd, images: Tensor) -> Tensor:
    axes = _axes(images, transform.flipper.spatial_axis)
    return _change(images, torch.rand(len(images)) < transform.prob, partial(torch.flip, dims=axes))


def _rotate90(transform: RandRotate90d, images: Tensor) -> Tensor:
    turns = (torch.randint(transform.max_k, (len(images),)) + 1) * (torch.rand(len(images)) < transform.prob) % 4
    for k in (1, 2, 3):
        images = _change(images, turns == k, partial(torch.rot90, k=k, dims=_axes(images, transform.spatial_axes)))
    return images


def _rotate(transform: RandRotated, images: Tensor) -> Tensor:
    def turn(chosen: Tensor) -> Tensor:
        planes = chosen.flatten(1, -3)  # A volume turns about its first axis.
        angles = torch.empty(len(planes)).uniform_(*transform.rand_rotate.range_x)
        cos, sin, zero, aspect = angles.cos(), angles.sin(), 0 * angles, planes.shape[2] / planes.shape[3]
        matrices = torch.stack([cos, sin * aspect, zero, -sin / aspect, cos, zero], dim=1).view(-1, 2, 3)
        grid = F.affine_grid(_to_device_of(matrices, images), list(planes.shape), align_corners=False)
        return F.grid_sample(planes, grid, padding_mode="border", align_corners=False).view_as(chosen)

    return _change(images.float(), torch.rand(len(images)) < transform.prob, turn)


def _is_plain_rotation(transform: RandRotated) -> bool:
    rotate, sampling = transform.rand_rotate, (transform.mode, transform.padding_mode, transform.align_corners)
    has_one_axis = not any((*rotate.range_y, *rotate.range_z))
    return rotate.keep_size and has_one_axis and sampling == (("bilinear",), ("border",), (False,))


def _scale(transform: RandScaleIntensityd, images: Tensor) -> Tensor:
    factors = torch.empty(len(images)).uniform_(*transform.scaler.factors) * (torch.rand(len(images)) < transform.prob)
    return images.float().mul_(_to_device_of(1 + factors, images).view(-1, *[1] * (images.ndim - 1)))


_BATCHED: dict[type, Callable[[Any, Tensor], Tensor]] = {
    RandSpatialCropd: _crop,
    RandFlipd: _flip,
    RandRotate90d: _rotate90,
    RandRotated: _rotate,
    RandScaleIntensityd: _scale,
}


def batched(transform: Any) -> Callable[[Tensor], Tensor] | None:
    """The transform as a function of a batch, which it may change in place, or None if it has no such form."""
    kind = type(transform)
    if kind not in _BATCHED or transform.keys != ("image",):
        return None
    if kind is RandSpatialCropd and (transform.cropper.random_size or not transform.cropper.random_center):
        return None
    if kind is RandRotated and not _is_plain_rotation(transform):
        return None
    if kind is RandScaleIntensityd and transform.scaler.channel_wise:
        return None
    return partial(_BATCHED[kind], transform)
