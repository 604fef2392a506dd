"""A running mean of a network's weights."""

import torch


class WeightAverage:
    """The mean of the weights and batch statistics over the last `horizon` steps or so, and over all until then.

    PyTorch's `AveragedModel` is a second network, which the validator and the methods' hooks would have to follow.
    """

    def __init__(self, network: torch.nn.Module, horizon: float) -> None:
        tensors = [*(weight for weight in network.parameters() if weight.requires_grad), *network.buffers()]
        self._live = [tensor.detach() for tensor in tensors if tensor.dtype == torch.float32]
        self.mean = [tensor.clone() for tensor in self._live]
        self.horizon, self.steps = max(horizon, 1), 0

    def update(self) -> None:
        self.steps += 1
        torch._foreach_lerp_(self.mean, self._live, 1 / min(self.steps, self.horizon))

    def swap(self) -> None:
        """Put the mean into the network. A second call puts the network's own weights back."""
        held = [tensor.clone() for tensor in self._live]
        torch._foreach_copy_(self._live, self.mean)
        self.mean = held

    def state_dict(self) -> dict:
        return {"mean": self.mean, "steps": self.steps}

    def load_state_dict(self, state: dict) -> None:
        torch._foreach_copy_(self.mean, state["mean"])
        self.steps = state["steps"]
