"""The forward pass of a training step."""

from collections.abc import Callable
from typing import Any

import torch
from monai.inferers import Inferer

from fas_monai.errors import InputError


class TrainingInferer(Inferer):
    """Adds bfloat16 on a CPU, where the trainer's own `amp` does nothing.

    Args:
        device: the trainer's.
        amp: mixed precision. None means on CUDA, and in 2D on a CPU with bfloat16 instructions: others are slower.
        spatial_dims: the network's.
    """

    def __init__(self, device: torch.device | str, amp: bool | None, spatial_dims: int) -> None:
        kind = torch.device(device).type
        self.cuda_amp = kind == "cuda" and amp is not False
        helps = spatial_dims == 2 and torch.cpu._is_avx512_bf16_supported()
        self.cpu_amp = kind == "cpu" and (helps if amp is None else amp)
        if self.cpu_amp and spatial_dims == 3:
            raise InputError("On a CPU, bfloat16 gives NaN gradients in some 3D convolutions: leave out --amp.")

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        with torch.autocast("cpu", enabled=self.cpu_amp):
            # MONAI's metadata would be copied at every layer.
            return network(inputs.as_subclass(torch.Tensor), *args, **kwargs)
