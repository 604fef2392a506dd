"""A 2D network's weights in its 3D form, as in I3D (Carreira and Zisserman, CVPR 2017, arXiv:1705.07750)."""

import torch
from torch import nn


def inflate(flat: nn.Module, network: nn.Module) -> None:
    """Load timm's ResNet18 or DenseNet121 into MONAI's 3D one, whose strides and shortcuts are the same.

    Each filter is repeated along the B-scans and divided by its depth. Away from its first and last B-scans, a volume
    of copies of a grey picture then has the activations that the picture has in 2D.
    """
    source, weights = flat.state_dict(), {}
    for name, target in network.state_dict().items():
        if name.endswith("downsample.0.bias"):  # Only MONAI's shortcuts have a bias.
            weights[name] = torch.zeros_like(target)
            continue
        weight = source[name.replace(".layers.", ".")]  # MONAI nests the parts of a dense layer.
        if target.ndim == 5:
            weight = weight.sum(dim=1, keepdim=True) if target.shape[1] == 1 else weight
            weight = weight[:, :, None].expand_as(target) / target.shape[2]
        weights[name] = weight
    network.load_state_dict(weights)
