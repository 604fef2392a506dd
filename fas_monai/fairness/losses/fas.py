"""The Fair Adaptive Scaling loss."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fas_monai.fairness.losses.collectives import averaging_gradient, gather_scalars, over_processes, several_processes
from fas_monai.fairness.losses.entries import Entries, shaped, sort_into_classes
from fas_monai.fairness.losses.excess import ExcessLoss
from fas_monai.fairness.losses.giving_up import PATIENCE, GivingUp, at_chance, at_limit, ranked_backwards
from fas_monai.fairness.losses.history import swap_past_losses, without_repeats
from fas_monai.fairness.losses.inputs import checked_codes
from fas_monai.fairness.losses.migration import migrate_loss
from fas_monai.fairness.losses.normaliser import MEAN_WINDOW, Normaliser
from fas_monai.fairness.losses.offsets import logit_offsets, takes_logits
from fas_monai.fairness.losses.record import WINDOW, GroupRecord, Means
from fas_monai.fairness.losses.schedule import Schedule
from fas_monai.fairness.losses.tables import Tables, tabulate
from fas_monai.fairness.losses.wrapped import (
    LossFunction,
    Values,
    as_rows,
    check_unreduced,
    evaluate,
    plain_mean,
    row_means,
    unreduced_losses,
)

_STEP_SAMPLES = 32  # `beta_step` is the step for this many samples.
_ABSENT_AFTER = 1000  # A group that was in none of this many samples counts as absent.
_ASSUMED_SAMPLES = 10_000


class Step(NamedTuple):
    """The latest training batch, sample by sample, detached and on the device."""

    losses: Tensor
    weights: Tensor
    group: Tensor
    labelled: Tensor  # the share of the sample's targets that have a label


class FASLossWrapper(nn.Module):
    """Weights a per-sample loss by sample and by group (Shi et al., medRxiv 2024.04.13.24305759).

    Sample i in group a gets the weight ``(1 - budget) * b_i + budget * f_i``, where ``f_i`` has mean 1 and is
    proportional to ``b_i * exp(((1 - c) * s_i + c * beta[a]) / tau)``. The balance keeps the network from learning
    each group's mix of classes: by offsets to the logits in training where it can, and else by the base weight ``b_i``.
    A group that stays ranked backwards, or at chance under all the weight that it can get, goes back to plain
    training, with a warning.

    Args:
        loss: any loss that keeps the batch axis, usually one with ``reduction="none"``. Other axes are averaged.
        num_groups: groups are coded 0 to ``num_groups - 1``, and -1 for unknown.
        num_samples: the size of the data set. With it and ``index``, ``s_i`` is the sample's loss at its last visit.
        budget: the share of the weight that follows the losses, from 0 to 1. At 0 only the balance is left.
        balance: whether to balance the groups' classes. Without it, a budget of 1 never gives up.
        offsets: whether the balance adds ``log P(class | group) - log P(class)`` to the logits, and leaves ``b_i`` at
            1. That takes hard labels, and torch's cross-entropy of logits or a loss whose attribute ``takes_logits``
            is true. Set that only on a cross-entropy of your own, since offsets overcorrect a focal loss. Otherwise
            ``b_i`` is ``P(class) / P(class | group)``.
        c: the share of the group term, from 0 to 1.
        tau: the temperature. A lower one gives more unequal weights.
        mode: ``"error"`` raises ``beta`` while a group's error is above the others'. ``"divergence"`` sets it from
            the distance between the group's losses and everyone's. ``"released"`` is the authors' code: ``beta``
            is a parameter for the optimiser, the softmax is over the batch, and neither the budget, the balance nor
            the four limits below apply.
        excess: whether a group's error in the mode ``"error"`` is its excess loss, which a calibration of its own
            would remove, or its whole loss. A loss without classes always takes the whole.
        individual: ``s_i`` is the ``"loss"``, or its ``"deviation"`` from the mean loss.
        beta_step: how far ``beta`` moves for every 32 samples, for each unit of error above the groups' mean.
        beta_bound: ``beta`` stays within this distance of zero.
        loss_cap: ``s_i`` stays within this distance of zero.
        max_weight: no sample weighs more than this.

    Example:
        >>> fas = FASLossWrapper(nn.BCEWithLogitsLoss(reduction="none"), num_groups=2, num_samples=100)
        >>> y = torch.tensor([0.0, 1.0, 0.0, 1.0])
        >>> round(fas(torch.zeros(4), y, group=[0, 0, 1, 1], index=[5, 9, 2, 7]).item(), 4)
        0.6931
    """

    beta: Tensor
    past_loss: Tensor
    visited: Tensor
    base_weights: Tensor
    samples_since_update: Tensor
    samples_absent: Tensor

    def __init__(
        self,
        loss: LossFunction,
        num_groups: int,
        num_samples: int | None = None,
        *,
        budget: float = 1 / 3,
        balance: bool = True,
        offsets: bool = True,
        c: float = 0.9,
        tau: float = 1.0,
        mode: Literal["error", "divergence", "released"] = "error",
        excess: bool = True,
        individual: Literal["loss", "deviation"] = "loss",
        beta_step: float = 0.05,
        beta_bound: float = 6.0,
        loss_cap: float = 3.0,
        max_weight: float = 10.0,
    ) -> None:
        super().__init__()
        check_unreduced(loss)
        for name, value, valid, rule in (
            ("num_groups", num_groups, num_groups >= 1, "1 or more"),
            ("num_samples", num_samples, num_samples is None or num_samples >= 1, "1 or more"),
            ("budget", budget, 0 <= budget <= 1, "from 0 to 1"),
            ("balance", balance, balance in (True, False), "True or False"),
            ("offsets", offsets, offsets in (True, False), "True or False"),
            ("excess", excess, excess in (True, False), "True or False"),
            ("c", c, 0 <= c <= 1, "from 0 to 1"),
            ("tau", tau, tau > 0, "above 0"),
            ("mode", mode, mode in ("error", "divergence", "released"), "'error', 'divergence' or 'released'"),
            ("individual", individual, individual in ("loss", "deviation"), "'loss' or 'deviation'"),
            ("beta_step", beta_step, beta_step >= 0, "0 or more"),
            ("beta_bound", beta_bound, beta_bound >= 0, "0 or more"),
            ("loss_cap", loss_cap, loss_cap > 0, "above 0"),
            ("max_weight", max_weight, max_weight >= 1, "1 or more"),
        ):
            if not valid:
                raise ValueError(f"{name} must be {rule}, got {value!r}.")
        self.loss, self.num_groups, self.num_samples = loss, num_groups, num_samples
        self.budget, self.balance, self.c, self.tau = budget, balance, c, tau
        self.mode, self.individual, self.offsets, self.excess = mode, individual, offsets, excess
        self.beta_step, self.beta_bound, self.loss_cap, self.max_weight = beta_step, beta_bound, loss_cap, max_weight
        self.group_names = [str(code) for code in range(num_groups)]
        span = max(num_samples or _ASSUMED_SAMPLES, WINDOW)
        self.record = GroupRecord(num_groups, span, histograms=mode == "divergence")
        self.schedule, self.giving_up = Schedule(), GivingUp(num_groups, max(num_samples or 0, PATIENCE))
        if mode == "released":
            self.beta = nn.Parameter(torch.zeros(num_groups))
        else:
            self.register_buffer("beta", torch.zeros(num_groups))
        self.register_buffer("past_loss", torch.zeros(num_samples or 0))
        self.register_buffer("visited", torch.zeros(num_samples or 0, dtype=torch.bool))
        self.normaliser, self.excess_loss = Normaliser(), ExcessLoss()
        self.register_buffer("base_weights", torch.ones(num_groups + 1, 0))
        self.register_buffer("samples_since_update", torch.tensor(0.0))
        self.register_buffer("samples_absent", torch.zeros(num_groups))
        self._queued_samples: list[Tensor] = []
        self._tables: Tables | None = None
        self._offsets: Tensor | None = None
        self._last: tuple[Tensor, Tensor | None, Tensor, Tensor] | None = None
        self._next_batch: tuple[Any, Any, Any] | None = None

    def _flush(self) -> None:
        """Move the queued steps into the buffers. It changes no later weight, so it may happen at any time."""
        self.record.flush()
        if self._queued_samples:
            self.samples_since_update.add_(torch.stack(self._queued_samples).sum())
            self._queued_samples.clear()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._flush()
        self._tables = self._offsets = None
        return super()._apply(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._flush()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self._flush()
        self._tables = self._offsets = None
        migrate_loss(state_dict, prefix, self.state_dict())
        if (stored := state_dict.get(f"{prefix}base_weights")) is not None:
            self.base_weights = self.base_weights.new_ones(self.num_groups + 1, stored.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def group_error(self) -> Tensor:
        """Each group's running loss with every class counted alike, or NaN before its first sample."""
        self._flush()
        means = Means(self.record.totals + self.record.pending)
        return means.error().where(means.sizes > 1e-3, math.nan)

    @property
    def given_up(self) -> Tensor:
        """For each group, whether FAS has given up on it."""
        return self.giving_up.groups.clone()

    @property
    def last_step(self) -> Step | None:
        if self._last is None:
            return None
        losses, labelled, weights, group = self._last
        losses, weights = as_rows(losses), as_rows(weights)
        labelled = torch.ones_like(weights) if labelled is None else as_rows(labelled).float()
        losses, share = losses.masked_fill(labelled == 0, 0), labelled.mean(dim=1)
        divisor = share.clamp(min=1e-12)
        losses, weights = ((part * labelled).mean(dim=1) / divisor for part in (losses, weights))
        return Step(losses, weights, group, share)

    def set_batch(self, group: Any, index: Any = None, mask: Any = None) -> None:
        """Give the groups, indices and mask of the next call, for a trainer that passes only ``(y_pred, y)``."""
        self._next_batch, self._last = (group, index, mask), None

    def forward(
        self, y_pred: Tensor | Sequence[Tensor], y: Tensor, group: Any = None, index: Any = None, mask: Any = None
    ) -> Tensor:
        """The weighted mean loss. In ``eval()`` it is the wrapped loss's own mean, and needs no group.

        Args:
            y_pred: predictions of shape (N, ...), or a list of them, as the wrapped loss takes them.
            y: targets of shape (N, ...). One that is NaN, or the loss's ``ignore_index``, counts for nothing.
            group: N group codes. On the host they are checked at once; on a device a bad one fails an assertion.
            index: N positions in the data set.
            mask: true where ``y`` has a label. It has the shape of ``y``, or of its first axes.
        """
        if self.training:
            # The values of `set_batch` are used once, so a later batch can never get these groups.
            next_batch, self._next_batch = self._next_batch, None
            if group is None and next_batch is not None:
                group, index, mask = *next_batch[:2], next_batch[2] if mask is None else mask
        device = (y_pred if isinstance(y_pred, Tensor) else y_pred[0]).device
        can_cast = torch.amp.is_autocast_available(device.type)
        with torch.autocast(device.type, enabled=False) if can_cast else nullcontext():
            if self.beta.device != device:
                self.to(device)
            values = evaluate(self.loss, y_pred, y, mask)
            if not self.training:
                return plain_mean(self.loss, values)
            codes = self._codes(group, index, len(y))
            entries = sort_into_classes(self.loss, values)
            with torch.no_grad():
                batch = self._record_batch(entries, codes.group)
            if self.mode == "released":
                weights = _by_sample(self._released_weights(row_means(values)[:, 0], entries, codes.group), entries)
            else:
                by_offsets = self._can_offset(y_pred, entries)
                with torch.no_grad():
                    weights = self._running_weights(entries, batch, codes, by_offsets=by_offsets)
                if by_offsets:  # The statistics stay those of the network's own logits.
                    entries = entries._replace(losses=self._losses_with_offsets(values, entries, codes.group))
            detached = weights.detach() if weights.requires_grad else weights
            self._last = entries.known_losses, entries.labelled, detached, codes.group
            return _weighted_mean(entries, weights)

    def _can_offset(self, y_pred: Tensor | Sequence[Tensor], entries: Entries) -> bool:
        is_possible = isinstance(y_pred, Tensor) and entries.classes > 1 and takes_logits(self.loss)
        return self.balance and self.offsets and is_possible

    def _losses_with_offsets(self, values: Values, entries: Entries, group: Tensor) -> Tensor:
        shape = values.y_pred.shape[1:]
        if self._offsets is None or self._offsets.shape[1:] != shape:
            offsets = logit_offsets(self.base_weights, by_label=entries.by_label)
            self._offsets = offsets.masked_fill(self.record.has_soft_labels(), 0).view(-1, *shape)
        losses = unreduced_losses(self.loss, values.y_pred + self._offsets[group], values.y)
        if losses.numel() > entries.losses.numel():
            return row_means(values._replace(losses=as_rows(losses)))
        return shaped(losses, entries.losses)

    def _codes(self, group: Any, index: Any, samples: int) -> "_Codes":
        if group is None:
            raise ValueError(
                "This batch has no groups: pass group=, or attach FASHandler to the trainer. "
                "For a validation loss, call eval() on the wrapper."
            )
        device = self.beta.device
        # A copy to the host must be waited for; a copy to an accelerator need not.
        non_blocking, distinct = device.type != "cpu", False
        group = checked_codes("group", group, samples, -1, ("num_groups", self.num_groups))
        if index is not None:
            if self.num_samples is None:
                raise ValueError(
                    "index needs a stored loss for each sample: build the wrapper with num_samples=len(dataset)."
                )
            index = checked_codes("index", index, samples, 0, ("num_samples", self.num_samples))
            distinct, index = without_repeats(index), index.to(device, non_blocking=non_blocking)
        return _Codes(group.to(device, non_blocking=non_blocking), index, distinct)

    def _record_batch(self, entries: Entries, group: Tensor) -> "_Batch":
        """Add the batch to the running statistics, and update `beta` and the base weights if an update is due."""
        if entries.classes != self.base_weights.shape[1]:
            self.record.resize(entries.classes)
            self.base_weights = torch.ones_like(self.record.counts)
            self._tables = self._offsets = None
        cells = torch.add(entries.class_index, _by_sample(group, entries), alpha=entries.classes)
        counted = entries.counted if entries.width == 1 else entries.counted.any(dim=1, keepdim=True)
        samples, size = counted.sum(), len(group)
        if several_processes():
            samples, size = over_processes(torch.stack([samples, torch.full_like(samples, size)]))
        self.record.add(entries, cells)
        self._queued_samples.append(samples)
        # With several processes `due` is a tensor, so all flush in every step and none can start an all-reduce alone.
        if (due := self.schedule.advance(size, every_step=not self._has_safeguards)) is not False:
            self._update(due, entries.width)
        return _Batch(cells, counted, samples)

    @property
    def _has_safeguards(self) -> bool:
        """False for a budget of 1 without balance, where `beta` is updated in every step and no group is given up."""
        return self.balance or self.budget < 1

    def _update(self, due: Tensor | bool, entries: int) -> None:
        """Update the running statistics, `beta` and the base weights. Where `due` is false, nothing changes."""
        self._flush()
        self._tables = self._offsets = None
        samples = self.samples_since_update * due
        self.samples_since_update.sub_(samples)
        appeared = self.record.merge_pending(samples, due)
        if self.mode == "released":
            return
        has_classes = self.record.has_classes()
        if self.budget:
            self.samples_absent.add_(samples).masked_fill_(appeared, 0)
            means = Means(self.record.totals)
            present = (means.sizes > 1e-3) & (self.samples_absent < _ABSENT_AFTER)
            held = (
                self._give_up(means, present & has_classes, samples) if self._has_safeguards else self.giving_up.groups
            )
            self._move_beta(means, present, held, samples, has_classes)
        if self.balance:
            # A group that was given up may have wrong labels, which balancing would weight up.
            self.base_weights.copy_(self.record.balance(entries, has_classes))
            self.base_weights[:-1].masked_fill_(self.giving_up.groups[:, None], 1)

    def _give_up(self, means: Means, comparable: Tensor, samples: Tensor) -> Tensor:
        """Returns the groups whose `beta` must not move: those given up, and those that are ranked backwards now."""
        eligible = comparable & ~self.giving_up.groups
        shares = torch.add((means.sizes * eligible).log(), self.beta, alpha=self.c / self.tau).softmax(dim=0)
        upweighted_at_chance = eligible & (self.beta > min(1, self.beta_bound / 2)) & at_chance(means)
        is_reversed = eligible & ranked_backwards(means, eligible, self.num_samples)
        failing = is_reversed | at_limit(upweighted_at_chance, shares, self.beta >= self.beta_bound)
        # Every beta is reset when a group is given up, since the others' were learned relative to its error.
        self.beta.masked_fill_(self.giving_up.update(failing, samples), 0)
        self.giving_up.announce(self.group_names)
        return self.giving_up.groups | is_reversed

    def _move_beta(self, means: Means, present: Tensor, held: Tensor, samples: Tensor, has_classes: Tensor) -> None:
        active = present & ~held
        shares = active / active.sum().clamp(min=1)
        measure = means.error() if self.mode == "error" else means.divergence()
        if self.mode == "error" and self.excess:
            measure = self.excess_loss(means, active, self.num_samples).where(has_classes, measure)
        above_mean = (measure - measure.dot(shares)) * active
        if self.mode == "error":
            above_mean.clamp_(-self.loss_cap, self.loss_cap)
            self.beta.addcmul_(above_mean, samples, value=self.beta_step / _STEP_SAMPLES)
            # An absent group's beta decays to zero, and so does the mean beta of the groups that remain.
            fade = torch.expm1(samples / -MEAN_WINDOW) * ((means.sizes > 0) & ~present).any()
            self.beta.addcmul_(torch.where(active, self.beta.dot(shares), self.beta), fade)
        else:
            self.beta.copy_(above_mean)
        self.beta.clamp_(-self.beta_bound, self.beta_bound)

    def _released_weights(self, losses: Tensor, entries: Entries, group: Tensor) -> Tensor:
        labelled = torch.ones_like(losses).bool() if entries.labelled is None else as_rows(entries.labelled).any(dim=1)
        samples = over_processes(labelled.sum()).clamp(min=1)
        beta = averaging_gradient(self.beta.clone())
        individual = losses
        if self.individual == "deviation":
            individual = (losses - gather_scalars(losses.sum()).sum() / samples).abs()
        group_term = torch.where(group >= 0, beta[group.clamp(min=0)], beta.detach().mean())
        z = (((1 - self.c) * individual + self.c * group_term) / self.tau).where(labelled, -1e30)
        local_total = z.logsumexp(dim=0)
        return samples * z.softmax(dim=0) * (local_total - gather_scalars(local_total).logsumexp(dim=0)).exp()

    def _current_tables(self, entries: int, *, by_offsets: bool) -> Tables:
        if self._tables is None:
            base = self.base_weights if self.balance else torch.ones_like(self.base_weights)
            if by_offsets:
                base = base.where(self.record.has_soft_labels(), 1)
            self._tables = tabulate(
                base, self.beta, self.giving_up.groups, budget=self.budget, scale=self.c / self.tau, entries=entries
            )
        return self._tables

    def _running_weights(self, entries: Entries, batch: "_Batch", codes: "_Codes", *, by_offsets: bool) -> Tensor:
        tables, normaliser = self._current_tables(entries.width, by_offsets=by_offsets), self.normaliser
        if not self.budget:
            return tables.fixed.take(batch.cells).clamp(max=self.max_weight)
        individual = losses = _sample_means(entries)
        if codes.positions is not None:
            index = _by_sample(codes.positions, entries)
            individual = swap_past_losses(
                self.past_loss, self.visited, index, losses, batch.counted, distinct=codes.distinct
            )
        cells = batch.cells.where(batch.counted, tables.uncounted)
        mass = _fill_uncounted(tables.mass.take(cells), entries, 0)
        normaliser.add_mass(batch.samples, mass, losses if self.individual == "deviation" else None)
        if self.individual == "deviation":
            individual = (individual - normaliser.mean_loss()).abs()
        individual = individual.clamp(-self.loss_cap, self.loss_cap)
        log_adaptive = torch.add(tables.log_adaptive.take(cells), individual, alpha=(1 - self.c) / self.tau)
        normaliser.add_adaptive(batch.samples, _fill_uncounted(log_adaptive, entries, -math.inf))
        share = (log_adaptive - normaliser.log_total).exp()
        weights = torch.addcmul(tables.fixed.take(cells), share, normaliser.mass, value=self.budget * entries.width)
        return weights.clamp(max=self.max_weight)


