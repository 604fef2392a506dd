"""The Fair Adaptive Scaling loss."""

import math
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fas_monai.losses.collectives import averaging_gradient, from_all, over_processes, several_processes
from fas_monai.losses.inputs import LossFunction, check_unreduced, checked_codes, class_cells, plain, unreduced_losses
from fas_monai.losses.record import GroupRecord

_MEAN_WINDOW = 500
_STEP_SAMPLES = 32


class Step(NamedTuple):
    """The latest training batch: each sample's unweighted loss, weight and group, detached and on the device."""

    losses: Tensor
    weights: Tensor
    group: Tensor


class FASLossWrapper(nn.Module):
    """Weights a per-sample loss by sample and by group (Shi et al., medRxiv 2024.04.13.24305759).

    Sample i in group a gets a weight proportional to ``exp(((1 - c) * s_i + c * beta[a]) / tau)``, with mean 1.

    Args:
        loss: any loss that keeps the batch axis, usually one with ``reduction="none"``. Other axes are averaged.
        num_groups: groups are coded 0 to ``num_groups - 1``, and -1 for unknown.
        num_samples: the size of the data set. With it and ``index``, ``s_i`` is the sample's loss at its last visit.
        c: the share of the group term, from 0 to 1.
        tau: the temperature. A lower one gives more unequal weights.
        mode: ``"error"`` raises ``beta`` while a group's error is above the others'. ``"divergence"`` sets it from
            the distance between the group's losses and everyone's. ``"released"`` is the authors' code: ``beta``
            is a parameter for the optimiser, the softmax is over the batch, and the four limits below do not apply.
        individual: ``s_i`` is the ``"loss"``, or its ``"deviation"`` from the mean loss.
        beta_step: how far ``beta`` moves for every 32 samples, for each unit of error above the groups' mean.
        beta_bound: ``beta`` stays within this distance of zero.
        loss_cap: ``s_i`` stays within this distance of zero.
        max_weight: no sample weighs more than this.

    Example:
        >>> fas = FASLossWrapper(nn.BCEWithLogitsLoss(reduction="none"), num_groups=2, num_samples=100)
        >>> round(fas(torch.zeros(2), torch.tensor([0.0, 1.0]), group=[0, 1], index=[5, 9]).item(), 4)
        0.6931
    """

    beta: Tensor
    past_loss: Tensor
    visited: Tensor
    recent: Tensor
    log_total: Tensor

    def __init__(
        self,
        loss: LossFunction,
        num_groups: int,
        num_samples: int | None = None,
        *,
        c: float = 0.5,
        tau: float = 1.0,
        mode: Literal["error", "divergence", "released"] = "error",
        individual: Literal["loss", "deviation"] = "loss",
        beta_step: float = 0.05,
        beta_bound: float = 3.0,
        loss_cap: float = 3.0,
        max_weight: float = 10.0,
    ) -> None:
        super().__init__()
        check_unreduced(loss)
        for name, value, valid, rule in (
            ("num_groups", num_groups, num_groups >= 1, "1 or more"),
            ("num_samples", num_samples, num_samples is None or num_samples >= 1, "1 or more"),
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
        self.c, self.tau, self.mode, self.individual = c, tau, mode, individual
        self.beta_step, self.beta_bound, self.loss_cap, self.max_weight = beta_step, beta_bound, loss_cap, max_weight
        self.record = GroupRecord(num_groups, histograms=mode == "divergence")
        if mode == "released":
            self.beta = nn.Parameter(torch.zeros(num_groups))
        else:
            self.register_buffer("beta", torch.zeros(num_groups))
        self.register_buffer("past_loss", torch.zeros(num_samples or 0))
        self.register_buffer("visited", torch.zeros(num_samples or 0, dtype=torch.bool))
        # Fading totals over about 500 samples: their count and summed loss, and the log of their summed exp(z).
        self.register_buffer("recent", torch.zeros(2))
        self.register_buffer("log_total", torch.tensor(-1e30))
        self.last_step: Step | None = None
        self._handed_over: tuple[Any, Any] | None = None

    @property
    def group_error(self) -> Tensor:
        """Each group's running loss with every class counted alike, or NaN before its first sample."""
        return self.record.error().where(self.record.seen, math.nan)

    def set_batch(self, group: Any, index: Any = None) -> None:
        """Give the groups and indices of the next call, for a trainer that passes only ``(y_pred, y)``."""
        self._handed_over = (group, index)

    def forward(self, y_pred: Tensor, y: Tensor, group: Any = None, index: Any = None) -> Tensor:
        """The weighted mean loss. In ``eval()`` it is the plain mean, and needs no group.

        Args:
            y_pred: predictions of shape (N, ...), as the wrapped loss takes them.
            y: targets of shape (N, ...).
            group: N group codes. On the host they are checked at once; on a device a bad one fails an assertion.
            index: N positions in the data set.
        """
        kind = y_pred.device.type
        with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
            y_pred, y = plain(y_pred), plain(y)
            if y.shape == y_pred.shape and not y.is_floating_point():
                y = y.to(y_pred.dtype)
            if self.beta.device != y_pred.device:
                self.to(y_pred.device)
            values = unreduced_losses(self.loss, y_pred, y)
            losses = values.mean(dim=1)
            if not self.training:
                return losses.mean()
            group, index = self._codes(group, index, len(losses))
            with torch.no_grad():
                samples, fade, combined = self._count(losses.float())
                cell_losses, cells, classes = class_cells(values.float(), y_pred, y)
                self.record.update(cell_losses, cells, classes, group, samples)
            if self.mode == "released":
                weights = self._released_weights(losses, group, combined)
            else:
                with torch.no_grad():
                    self._move_beta(samples)
                    weights = self._running_weights(losses.float(), group, index, fade)
            self.last_step = Step(losses.detach(), weights.detach(), group)
            if several_processes():
                # The processes' gradients are averaged, so a larger share of the combined batch must count for more.
                return (weights * losses).sum() * dist.get_world_size() / combined
            return (weights * losses).mean()

    def _codes(self, group: Any, index: Any, samples: int) -> tuple[Tensor, Tensor | None]:
        # What was handed over serves one call, so a later batch can never get these groups.
        handed_over, self._handed_over = self._handed_over, None
        if group is None:
            if handed_over is None:
                raise ValueError(
                    "This batch has no groups: pass group=, or attach FASHandler to the trainer. "
                    "For a validation loss, call eval() on the wrapper."
                )
            group, index = handed_over
        device = self.beta.device
        # A copy to the host must be waited for; a copy to an accelerator need not.
        queued = device.type != "cpu"
        group = checked_codes("group", group, samples, -1, ("num_groups", self.num_groups))
        if index is not None:
            if self.num_samples is None:
                raise ValueError(
                    "index needs a place for each sample: build the wrapper with num_samples=len(dataset)."
                )
            index = checked_codes("index", index, samples, 0, ("num_samples", self.num_samples))
            index = index.to(device, non_blocking=queued)
        return group.to(device, non_blocking=queued), index

    def _count(self, losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add the batch to `recent`.

        Returns its finite losses over all processes, the log of the older totals' share, and its whole size over all.
        """
        finite = losses.isfinite()
        batch = over_processes(torch.stack([finite.float(), losses.where(finite, 0), torch.ones_like(losses)]).sum(1))
        fade = -batch[0] / _MEAN_WINDOW
        self.recent.mul_(fade.exp()).add_(batch[:2])
        return batch[0], fade, batch[2]

    def _move_beta(self, samples: Tensor) -> None:
        if self.mode == "error":
            excess = self.record.centred(self.record.error()).clamp(-self.loss_cap, self.loss_cap)
            self.beta.add_(excess * samples * (self.beta_step / _STEP_SAMPLES))
        else:
            self.beta.copy_(self.record.centred(self.record.divergence()))
        self.beta.clamp_(-self.beta_bound, self.beta_bound)

    def _exponent(self, individual: Tensor, beta: Tensor, group: Tensor, neutral: Tensor | float) -> Tensor:
        group_term = torch.where(group >= 0, beta[group.clamp(min=0)], neutral)
        return ((1 - self.c) * individual + self.c * group_term) / self.tau

    def _released_weights(self, losses: Tensor, group: Tensor, combined: Tensor) -> Tensor:
        beta = averaging_gradient(self.beta.clone())
        individual = losses
        if self.individual == "deviation":
            individual = (losses - from_all(losses.sum()).sum() / combined).abs()
        z = self._exponent(individual, beta, group, beta.detach().mean())
        own = z.logsumexp(dim=0)
        return combined * z.softmax(dim=0) * (own - from_all(own).logsumexp(dim=0)).exp()

    def _running_weights(self, losses: Tensor, group: Tensor, index: Tensor | None, fade: Tensor) -> Tensor:
        finite = losses.isfinite()
        individual = losses = losses.where(finite, 0)
        if index is not None:
            individual = self.past_loss[index].where(self.visited[index], losses)
            self._remember(losses, finite, index)
        count = self.recent[0].clamp(min=1e-12)
        if self.individual == "deviation":
            individual = (individual - self.recent[1] / count).abs()
        z = self._exponent(individual.clamp(-self.loss_cap, self.loss_cap), self.beta, group, 0.0)
        # The mean of exp(z) is kept as a logarithm, which no temperature can overflow.
        total = from_all(z.where(finite, -1e30).logsumexp(dim=0)).logsumexp(dim=0)
        self.log_total.copy_(torch.logaddexp(self.log_total + fade, total))
        return (z - self.log_total + count.log()).exp().clamp(max=self.max_weight)

    def _remember(self, losses: Tensor, finite: Tensor, index: Tensor) -> None:
        """Store each sample's loss: the mean, if the batch holds the sample more than once."""
        if several_processes():
            totals = losses.new_zeros(2, len(self.past_loss))
            count, total = over_processes(totals.index_add_(1, index, torch.stack([finite.float(), losses])))
            self.past_loss.copy_(torch.where(count > 0, total / count, self.past_loss))
            self.visited.logical_or_(count > 0)
        else:
            past = self.past_loss
            losses = losses.where(finite, past[index])
            # The samples' own places count the repeats. scatter_reduce would fill a tensor as long as the history.
            repeats = past.index_fill_(0, index, 0).index_add_(0, index, torch.ones_like(losses))[index]
            past.index_fill_(0, index, 0).index_add_(0, index, losses / repeats)
            self.visited[index] |= finite
