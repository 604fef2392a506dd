"""The checks on what a wrapped loss takes and gives. None of them waits for the device."""

from collections.abc import Callable
from typing import Any

import torch
from monai.losses import DiceCELoss
from torch import Tensor

LossFunction = Callable[[Tensor, Tensor], Tensor]

REDUCED = "FASLossWrapper needs a loss for each sample: build the wrapped loss with reduction='none'"


def plain(tensor: Tensor) -> Tensor:
    """Without MONAI's metadata, and in float32 if it is in half precision."""
    tensor = tensor.as_subclass(Tensor)
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def check_unreduced(loss: LossFunction) -> None:
    # Only torch's own losses are sure to keep `reduction` true. The output of the others is checked when it comes.
    if type(loss).__module__.startswith("torch.") and getattr(loss, "reduction", "none") != "none":
        raise ValueError(f"{REDUCED}.")
    if any(getattr(part, "batch", False) is True for part in (loss, getattr(loss, "dice", None))):
        raise ValueError(f"{REDUCED} and batch=False.")


def unreduced_losses(loss: LossFunction, y_pred: Tensor, y: Tensor) -> Tensor:
    """The wrapped loss, with shape (samples, values for each sample)."""
    shapes = f"y_pred has shape {tuple(y_pred.shape)} and y has shape {tuple(y.shape)}"
    if y_pred.ndim == 0 or y_pred.shape[:1] != y.shape[:1] or not len(y):
        raise ValueError(f"{shapes}: both must start with the batch size, of 1 or more.")
    if y_pred.shape != y.shape and y_pred.numel() == y.numel():
        raise ValueError(f"{shapes}: give them one shape, for instance with y.view_as(y_pred).")
    try:
        if isinstance(loss, DiceCELoss):
            # It has no reduction="none", so it gets one sample at a time.
            values = torch.stack([loss(y_pred[i : i + 1], y[i : i + 1]).mean() for i in range(len(y))])
        else:
            values = loss(y_pred, y)
    except (AssertionError, RuntimeError, ValueError) as error:
        if y_pred.shape == y.shape or isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(f"{shapes}, and the wrapped loss refused them: {error}") from error
    if values.shape[:1] != y.shape[:1]:
        raise ValueError(f"{REDUCED}. It gave shape {tuple(values.shape)} for {len(y)} samples.")
    return plain(values).reshape(len(y), -1)


def checked_codes(name: str, codes: Any, samples: int, low: int, limit: tuple[str, int]) -> Tensor:
    """`codes` as integers of shape (samples,), each from `low` to below the limit (its argument's name and value)."""
    try:
        codes = torch.as_tensor(codes).as_subclass(Tensor)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must hold integer codes. fas_monai.add_groups makes them from names.") from error
    if codes.numel() != samples:
        raise ValueError(f"{name} has shape {tuple(codes.shape)} for {samples} samples: give one code a sample.")
    whole = codes.reshape(-1).long()
    valid = (whole >= low) & (whole < limit[1]) & (whole == codes.reshape(-1))
    rule = f"{name} must be a whole number from {low} to {limit[1] - 1}, as {limit[0]} is {limit[1]}"
    if codes.device.type != "cpu":
        torch._assert_async(valid.all(), rule)
    elif not valid.all():
        raise ValueError(f"{rule}; got {codes.reshape(-1)[~valid].unique().tolist()}. Correct it, or {limit[0]}.")
    return whole


def class_cells(values: Tensor, y_pred: Tensor, y: Tensor) -> tuple[Tensor, Tensor, int]:
    """Sort losses into the classes within which groups are compared.

    Returns the losses and their classes, both of shape (N, M), and the number of classes. A class of -1 is skipped.
    """
    samples = len(y)
    per_sample = values.mean(dim=1, keepdim=True)
    if y_pred.ndim > 2:
        return per_sample, torch.zeros_like(per_sample, dtype=torch.long), 1
    outputs, y = y_pred.reshape(samples, -1).shape[1], y.reshape(samples, -1)
    if y.shape[1] == outputs == values.shape[1]:
        return values, 2 * torch.arange(outputs, device=y.device) + (y >= 0.5), 2 * outputs
    cells = y.long() if y.shape[1] == 1 else y.float().argmax(dim=1, keepdim=True)
    return per_sample, cells.where(cells < outputs, -1), outputs
