"""The small layers before and after a backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class BScansAsChannels(nn.Module):
    """A learned map from a volume's B-scans to three channels. It starts near the mean of each third of them."""

    def __init__(self, bscans: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(bscans, 3, kernel_size=1)
        thirds = F.one_hot(torch.arange(bscans) * 3 // bscans, 3).T[..., None, None]
        with torch.no_grad():
            self.mix.weight.mul_(0.1).add_(thirds / thirds.sum(dim=1, keepdim=True))

    def forward(self, volume: Tensor) -> Tensor:
        return self.mix(volume[:, 0])


class PadTo(nn.Module):
    """Puts a picture on a black square, so that a crop fits a network of fixed size and keeps its scale."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, image: Tensor) -> Tensor:
        tall, wide = self.side - image.shape[2], self.side - image.shape[3]
        if tall < 0 or wide < 0:
            raise ValueError(f"This backbone takes pictures of {self.side} pixels at most.")
        return F.pad(image, [wide // 2, wide - wide // 2, tall // 2, tall - tall // 2])


class Standardise(nn.Module):
    centre: Tensor
    scale: Tensor

    def __init__(self, shape: Sequence[int], centre: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> None:
        super().__init__()
        for name, values in (("centre", centre), ("scale", scale)):
            self.register_buffer(name, torch.tensor(values).float().expand(shape[0]).reshape(*shape).clone())

    def fit(self, samples: Tensor) -> None:
        self.centre.copy_(samples.mean(dim=0))
        spread = samples.std(dim=0)
        # The floor keeps a feature that hardly varies in training from swamping the others later.
        self.scale.copy_(spread.clamp(min=0.1 * float(spread.mean()) + 1e-12))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.scale
