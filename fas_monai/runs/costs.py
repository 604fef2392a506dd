"""What a network costs to hold and to run, and the features that it gives its last layer."""

import time
from typing import Any, Self

import numpy as np
import torch

from fas_monai.runs import processes


def count_parameters(network: torch.nn.Module) -> tuple[int, int]:
    """Those that are trained, and the others."""
    trained = sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad)
    return trained, sum(parameter.numel() for parameter in network.parameters()) - trained


class Probe:
    """Times a network's forward passes while it is entered, without the reading of images."""

    def __init__(self, network: torch.nn.Module, keep_features: bool) -> None:
        self.network, self.seconds, self.images = network, 0.0, 0
        self._head = getattr(network, "head", None) if keep_features else None
        self._features: list[np.ndarray] = []

    def __enter__(self) -> Self:
        self._hooks = [
            self.network.register_forward_pre_hook(self._start),
            self.network.register_forward_hook(self._stop),
        ]
        if self._head is not None:
            self._hooks.append(self._head.register_forward_pre_hook(self._keep))
        return self

    def __exit__(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def _start(self, *_: Any) -> None:
        self._started = time.perf_counter()

    def _stop(self, network: Any, inputs: Any, logits: torch.Tensor) -> None:
        logits.cpu()  # A GPU is still working when the call returns.
        self.seconds += time.perf_counter() - self._started
        self.images += len(logits)

    def _keep(self, head: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self._features.append(inputs[0].detach().as_subclass(torch.Tensor).cpu().numpy())

    def features(self) -> np.ndarray | None:
        """A row for each image, from all processes."""
        return np.stack(processes.gathered(np.concatenate(self._features))) if self._features else None
