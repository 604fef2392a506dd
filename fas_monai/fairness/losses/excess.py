"""A group's excess loss: the part that a calibration of its own would remove."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fas_monai.fairness.losses.record import Means


class ExcessLoss(nn.Module):
    """The cross-entropy of a group's scores under everyone's calibration slope, minus that under its own.

    The scores of each class are taken as normal, and the classes count alike. The best slope is then the distance
    between the classes over their variance (linear discriminant analysis). So the result does not depend on the
    scores' scale, the prevalence or the wrapped loss, and it is zero for a group that is harder but well calibrated.
    """

    nodes: Tensor
    node_weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        nodes, weights = np.polynomial.hermite_e.hermegauss(32)
        self.register_buffer("nodes", torch.tensor(nodes).float(), persistent=False)
        self.register_buffer("node_weights", torch.tensor(weights / weights.sum()).float(), persistent=False)

    def forward(self, means: Means, compared: Tensor, num_samples: int | None) -> Tensor:
        """Everyone's slope is that of the `compared` groups together."""
        distance, variance = means.separation
        variance, sizes = variance + 1e-6, means.sizes * compared
        slopes = torch.stack([(sizes.dot(distance) / sizes.dot(variance)).expand_as(distance), distance / variance])
        margins = torch.addr(distance[:, None], variance.sqrt(), self.nodes, beta=0.5)
        shared, own = -F.logsigmoid(slopes[..., None] * margins) @ self.node_weights
        # A slope that is fitted to few samples gains by chance, up to an eighth of its squared standard error.
        error = means.separation_error(num_samples)
        return torch.addcmul(shared - own, error, error, value=-1 / 8).nan_to_num(0).clamp(min=0)
