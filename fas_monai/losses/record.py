"""The running record of each group's losses, class by class."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fas_monai.losses.collectives import over_processes

WINDOW = 2000
BINS = 256
TOP_LOSS = 1000.0


class GroupRecord(nn.Module):
    """Counts and sums that fade over about `WINDOW` samples. The last group is the unknown one.

    `totals` has shape (groups + 1, classes, 2 + bins): a count, a sum and, if asked for, a histogram.
    The number of classes is taken from the first batch.
    """

    totals: Tensor

    def __init__(self, num_groups: int, *, histograms: bool) -> None:
        super().__init__()
        self.register_buffer("totals", torch.zeros(num_groups + 1, 0, 2 + BINS * histograms))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state_dict.get(f"{prefix}totals")) is not None:
            self._resize(stored.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _resize(self, classes: int) -> None:
        if classes != self.totals.shape[1]:
            self.totals = self.totals.new_zeros(len(self.totals), classes, self.totals.shape[2])

    def update(self, losses: Tensor, cells: Tensor, classes: int, group: Tensor, samples: Tensor) -> None:
        """Add `losses` of shape (N, M) to their `cells`. `samples` is the batch size over all processes."""
        self._resize(classes)
        valid = losses.isfinite() & (cells >= 0)
        losses, count = losses.where(valid, 0).flatten(), valid.flatten().float()
        width = self.totals.shape[2]
        start = ((group.remainder(len(self.totals))[:, None] * classes + cells.clamp(min=0)) * width).flatten()
        batch = self.totals.new_zeros(self.totals.numel()).index_add_(0, start, count).index_add_(0, start + 1, losses)
        if width > 2:
            place = losses.clamp(0, TOP_LOSS).log1p() * ((BINS - 1) / math.log1p(TOP_LOSS))
            lower = place.floor().clamp(max=BINS - 2)
            batch.index_add_(0, start + 2 + lower.long(), count * (1 - place + lower))
            batch.index_add_(0, start + 3 + lower.long(), count * (place - lower))
        self.totals.mul_(torch.exp(-samples / WINDOW)).add_(over_processes(batch).view_as(self.totals))

    @property
    def seen(self) -> Tensor:
        """Which groups have samples on record."""
        return self.totals[:-1, :, 0].sum(dim=1) > 1e-3

    def _means(self) -> tuple[Tensor, Tensor]:
        """Each group's and everyone's mean loss and histogram in each class.

        A group starts with a tenth of a sample like everyone's, so a class that it lacks counts as average.
        """
        pooled = self.totals.sum(dim=0)
        everyone = pooled[:, 1:] / pooled[:, :1].clamp(min=1e-12)
        return (self.totals[:-1, :, 1:] + 0.1 * everyone) / (self.totals[:-1, :, :1] + 0.1), everyone

    def _over_classes(self, figure: Tensor) -> Tensor:
        present = self.totals[:, :, 0].sum(dim=0) > 0
        return (figure * present).sum(dim=-1) / present.sum().clamp(min=1)

    def error(self) -> Tensor:
        """Each group's mean loss, with every class counted alike."""
        return self._over_classes(self._means()[0][..., 0])

    def divergence(self) -> Tensor:
        """The 1-D Wasserstein distance from each group's losses to everyone's, over everyone's mean loss."""
        groups, everyone = self._means()
        widths = torch.linspace(0, math.log1p(TOP_LOSS), BINS, device=groups.device).expm1().diff()
        # Summed from the top: the wide, empty bins there would multiply the rounding of a sum from the bottom.
        distance = ((groups - everyone)[..., 2:].flip(-1).cumsum(dim=-1).abs() * widths.flip(0)).sum(dim=-1)
        return self._over_classes(distance) / self._over_classes(everyone[:, 0]).abs().clamp(min=1e-6)

    def centred(self, figure: Tensor) -> Tensor:
        """A figure minus its mean over the groups on record, and zero for the others."""
        seen = self.seen
        return (figure - (figure * seen).sum() / seen.sum().clamp(min=1)) * seen
