"""A backbone with its head, calibration and decision threshold."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fas_monai.networks.backbones import Backbone, freeze_early_layers, timm_backbone, volume_backbone, zero_head
from fas_monai.networks.foundation import transformers_backbone
from fas_monai.networks.layers import BScansAsChannels, PadTo, Standardise
from fas_monai.networks.names import resolve
from fas_monai.networks.outliers import OutlierDetector
from fas_monai.networks.slices import PooledBScans

ENCODER_KEYS = ("adapter.", "backbone.")


@dataclass(frozen=True)
class Design:
    """What it takes, beside the backbone's name, to build a network again."""

    image_size: list[int] | None = None
    preprocess: str = "contrast"
    frozen: bool = False
    hidden: int = 0
    config: dict[str, Any] | None = None
    views: int = 1
    outputs: int = 1
    ordered: bool = False
    findings: int = 0  # The last outputs, which are no grades and so stay out of the order.
    head: str | None = None  # In a user's own network, the name of the linear layer that gives the logits.
    volume: str | None = None  # None is "3d" for a backbone that has a 3D form, and "channels" for any other.


def _backbone(name: str, spatial_dims: int, pretrained: bool, weights: Path | None, design: Design) -> Backbone:
    library, name = resolve(name, spatial_dims, design.volume)
    side = max(design.image_size[-2:]) if design.image_size else None
    if library == "volume":
        return volume_backbone(name, pretrained, weights)
    if library == "timm":
        return timm_backbone(name, pretrained, weights, side)
    return transformers_backbone(name, pretrained, weights, side, design.config)


class Calibrated(nn.Module):
    """Gives logits of shape (N, outputs), which are calibrated once a run has finished.

    The calibration and the threshold are buffers, so every copy and export of the weights has them. So is the state
    of `outliers`, the detector that a finished run has fitted. `Predictor` applies it, and the forward pass does not.
    """

    calibration: Tensor
    threshold: Tensor
    __jit_ignored_attributes__ = ("design",)

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, self.views = design, design.views
        self.grades = design.outputs - design.findings if design.ordered else 0
        each = (design.outputs,) if design.outputs > 1 else ()
        self.register_buffer("calibration", torch.stack([torch.ones(each), torch.zeros(each)]))
        self.register_buffer("threshold", torch.full(each, 0.5, dtype=torch.float64))
        self.outliers: OutlierDetector | None = None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The weights say whether there is a detector, and of what size."""
        detector = OutlierDetector.to_load(state_dict, f"{prefix}outliers.")
        self.outliers = detector.to(self.calibration.device) if detector else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _in_order(self, logits: Tensor) -> Tensor:
        """A higher grade is never more likely to be reached than a lower. ONNX has no cumulative minimum."""
        if self.training or not self.grades:
            return logits
        columns = [logits[:, 0]]
        for output in range(1, logits.shape[1]):
            column = logits[:, output]
            columns.append(torch.minimum(columns[-1], column) if output < self.grades else column)
        return torch.stack(columns, dim=1)

    def calibrated(self, logits: Tensor) -> Tensor:
        return self._in_order(self._in_order(logits.float()) * self.calibration[0] + self.calibration[1])


class Classifier(Calibrated):
    """A named backbone under a linear head.

    Args:
        backbone: the network's name.
        spatial_dims: of the image, 2 or 3.
        pretrained: start from the published weights, which a 3D network inflates.
        weights: a local copy of those weights, in place of the hub's.
        freeze_early: keep the first layers of a pretrained 2D network as they are.
        design: the other choices.
        width: leave out the backbone, and take this many of its features in place of an image.
    """

    def __init__(
        self,
        backbone: str,
        spatial_dims: int,
        pretrained: bool = False,
        weights: Path | None = None,
        freeze_early: bool = False,
        *,
        design: Design | None = None,
        width: int | None = None,
    ) -> None:
        design = design or Design()
        super().__init__(design)
        self.name = backbone
        self.is_2d = not width and resolve(backbone, spatial_dims, design.volume)[0] != "volume"
        if width:
            parts = Backbone(nn.Identity(), zero_head(width), config=design.config)
        else:
            parts = _backbone(backbone, spatial_dims, pretrained, weights, design)
        self.design, self.adapter = replace(design, config=parts.config), nn.Sequential()
        if self.is_2d and spatial_dims == 3 and design.volume != "slices":
            self.adapter.append(BScansAsChannels((design.image_size or [32])[0]))
        if parts.side:
            self.adapter.append(PadTo(parts.side))
        if self.is_2d and design.preprocess == "colour":
            self.adapter.append(Standardise((3, 1, 1), *parts.colours))
        self.backbone = parts.network
        if self.is_2d:
            self.backbone.to(memory_format=torch.channels_last)
            if pretrained and freeze_early:
                freeze_early_layers(self.backbone)
        if self.is_2d and design.volume == "slices":
            self.adapter, self.backbone, self.is_2d = nn.Sequential(), PooledBScans(self.adapter, self.backbone), False
            parts = replace(parts, head=zero_head(2 * parts.head.in_features))
        self.width = parts.head.in_features
        self.standardise = Standardise((self.width,)) if design.frozen else nn.Identity()
        self.hidden = nn.Sequential(*([nn.Linear(self.width, design.hidden), nn.ReLU()] if design.hidden else []))
        fits = not design.hidden and design.outputs == 1
        self.head = parts.head if fits else zero_head(design.hidden or self.width, design.outputs)

    def take_as_white(self, level: float) -> None:
        """For images whose values end at this level, and not at 1. It is stored with the weights."""
        for layer in self.adapter:
            if isinstance(layer, Standardise):
                layer.centre.mul_(level)
                layer.scale.mul_(level)

    def encode(self, image: Tensor) -> Tensor:
        image = self.adapter(image)
        if self.is_2d:
            image = image.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
        return self.backbone(image).flatten(1)

    def head_input(self, encoded: Tensor) -> Tensor:
        """All that lies between the backbone and the head. An ensemble on a frozen backbone calls it too."""
        return self.hidden(self.standardise(encoded))

    def forward(self, image: Tensor) -> Tensor:
        views = 1 if self.training else self.views
        features = self.head_input(self.encode(image))
        # A lesion is smaller than the network's stride, so each rotation of the image sees it a little differently.
        for view in range(1, views):
            turned = image.rot90(view * 4 // views, [2, 3])
            features = features + self.head_input(self.encode(turned))
        return self.calibrated(self.head(features / views))
