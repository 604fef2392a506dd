"""A backbone with its calibration and decision threshold."""

from pathlib import Path

import torch
from torch import Tensor, nn

from fas_monai.networks.backbones import freeze_early_layers, picture_backbone, volume_backbone


class Classifier(nn.Module):
    """Gives a logit of shape (N, 1), whose sigmoid is the calibrated probability once a run has finished.

    The calibration and the threshold are buffers, so every copy and export of the weights has them.

    Args:
        backbone: the network's name.
        spatial_dims: 2 or 3.
        pretrained: start a 2D network from ImageNet weights.
        weights: a local file of those weights, in place of the hub's.
        freeze_early: keep the first layers of a pretrained network as they are.
    """

    calibration: Tensor
    threshold: Tensor

    def __init__(
        self,
        backbone: str,
        spatial_dims: int,
        pretrained: bool = False,
        weights: Path | None = None,
        freeze_early: bool = False,
    ) -> None:
        super().__init__()
        self.is_2d = spatial_dims == 2
        self.backbone = picture_backbone(backbone, pretrained, weights) if self.is_2d else volume_backbone(backbone)
        if self.is_2d:
            self.backbone.to(memory_format=torch.channels_last)
            if pretrained and freeze_early:
                freeze_early_layers(self.backbone)
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))
        self.register_buffer("threshold", torch.tensor(0.5, dtype=torch.float64))

    def forward(self, image: Tensor) -> Tensor:
        if self.is_2d:
            image = image.contiguous(memory_format=torch.channels_last)
        return self.backbone(image).float() * self.calibration[0] + self.calibration[1]
