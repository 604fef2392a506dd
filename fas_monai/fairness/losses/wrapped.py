"""Calls the wrapped loss, and finds which of its values have a label."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from monai.losses import DeepSupervisionLoss, DiceCELoss
from torch import Tensor, nn
from torch.nn import functional as F

from fas_monai.fairness.losses.inputs import plain, require

LossFunction = Callable[..., Tensor]

REDUCED = "FASLossWrapper needs a loss for each sample: build the wrapped loss with reduction='none'"
_PARTLY_LABELLED = (
    "The wrapped loss gives one value for several targets, and only some of them have a label. Mask whole samples or "
    "channels, or use a loss that keeps those targets apart, such as BCEWithLogitsLoss(reduction='none')."
)


class Values(NamedTuple):
    """A batch's losses. The first two have shape (samples,) or (samples, values for each sample)."""

    losses: Tensor  # to be left out where there is no label
    labelled: Tensor | None  # None if all have one
    y_pred: Tensor
    y: Tensor  # zero where it was masked or NaN


def function_of(loss: LossFunction) -> Any:
    return loss.func if isinstance(loss, partial) else loss


def is_one_of(loss: LossFunction, kinds: tuple) -> bool:
    return function_of(loss) in kinds or type(loss) in kinds


def option(loss: LossFunction, name: str, default: Any = None) -> Any:
    """A module's attribute, or the keyword of a `functools.partial`."""
    return loss.keywords.get(name, default) if isinstance(loss, partial) else getattr(loss, name, default)


def check_unreduced(loss: LossFunction) -> None:
    if isinstance(loss, DeepSupervisionLoss):
        loss = loss.loss
    # Only torch's own losses are sure to keep `reduction` true. The output of the others is checked when it comes.
    elif type(loss).__module__.startswith("torch.") and getattr(loss, "reduction", "none") != "none":
        raise ValueError(f"{REDUCED}.")
    if any(getattr(part, "batch", False) is True for part in (loss, getattr(loss, "dice", None))):
        raise ValueError(f"{REDUCED} and batch=False.")


def unreduced_losses(loss: LossFunction, y_pred: Any, y: Tensor, *, one_by_one: bool = False) -> Tensor:
    """The wrapped loss, in its own shape. `y_pred` is a tensor, or a list of a network's outputs."""
    first = y_pred if isinstance(y_pred, Tensor) else y_pred[0]
    shapes = f"y_pred has shape {tuple(first.shape)} and y has shape {tuple(y.shape)}"
    if first.ndim == 0 or first.shape[:1] != y.shape[:1] or not len(y):
        raise ValueError(f"{shapes}: both must start with the batch size, of 1 or more.")
    if first.shape != y.shape and first.numel() == y.numel():
        raise ValueError(f"{shapes}: give them one shape, for instance with y.view_as(y_pred).")
    try:
        if one_by_one or isinstance(loss, DiceCELoss):  # That one has no reduction="none".
            values = torch.stack([loss(y_pred[i : i + 1], y[i : i + 1]).mean() for i in range(len(y))])
        else:
            values = loss(y_pred, y)
    except (AssertionError, RuntimeError, ValueError) as error:
        if first.shape == y.shape or isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"{shapes}, and the wrapped loss refused them: {error}") from error
    if values.shape[:1] != y.shape[:1]:
        raise ValueError(f"{REDUCED}. It gave shape {tuple(values.shape)} for {len(y)} samples.")
    return plain(values)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(len(tensor), -1)


def _flat_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 1 else as_rows(tensor)


def _padded(tensor: Tensor, axes: int) -> Tensor:
    return tensor if tensor.ndim >= axes else tensor.reshape(*tensor.shape, *[1] * (axes - tensor.ndim))


def _checked_mask(mask: Any, y_pred: Tensor, y: Tensor) -> Tensor:
    mask = plain(torch.as_tensor(mask))
    if mask.dtype != torch.bool:
        require((mask == 0) | (mask == 1), "mask must be true or 1 where there is a label, and false or 0 elsewhere.")
    sizes = zip(mask.shape[1:], y.shape[1:], (*y_pred.shape[1:], 1), strict=False)
    fits = all(size in (1, of_y) or (of_y, size) == (1, of_y_pred) for size, of_y, of_y_pred in sizes)
    if not fits or mask.shape[:1] != y.shape[:1] or mask.shape[y.ndim :].numel() > 1:
        raise ValueError(f"mask has shape {tuple(mask.shape)}: give it y's, {tuple(y.shape)}, or its first axes.")
    mask = mask.reshape(mask.shape[: y.ndim]).to(y.device, torch.bool, non_blocking=y.device.type != "cpu")
    return _padded(mask, y.ndim)


