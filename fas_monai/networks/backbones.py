"""Networks with one output: timm's in 2D and MONAI's in 3D."""

from collections.abc import Callable
from pathlib import Path

import torch
from monai.networks import nets
from torch import Tensor, nn

from fas_monai.errors import InputError, listing, nearest

_VOLUME_NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "densenet121": lambda: nets.DenseNet121(spatial_dims=3, in_channels=1, out_channels=1),
    # MONAI's default stride of 1 in the first convolution costs eight times as much in 3D.
    "resnet18": lambda: nets.resnet18(spatial_dims=3, n_input_channels=1, num_classes=1, conv1_t_stride=2),
}
_FAMILIES = ("resnet", "densenet", "efficientnet")


class _MeanAndMax(nn.Module):
    """timm's "catavgmax" pooling in a form that TorchScript compiles, as `ckpt_export` needs."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features.mean(dim=[2, 3]), features.amax(dim=[2, 3])], dim=1)


def volume_backbone(name: str) -> nn.Module:
    if name not in _VOLUME_NETWORKS:
        raise InputError(f"--backbone is {name!r}, and the 3D networks are {listing(_VOLUME_NETWORKS)}.")
    return _VOLUME_NETWORKS[name]()


def picture_backbone(name: str, pretrained: bool, weights: Path | None) -> nn.Module:
    import timm

    known = [model for model in timm.list_models() if model.startswith(_FAMILIES)]
    if name.partition(".")[0] not in known:
        raise InputError(
            f"--backbone is {name!r}, not a ResNet, DenseNet or EfficientNet of timm.{nearest(name, known)}"
        )
    if weights is not None and not weights.is_file():
        raise InputError(f"There is no file {weights}. To train without ImageNet weights, pass --pretrained false.")
    try:
        # A lesion covers a few pixels: the maximum finds it where the average drowns it.
        network = timm.create_model(
            name,
            pretrained=pretrained,
            pretrained_cfg_overlay={"file": str(weights)} if weights else None,
            num_classes=1,
            global_pool="catavgmax",
        )
    except Exception as error:  # The hub client, safetensors and torch each have their own types.
        if not pretrained:
            raise
        raise InputError(
            f"The ImageNet weights of {name} could not be loaded from {weights or 'the Hugging Face hub'} "
            f"({type(error).__name__}: {' '.join(str(error).split())[:160]}). "
            "Pass --weights FILE with a local copy, or --pretrained false to train without them."
        ) from error
    network.global_pool = _MeanAndMax()
    nn.init.zeros_(network.get_classifier().weight)  # type: ignore[operator]
    return network


def freeze_early_layers(network: nn.Module) -> None:
    """Fix the weights of a timm network up to stride 4. They find edges, and are the costliest to train."""
    stages: list[dict] = network.feature_info  # type: ignore[assignment]
    last = [stage["module"] for stage in stages if stage["reduction"] <= 4][-1]
    names = [name for name, _ in network.named_parameters()]
    count = max(i for i, name in enumerate(names) if name.startswith(f"{last}.")) + 1
    for parameter in list(network.parameters())[:count]:
        parameter.requires_grad_(False)