class _Codes(NamedTuple):
    group: Tensor
    positions: Tensor | None  # in the data set
    distinct: bool  # whether they are known to have no repeats


class _Batch(NamedTuple):
    cells: Tensor  # each entry's index into a table of groups by classes
    counted: Tensor  # whether a sample has an entry that counts
    samples: Tensor  # the number of counted samples, over all processes


def _by_sample(values: Tensor, entries: Entries) -> Tensor:
    """Reshape one value for each sample so that it broadcasts against the entries."""
    return values if entries.losses.ndim == 1 else values[:, None]


def _sample_means(entries: Entries) -> Tensor:
    if entries.width == 1:
        return entries.finite_losses
    return entries.finite_losses.sum(dim=1, keepdim=True) / entries.counted.sum(dim=1, keepdim=True).clamp(min=1)


def _fill_uncounted(values: Tensor, entries: Entries, fill: float) -> Tensor:
    """Mask the missing labels of a multi-label sample. The lookup tables only mask whole samples."""
    return values if entries.width == 1 else values.where(entries.counted, fill)


def _weighted_mean(entries: Entries, weights: Tensor) -> Tensor:
    """The weighted mean over the labelled values of all processes' batches, or zero if there are none."""
    labelled = torch.ones_like(entries.counted) if entries.labelled is None else entries.labelled
    total = over_processes(labelled.sum(dtype=torch.float32)).clamp(min=1e-12)
    if several_processes():
        total /= dist.get_world_size()  # The processes' gradients are averaged.
    return (entries.losses * (weights * labelled / total)).sum()
