"""Trains a linear model with each method, for the benchmarks of FAS."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fas_monai import FASLossWrapper, GroupBalancedSampler
from fas_monai.fairness.losses.baselines import AdversarialLoss, GroupDROLoss

FAS_OPTIONS = {
    "fas": {},
    "balance": {"budget": 0},
    "fas by weights": {"c": 0.5, "offsets": False, "excess": False},
    "fas divergence": {"mode": "divergence"},
    "fas released": {"mode": "released"},
}
METHODS = ("plain", *FAS_OPTIONS, "oversample", "group_dro", "adversarial", "transfer")


class Recipe(NamedTuple):
    batch_size: int
    learning_rate: float
    epochs: int
    bundle_like: bool = False  # AdamW and a one-cycle schedule from a head of zeros, in place of a constant Adam


class Trained(NamedTuple):
    """After `transfer`, the network has an output for each group."""

    network: nn.Module
    given_up: list[int]

    @torch.no_grad()
    def logits(self, x, group):
        outputs = self.network(x)
        return outputs.gather(1, group.clamp(max=outputs.shape[1] - 1)[:, None])[:, 0].numpy()


def loss_of(method, head, group):
    """The loss as a function of the logits, the labels and the rows, and the module that holds its state."""
    each, counts = nn.BCEWithLogitsLoss(reduction="none"), group.bincount()
    if method in FAS_OPTIONS:
        fas = FASLossWrapper(each, len(counts), len(group), **FAS_OPTIONS[method])
        return lambda logits, y, rows: fas(logits, y, group[rows], rows), fas
    if method not in ("group_dro", "adversarial"):
        return lambda logits, y, rows: each(logits, y).mean(), each
    loss = GroupDROLoss(each, counts > 0, 0.01) if method == "group_dro" else AdversarialLoss(each, head, counts, 1.0)

    def with_groups(logits, y, rows):
        loss.set_batch(group[rows])
        return loss(logits, y)

    return with_groups, loss


def train(method, x, y, group, recipe, seed):
    """The adversary needs features that it can change, so that method has a linear layer before its head."""
    torch.manual_seed(seed)
    width = min(x.shape[1], 128) if method == "adversarial" else x.shape[1]
    features = nn.Linear(x.shape[1], width) if method == "adversarial" else nn.Identity()
    head = nn.Linear(width, 1)
    if recipe.bundle_like:
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
    groups = int(group.max()) + 1
    copies = nn.Linear(width, groups)
    loss, state = loss_of(method, head, group)
    parameters = [parameter for part in (features, head, copies, state) for parameter in part.parameters()]
    optimizer = torch.optim.AdamW(parameters, recipe.learning_rate, weight_decay=0.05 * recipe.bundle_like, fused=True)
    sampler = GroupBalancedSampler(group, seed=seed) if method in ("oversample", "group_dro") else range(len(x))
    steps = recipe.epochs * -(-len(sampler) // recipe.batch_size)
    one_cycle = {"total_steps": steps, "pct_start": 0.15, "cycle_momentum": False}
    schedule = recipe.bundle_like and torch.optim.lr_scheduler.OneCycleLR(optimizer, recipe.learning_rate, **one_cycle)
    branch_at = recipe.epochs - max(recipe.epochs // 3, 1) if method == "transfer" else recipe.epochs
    order = np.random.default_rng(seed)
    for epoch in range(recipe.epochs):
        if epoch == branch_at:
            copies.load_state_dict({name: torch.cat([value] * groups) for name, value in head.state_dict().items()})
        for rows in torch.tensor(order.permutation(list(sampler))).split(recipe.batch_size):
            logits = head(features(x[rows])) if epoch < branch_at else copies(x[rows]).gather(1, group[rows, None])
            optimizer.zero_grad()
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # The result says who was given up.
                loss(logits, y[rows, None], rows).backward()
            optimizer.step()
            if schedule:
                schedule.step()
    given_up = state.given_up.nonzero()[:, 0].tolist() if isinstance(state, FASLossWrapper) else []
    return Trained(nn.Sequential(features, copies if method == "transfer" else head), given_up)
