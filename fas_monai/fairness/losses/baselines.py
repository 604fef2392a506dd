"""The losses that FAS is compared with. Each is handed its batch's groups before the trainer calls it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fas_monai.fairness.losses.collectives import averaging_gradient, over_processes
from fas_monai.fairness.losses.inputs import plain
from fas_monai.fairness.losses.wrapped import LossFunction, as_rows, unreduced_losses


class GroupLoss(nn.Module):
    def __init__(self, loss: LossFunction, num_groups: int) -> None:
        super().__init__()
        self.loss, self.num_groups = loss, num_groups
        self._group: Tensor | None = None

    def set_batch(self, group: Tensor) -> None:
        self._group = group

    def forward(self, y_pred: Tensor, y: Tensor) -> Tensor:
        group, self._group = self._group, None
        if group is None:
            raise ValueError("This batch has no groups: call set_batch before each step.")
        with torch.autocast(y_pred.device.type, enabled=False):
            losses = as_rows(unreduced_losses(self.loss, plain(y_pred), plain(y))).mean(dim=1)
            return self.combine(losses, plain(group).to(losses.device, non_blocking=losses.is_cuda))

    def combine(self, losses: Tensor, group: Tensor) -> Tensor:
        raise NotImplementedError


class GroupDROLoss(GroupLoss):
    """Online group DRO, for batches that draw every group equally often.

    A group's weight is multiplied by ``exp(step * its loss)`` in each step. A sample of unknown group weighs 1.

    Args:
        present: which groups have training samples.
    """

    log_weight: Tensor

    def __init__(self, loss: LossFunction, present: Tensor, step: float) -> None:
        super().__init__(loss, len(present))
        self.step, self.count = step, int(present.sum())
        self.register_buffer("log_weight", torch.where(present, 0.0, -1e30))

    def combine(self, losses: Tensor, group: Tensor) -> Tensor:
        known, code = group >= 0, group.clamp(min=0)
        with torch.no_grad():
            totals = losses.new_zeros(self.num_groups).index_add_(0, code, losses.nan_to_num(0, 0) * known)
            totals = over_processes(torch.cat([totals, known.sum()[None]]))
            # Dividing by a group's expected share of the batch, not its actual one, also works at a batch of 1.
            self.log_weight.add_(self.step * self.count * totals[:-1] / totals[-1].clamp(min=1))
            self.log_weight.sub_(self.log_weight.max())
            weights = torch.where(known, self.count * self.log_weight.softmax(dim=0)[code], 1.0)
        return (weights * losses).mean()


class AdversarialLoss(GroupLoss):
    """Adds a head that predicts the group from what enters `head`, with its gradient reversed into those features.

    Args:
        head: the network's last layer.
        counts: each group's training samples. Groups count alike, or the adversary would always guess the largest.
        weight: the factor of the reversed gradient.
    """

    balance: Tensor

    def __init__(self, loss: LossFunction, head: nn.Linear, counts: Tensor, weight: float) -> None:
        super().__init__(loss, len(counts))
        self.weight = weight
        self.adversary = nn.Sequential(nn.Linear(head.in_features, 64), nn.ReLU(), nn.Linear(64, len(counts)))
        for parameter in self.adversary.parameters():
            averaging_gradient(parameter)
        self.register_buffer("balance", counts.sum() / (counts > 0).sum() / counts.clamp(min=1))
        head.register_forward_pre_hook(self._keep_features)

    def _keep_features(self, head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._features = plain(inputs[0])

    def combine(self, losses: Tensor, group: Tensor) -> Tensor:
        # This has the features' value, and minus `weight` times their gradient.
        reverse = self._features.detach() - self.weight * (self._features - self._features.detach())
        adversary_losses = F.cross_entropy(
            self.adversary(reverse), group, self.balance, ignore_index=-1, reduction="none"
        )
        return losses.mean() + adversary_losses.mean()
