"""The running mean that FAS divides its weights by."""

import math

import torch
from torch import Tensor, nn

from fas_monai.fairness.losses.collectives import logsumexp_over_processes, over_processes

MEAN_WINDOW = 500
# The decay for one sample, rounded to float32 so that the plain totals and the logarithmic one decay exactly alike.
_DECAY = torch.tensor(math.exp(-1 / MEAN_WINDOW), dtype=torch.float32, device="cpu").item()


class Normaliser(nn.Module):
    """Totals that decay over about `MEAN_WINDOW` samples: of the base weight b, of b times the loss, and of b * exp(z).

    The last is kept as a logarithm, which no temperature can overflow.
    """

    mass: Tensor
    loss: Tensor
    log_total: Tensor
    decay: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name, start in (("mass", 0.0), ("loss", 0.0), ("log_total", -1e30)):
            self.register_buffer(name, torch.tensor(start))
        self.register_buffer("decay", torch.tensor(_DECAY), persistent=False)

    def add_mass(self, samples: Tensor, mass: Tensor, losses: Tensor | None) -> None:
        """Decay the totals by `samples`, and add the batch's base weights. Only `mean_loss` needs the `losses`."""
        fade = self.decay.pow(samples)
        torch.addcmul(over_processes(mass.sum()), self.mass, fade, out=self.mass)
        if losses is not None:
            torch.addcmul(over_processes((mass * losses).sum()), self.loss, fade, out=self.loss)

    def add_adaptive(self, samples: Tensor, log_adaptive: Tensor) -> None:
        """Decay `log_total` by `samples`, and add the batch's values of log(b * exp(z))."""
        faded = torch.add(self.log_total, samples, alpha=math.log(_DECAY))
        torch.logaddexp(faded, logsumexp_over_processes(log_adaptive), out=self.log_total)

    def mean_loss(self) -> Tensor:
        return self.loss / self.mass.clamp(min=1e-12)
