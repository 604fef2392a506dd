"""Validation of a loss's inputs, without a device sync."""

from typing import Any

import torch
from torch import Tensor


def plain(tensor: Tensor) -> Tensor:
    """Without MONAI's metadata, and in float32 if it is in half precision."""
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def require(condition: Tensor, rule: str) -> None:
    """Raise at once for a CPU tensor. On a device, assert asynchronously."""
    if condition.device.type != "cpu":
        torch._assert_async(condition.all(), rule)
    elif not condition.all():
        raise ValueError(rule)


def checked_codes(name: str, codes: Any, samples: int, low: int, limit: tuple[str, int]) -> Tensor:
    """`codes` as integers of shape (samples,), each from `low` to below the limit (its argument's name and value)."""
    try:
        codes = plain(torch.as_tensor(codes))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must hold integer codes. fas_monai.add_groups makes them from names.") from error
    if codes.numel() != samples:
        raise ValueError(f"{name} has shape {tuple(codes.shape)} for {samples} samples: give one code a sample.")
    codes = codes if codes.ndim == 1 else codes.reshape(-1)
    rule = f"{name} must be a whole number from {low} to {limit[1] - 1}, as {limit[0]} is {limit[1]}"
    if codes.device.type != "cpu":
        require((codes >= low) & (codes < limit[1]) & (codes == codes.long()), rule)
    elif bad := {code for code in codes.tolist() if not low <= code < limit[1] or code % 1}:
        raise ValueError(f"{rule}; got {sorted(bad)}. Correct it, or {limit[0]}.")
    return codes.long()
