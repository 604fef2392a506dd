"""Several trained networks as one model, a deep ensemble."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fas_monai.networks.classifier import Calibrated


class Ensemble(Calibrated):
    """Calibrates the mean of its members' logits. The outlier detector takes the first member's early features."""

    def __init__(self, members: Sequence[Calibrated]) -> None:
        super().__init__(members[0].design)
        self.members: Any = nn.ModuleList(members)
        for member in members:
            member.grades = 0  # Only the mean is put in order, so that it is linear in the members' features.

    def forward(self, image: Tensor) -> Tensor:
        return self.calibrated(torch.stack([member(image) for member in self.members]).mean(dim=0))


class FrozenEnsemble(Ensemble):
    """Its members are heads on one frozen backbone. Only the first holds that backbone, and an image passes it once."""

    def forward(self, image: Tensor) -> Tensor:
        encoded = self.members[0].encode(image)
        logits = [member.head(member.head_input(encoded)) for member in self.members]
        return self.calibrated(torch.stack(logits).mean(dim=0))


def ensemble_of(members: Sequence[Calibrated]) -> Calibrated:
    """One network alone stays as it is."""
    if len(members) == 1:
        return members[0]
    return FrozenEnsemble(members) if members[0].design.frozen else Ensemble(members)


def members_of(network: nn.Module) -> list[Any]:
    """A network that is no ensemble is its own one member."""
    return list(network.members) if isinstance(network, Ensemble) else [network]


def heads_of(network: nn.Module) -> list[nn.Linear]:
    """Each member's last linear layer. A user's own network may have none."""
    return [head for member in members_of(network) if (head := getattr(member, "head", None)) is not None]


@contextmanager
def last_features(network: nn.Module) -> Iterator[list[Tensor]]:
    """Around a forward pass. The list then holds the last layer's input, if any, with the members' side by side."""
    heads, features = heads_of(network), list[Tensor]()
    taken: list[list[Tensor]] = [[] for _ in heads]
    with ExitStack() as hooks:
        for head, views in zip(heads, taken, strict=True):
            hooks.enter_context(head.register_forward_pre_hook(lambda _, inputs, views=views: views.append(inputs[0])))
        yield features
    if heads and all(taken):
        # A user's network passes its last layer once for each view.
        features.append(torch.cat([torch.stack(views).mean(dim=0).flatten(1) for views in taken], dim=1))
