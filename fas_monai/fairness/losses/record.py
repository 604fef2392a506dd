"""Running statistics of each group's losses and scores, by class."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fas_monai.fairness.losses.collectives import over_processes, several_processes
from fas_monai.fairness.losses.entries import Entries

WINDOW = 2000
BINS = 256
TOP_LOSS = 1000.0
_PRIOR_SAMPLES = 10
# The columns of the totals. A histogram of the losses may follow them.
COUNT, LOSS, MARGIN, MARGIN_SQUARED, NOT_A_CLASS, SOFT, HISTOGRAM = range(7)


class GroupRecord(nn.Module):
    """Exponentially decaying counts and sums for each group and class. The last group is the unknown one.

    `add` queues a batch, and `flush` sums the queue into `pending`. `merge_pending` moves that into `totals`, which
    decay over about `WINDOW` samples, and into `counts`, which decay over `span` samples. The number of classes is
    taken from the first batch.
    """

    totals: Tensor
    pending: Tensor
    counts: Tensor

    def __init__(self, num_groups: int, span: int, *, histograms: bool) -> None:
        super().__init__()
        self.span = span
        for name in ("totals", "pending"):
            self.register_buffer(name, torch.zeros(num_groups + 1, 0, HISTOGRAM + BINS * histograms))
        self.register_buffer("counts", torch.zeros(num_groups + 1, 0))
        self._queue: list[tuple[Tensor, ...]] = []
        self._layout: tuple[torch.Size, bool, bool] = torch.Size(), False, False

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state_dict.get(f"{prefix}totals")) is not None:
            self.resize(stored.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def resize(self, classes: int) -> None:
        if classes != self.totals.shape[1]:
            self._queue.clear()
            self.totals = self.totals.new_zeros(len(self.totals), classes, self.totals.shape[2])
            self.pending, self.counts = torch.zeros_like(self.totals), torch.zeros_like(self.totals[..., COUNT])

    def add(self, entries: Entries, cells: Tensor) -> None:
        """Queue a batch. `cells` is ``group * classes + class`` for each entry, so negative for the unknown group."""
        if (layout := (cells.shape[1:], entries.not_a_class is None, entries.by_label)) != self._layout:
            self.flush()
            self._layout = layout
        not_a_class = () if entries.not_a_class is None else (entries.not_a_class,)
        self._queue.append(
            (cells, entries.counted, entries.finite_losses, entries.scores, entries.targets, *not_a_class)
        )

    def flush(self) -> None:
        """Sum the queue into `pending`. Unless the queue is empty, every process must call this together."""
        if not self._queue:
            return
        cells, counted, losses, scores, targets, *marks = (_joined(parts) for parts in zip(*self._queue, strict=True))
        self._queue.clear()
        cells = cells.remainder(self.counts.numel())
        count, margins, (*_, by_label) = counted.float(), scores.nan_to_num(0, 0, 0), self._layout
        if by_label:
            margins = margins.where(cells.remainder(2).bool(), -margins)
        not_a_class = marks[0].float() if marks else torch.zeros_like(count)
        soft = (targets.remainder(1) > 0).float()
        rows = torch.stack([count, losses, margins, margins * margins, not_a_class, soft], dim=-1)
        if self.totals.shape[2] > HISTOGRAM:
            position = losses.clamp(0, TOP_LOSS).log1p()[..., None] * ((BINS - 1) / math.log1p(TOP_LOSS))
            rows = torch.cat(
                [rows, (1 - (position - torch.arange(BINS, device=position.device)).abs()).clamp(min=0)], dim=-1
            )
        batch = torch.zeros_like(self.pending) if several_processes() else self.pending
        width = batch.shape[2]
        batch.view(-1, width).index_add_(0, cells.flatten(), (rows * count[..., None]).view(-1, width))
        if several_processes():
            self.pending.add_(over_processes(batch))

    def merge_pending(self, samples: Tensor, due: Tensor | bool) -> Tensor:
        """Move `pending` into the running totals where `due` is true. Returns which groups had pending samples."""
        batch = self.pending * due
        self.pending.sub_(batch)
        torch.addcmul(batch, self.totals, torch.exp(samples / -WINDOW), out=self.totals)
        counts = batch[..., COUNT]
        torch.addcmul(counts, self.counts, torch.exp(samples / -self.span), out=self.counts)
        return counts[:-1].any(dim=1)

    def has_classes(self) -> Tensor:
        if self.totals.shape[1] == 1:
            return self.totals.new_zeros((), dtype=torch.bool)
        return self.totals[..., NOT_A_CLASS].sum() == 0

    def has_soft_labels(self) -> Tensor:
        return self.totals[..., SOFT].any()

    def balance(self, entries: int, has_classes: Tensor) -> Tensor:
        """P(class) / P(class | group) for each group and class, scaled so that every group keeps its total weight."""
        counts = self.counts.view(len(self.counts), entries, -1)
        pooled = counts.sum(dim=0)
        everyone, size = pooled / pooled.sum(dim=1, keepdim=True), counts.sum(dim=2, keepdim=True)
        ratio = (everyone / torch.add(counts, everyone, alpha=_PRIOR_SAMPLES)).nan_to_num(0)
        weights = ratio * size / (ratio * counts).sum(dim=2, keepdim=True)
        # A group or a class that is not on record yet, and the unknown group, have nothing to be balanced by.
        weights.nan_to_num_(1, 1, 1).masked_fill_((weights == 0) | ~has_classes, 1)
        weights[-1].fill_(1)
        return weights.view_as(self.counts)


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Means:
    """Each group's and everyone's mean of every column, in each class.

    A group's means are shrunk toward everyone's with a pseudo-count of 0.1, so a class that it lacks counts as average.
    """

    def __init__(self, totals: Tensor) -> None:
        pooled, known = totals.sum(dim=0), totals[:-1]
        self.counts = known[..., COUNT]
        class_sizes = pooled[:, COUNT]
        self.everyone = pooled / class_sizes.clamp(min=1e-12)[:, None]
        self.groups = torch.add(known, self.everyone, alpha=0.1) / (self.counts + 0.1)[..., None]
        present = class_sizes > 0
        self._class_shares = present / present.sum().clamp(min=1)
        self.sizes = self.counts.sum(dim=1)

    def _over_classes(self, values: Tensor) -> Tensor:
        return values @ self._class_shares

    def error(self) -> Tensor:
        """Each group's mean loss, with every class counted alike."""
        return self._over_classes(self.groups[..., LOSS])

    def divergence(self) -> Tensor:
        """The 1-D Wasserstein distance from each group's losses to everyone's, over everyone's mean loss."""
        widths = torch.linspace(0, math.log1p(TOP_LOSS), BINS, device=self.groups.device).expm1().diff()
        # Summed from the top: the wide, empty bins there would multiply the rounding of a sum from the bottom.
        excess = (self.groups - self.everyone)[..., HISTOGRAM + 1 :].flip(-1).cumsum(dim=-1)
        distance = (excess.abs() * widths.flip(0)).sum(dim=-1)
        return self._over_classes(distance) / self._over_classes(self.everyone[:, LOSS]).abs().clamp(min=1e-6)

    @cached_property
    def separation(self) -> tuple[Tensor, Tensor]:
        """How far apart each group's classes lie in score, and the variance of the scores within a class.

        Neither depends on the prevalence, on class weights, or on the kind of loss.
        """
        margin = self.groups[..., MARGIN]
        variance = self._over_classes(torch.addcmul(self.groups[..., MARGIN_SQUARED], margin, margin, value=-1))
        return 2 * self._over_classes(margin), variance.clamp(min=0)

    def separation_error(self, num_samples: int | None) -> Tensor:
        """The standard error of the distance in `separation`, in standard deviations of the scores."""
        # The effective sample size of an exponential window is twice its count, unless the data set is smaller.
        distinct = min(2, (num_samples or math.inf) / WINDOW)
        return 2 * self._over_classes(self._class_shares / (distinct * self.counts + 0.1)).sqrt()
