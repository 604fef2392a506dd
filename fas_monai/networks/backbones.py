"""Networks that turn an image into features: timm's in 2D and MONAI's in 3D."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from monai.networks import nets
from torch import Tensor, nn

from fas_monai.core.errors import InputError
from fas_monai.networks.checkpoints import IMAGENET_COLOURS, Colours, check_loaded, read_checkpoint
from fas_monai.networks.inflation import inflate

_MAX_POOLED = ("resnet", "densenet", "efficientnet")


@dataclass(frozen=True)
class Backbone:
    """`head` is a fresh layer from the features to one logit. `side` is set if only one size of picture fits."""

    network: nn.Module
    head: nn.Linear
    colours: Colours = IMAGENET_COLOURS
    side: int | None = None
    config: dict[str, Any] | None = None


class _MeanAndMax(nn.Module):
    """timm's "catavgmax" pooling in a form that TorchScript compiles, as `ckpt_export` needs."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features.mean(dim=[2, 3]), features.amax(dim=[2, 3])], dim=1)


def zero_head(width: int, outputs: int = 1) -> nn.Linear:
    """Random weights here would send noise into pretrained features."""
    head = nn.Linear(width, outputs)
    nn.init.zeros_(head.weight)
    return head


def _take_head(network: nn.Module, name: str) -> nn.Linear:
    old: Any = network.get_submodule(name)
    network.set_submodule(name, nn.Identity())
    head = nn.Linear(old.weight.numel(), 1)
    head.load_state_dict({"weight": old.weight.reshape(1, -1), "bias": old.bias})
    return head


def volume_backbone(name: str, pretrained: bool, weights: Path | None) -> Backbone:
    """`weights` are those of timm's 2D network of this name."""
    network: nn.Module
    if name == "densenet121":
        network, head = nets.DenseNet121(spatial_dims=3, in_channels=1, out_channels=1), "class_layers.out"
    else:
        # MONAI's default stride of 1 in the first convolution costs eight times as much in 3D.
        network, head = nets.resnet18(spatial_dims=3, n_input_channels=1, num_classes=1, conv1_t_stride=2), "fc"
    parts = Backbone(network, _take_head(network, head))
    if pretrained:
        inflate(timm_backbone(name, True, weights, None).network, network)
        nn.init.zeros_(parts.head.weight)
    return parts


@contextmanager
def loading_weights(name: str, source: Path | None, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client, safetensors and torch each have their own types.
        raise InputError(
            f"The pretrained weights of {name} could not be loaded from {source or 'the Hugging Face hub'} "
            f"({type(error).__name__}: {' '.join(str(error).split())[:160]}). "
            f"Pass --weights {kind} with a local copy, or --pretrained false to train without them."
        ) from error


def timm_backbone(name: str, pretrained: bool, weights: Path | None, side: int | None) -> Backbone:
    import timm

    if weights is not None and not weights.is_file():
        raise InputError(f"There is no file {weights}. To train without ImageNet weights, pass --pretrained false.")
    try:
        defaults = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"--backbone is {name!r}: {error}") from error
    # A lesion covers a few pixels: the maximum finds it where the average drowns it.
    max_pooled = name.startswith(_MAX_POOLED)
    options: dict[str, Any] = {"num_classes": 1, "global_pool": "catavgmax"} if max_pooled else {"num_classes": 0}
    if not defaults.fixed_input_size:
        side = None
    elif (side := side or defaults.input_size[1]) != defaults.input_size[1]:
        options["img_size"] = side
        try:
            with torch.device("meta"):
                timm.create_model(name, **options)
        except (TypeError, AssertionError) as error:
            raise InputError(f"{name} needs --image_size {defaults.input_size[1]}.") from error
    network: Any
    colours: Colours = defaults.mean, defaults.std
    if pretrained:
        with loading_weights(name, weights, "FILE"):
            stored = read_checkpoint(weights) if weights else None
            overlay = {"state_dict": dict(stored.weights), "custom_load": False} if stored else None
            network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
            if stored:
                check_loaded(network, stored.weights)
                # A name with a tag, such as .mae, says which weights these are.
                colours = stored.colours if stored.colours and "." not in name else colours
    else:
        network = timm.create_model(name, **options)
    if not max_pooled:
        return Backbone(network, zero_head(getattr(network, "head_hidden_size", network.num_features)), colours, side)
    network.global_pool = _MeanAndMax()
    head_name = next(key for key, module in network.named_modules() if module is network.get_classifier())
    head = _take_head(network, head_name)
    nn.init.zeros_(head.weight)
    return Backbone(network, head, colours, side)


def freeze_early_layers(network: nn.Module) -> None:
    """Fix the weights of a timm network up to stride 4. They find edges, and are the costliest to train."""
    early = [stage["module"] for stage in getattr(network, "feature_info", []) if stage["reduction"] <= 4]
    modules = dict(network.named_modules())
    within = [i for i, name in enumerate(modules) if early and f"{name}.".startswith(f"{early[-1]}.")]
    for module in list(modules.values())[1 : max(within, default=0) + 1]:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