def _broadcast_mask(labelled: Tensor, values: Tensor, y: Tensor, loss: LossFunction) -> Tensor:
    """Bring `labelled` from the axes of `y` to the shape of `values`."""
    if labelled.shape == values.shape:
        return labelled
    shape = values.shape
    if y.ndim > 2 and shape == y.shape[:1] + y.shape[2:]:  # Cross-entropy sums over the channels.
        values = values.unsqueeze(1)
    labelled, values = _padded(labelled, values.ndim), _padded(values, labelled.ndim)
    if option(loss, "include_background") is False and labelled.shape[1] == values.shape[1] + 1:
        labelled = labelled[:, 1:]
    if merged := [axis for axis, size in enumerate(labelled.shape) if size not in (1, values.shape[axis])]:
        every = labelled.all(dim=merged, keepdim=True)
        require(every == labelled.any(dim=merged, keepdim=True), _PARTLY_LABELLED)
        labelled = every
    return labelled.expand_as(values).reshape(shape)


def _holds_indices(y_pred: Tensor, y: Tensor) -> bool:
    return y_pred.ndim > 1 and y.shape == y_pred.shape[:1] + y_pred.shape[2:] and not y.is_floating_point()


def _evaluate_output(loss: LossFunction, outputs: Any, y: Tensor, mask: Any, one_by_one: bool = False) -> Values:
    y_pred = outputs if isinstance(outputs, Tensor) else outputs[0]
    if y.shape == y_pred.shape and not y.is_floating_point():
        y = y.to(y_pred.dtype)
    labelled = y == y if y.is_floating_point() else None
    # What stands in for a missing label must not reach the loss: NaN there would be NaN in every gradient.
    if mask is not None:
        mask = _checked_mask(mask, y_pred, y)
        labelled = mask if labelled is None else mask & labelled
        of_y = labelled.any(dim=1, keepdim=True) if y.shape[1:2] == (1,) != labelled.shape[1:2] else labelled
        y = y.masked_fill(~of_y, 0)
    elif labelled is not None:
        y = y.nan_to_num(0, math.inf, -math.inf)
    values = unreduced_losses(loss, outputs, y, one_by_one=one_by_one)
    if labelled is not None:
        labelled = _broadcast_mask(labelled, values, y, loss)
    if _holds_indices(y_pred, y) and values.shape == y.shape:
        # A function does not tell its `ignore_index`, but gives no loss for a label that is no class.
        kept = ((y >= 0) & (y < y_pred.shape[1])) | (values != 0)
        if (ignored := option(loss, "ignore_index")) is not None:
            kept &= y != ignored
        labelled = kept if labelled is None else kept & labelled
    return Values(_flat_rows(values), None if labelled is None else _flat_rows(labelled), y_pred, y)


def _evaluate_levels(loss: DeepSupervisionLoss, levels: list[Tensor], y: Tensor, mask: Any) -> Values:
    """MONAI adds the levels' losses into one number. Here they are added for each sample."""
    one_by_one, parts = getattr(loss.loss, "reduction", "none") != "none", []
    mask = None if mask is None else _checked_mask(mask, levels[0], y)

    def resized(tensor: Tensor | None, size: Sequence[int]) -> Any:
        if tensor is None or tensor.shape[2:] == size or tensor.shape[2:].numel() == 1:
            return tensor
        return F.interpolate(tensor.float(), size, mode=loss.interp_mode).to(tensor.dtype)

    for level in levels:
        size = level.shape[2:]
        parts.append(_evaluate_output(loss.loss, level, resized(y, size), resized(mask, size), one_by_one))
    weights = loss.get_weights(len(levels))
    total = torch.stack([weight * row_means(part) for weight, part in zip(weights, parts, strict=True)]).sum(dim=0)
    labelled = None if parts[0].labelled is None else as_rows(parts[0].labelled).any(dim=1, keepdim=True)
    return parts[0]._replace(losses=total, labelled=labelled)


def evaluate(loss: LossFunction, y_pred: Tensor | Sequence[Tensor], y: Tensor, mask: Any) -> Values:
    outputs = plain(y_pred) if isinstance(y_pred, Tensor) else [plain(output) for output in y_pred]
    if isinstance(loss, DeepSupervisionLoss):
        return _evaluate_levels(loss, outputs if isinstance(outputs, list) else [outputs], plain(y), mask)
    return _evaluate_output(loss, outputs, plain(y), mask)


def row_means(values: Values) -> Tensor:
    """Each sample's mean over its labelled values, with shape (samples, 1)."""
    losses = as_rows(values.losses if values.labelled is None else values.losses * values.labelled)
    if losses.shape[1] == 1:
        return losses
    if values.labelled is None:
        return losses.mean(dim=1, keepdim=True)
    return losses.sum(dim=1, keepdim=True) / values.labelled.sum(dim=1, keepdim=True).clamp(min=1)


def plain_mean(loss: LossFunction, values: Values) -> Tensor:
    """What ``reduction="mean"`` gives. Torch's cross-entropy divides by the sum of its targets' class weights."""
    if values.labelled is None:
        return values.losses.mean()
    counts, weight, function = values.labelled, option(loss, "weight"), function_of(loss)
    by_class = isinstance(function, (nn.CrossEntropyLoss, nn.NLLLoss)) or function in (F.cross_entropy, F.nll_loss)
    if by_class and weight is not None and _holds_indices(values.y_pred, values.y):
        counts = weight[_flat_rows(values.y).long() * counts] * counts
    return (values.losses * values.labelled).sum() / counts.sum()
