"""The forward pass of a training step, and what makes it fast."""

from contextlib import nullcontext
from typing import Any

import ignite.distributed as idist
import torch
from monai.engines import PrepareBatchDefault
from monai.inferers import Inferer
from torch.nn.parallel import DistributedDataParallel

from fas_monai.core.errors import InputError
from fas_monai.networks import Classifier


class _WithHostGroups(PrepareBatchDefault):
    """MONAI's `PrepareBatchExtraInput` would move the groups to the device, and reading them would wait for it."""

    def __call__(self, batchdata: Any, *args: Any, **kwargs: Any) -> tuple:
        return *super().__call__(batchdata, *args, **kwargs), (batchdata["group"],), {}


def batch_preparation(with_groups: bool) -> PrepareBatchDefault:
    """The engines' `prepare_batch`. A network is shown the groups only if its method asks for that."""
    return _WithHostGroups() if with_groups else PrepareBatchDefault()


class TrainingInferer(Inferer):
    """Adds bfloat16, which needs no gradient scaler, and the wrappers that only training needs.

    The trainer keeps the bare network, so its weights keep their names, and validation needs no equal shards.

    Args:
        device: the trainer's.
        amp: mixed precision. None means on CUDA, and in 2D on a CPU with bfloat16 instructions: others are slower.
        spatial_dims: the network's.
        compile: use `torch.compile`.

    Attributes:
        cuda_amp: the trainer's own `amp`, which is float16. Large transformers overflow in it, so it is only for a
            GPU without bfloat16.
    """

    def __init__(self, device: torch.device | str, amp: bool | None, spatial_dims: int, compile: bool = False) -> None:
        self.kind = kind = torch.device(device).type
        if kind == "cuda":
            self.bfloat16 = amp is not False and torch.cuda.get_device_capability(device)[0] >= 8
        else:
            helps = spatial_dims == 2 and torch.cpu._is_avx512_bf16_supported()
            self.bfloat16 = kind == "cpu" and (helps if amp is None else amp)
        self.cuda_amp = kind == "cuda" and amp is not False and not self.bfloat16
        if self.bfloat16 and kind == "cpu" and spatial_dims == 3:
            raise InputError("On a CPU, bfloat16 gives NaN gradients in some 3D convolutions: leave out --amp.")
        self.compile = compile
        self._wrapped: dict[Any, Any] = {}

    def _wrap(self, network: Any) -> Any:
        if idist.get_world_size() > 1:
            # A model of `transformers` has parts for other tasks, and a wrapper or a user's network may have idle ones.
            idle = type(network) is not Classifier or bool(network.design.config)
            network = DistributedDataParallel(network, broadcast_buffers=False, find_unused_parameters=idle)
        return torch.compile(network) if self.compile else network

    def __call__(self, inputs: torch.Tensor, network: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if network not in self._wrapped:
            self._wrapped[network] = self._wrap(network)
        with torch.autocast(self.kind, torch.bfloat16) if self.bfloat16 else nullcontext():
            # MONAI's metadata would be copied at every layer.
            return self._wrapped[network](inputs.as_subclass(torch.Tensor), *args, **kwargs)
