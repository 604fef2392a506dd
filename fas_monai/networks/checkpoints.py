"""A backbone's weights from a checkpoint as it was published."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Colours = tuple[Sequence[float], Sequence[float]]

_WRAPPERS = ("teacher", "state_dict_ema", "model_ema", "state_dict", "model")
_PRETRAINING_ONLY = ("decoder", "dino_head", "ibot_head")


class Checkpoint(NamedTuple):
    """`colours` are the mean and the deviation that the weights expect, where the file tells."""

    weights: dict[str, Tensor]
    colours: Colours | None


def _stated_colours(path: Path) -> Colours | None:
    """A model of timm's hub has its normalisation in the config beside it."""
    config = path.with_name("config.json")
    stated = json.loads(config.read_text(encoding="utf-8")).get("pretrained_cfg", {}) if config.is_file() else {}
    return (stated["mean"], stated["std"]) if "mean" in stated and "std" in stated else None


def read_checkpoint(path: Path) -> Checkpoint:
    """The encoder's tensors, without what masked or self-distilled pretraining keeps around them."""
    with torch.serialization.safe_globals([argparse.Namespace]):  # Training scripts store their flags so.
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            stored: dict[str, Any] = load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
    wrapper = next((key for key in _WRAPPERS if isinstance(stored.get(key), dict)), None)
    weights = {name.removeprefix("module."): value for name, value in (stored[wrapper] if wrapper else stored).items()}
    # MAE and DINOv2, and so RETFound, take ImageNet's colours, where timm's default ViT takes 0.5.
    self_supervised = wrapper in ("teacher", "model") or any("mask_token" in name for name in weights)
    for prefix in ("teacher.backbone.", "backbone."):
        if inner := {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}:
            weights = inner
            break
    # DINOv2 trains its blocks in chunks, and numbers them through.
    weights = {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name): value for name, value in weights.items()}
    if "register_tokens" not in weights and "blocks.0.mlp.w12.weight" not in weights:
        weights.pop("mask_token", None)  # timm knows by it that those need renaming.
    weights = {name: value for name, value in weights.items() if not name.startswith(_PRETRAINING_ONLY)}
    return Checkpoint(weights, _stated_colours(path) or (IMAGENET_COLOURS if self_supervised else None))


def check_loaded(network: nn.Module, stored: dict[str, Tensor]) -> None:
    """timm renames what it loads, and passes over the rest in silence, so look for the values."""

    def mark(tensor: Tensor) -> tuple[int, float]:
        return tensor.numel(), float(tensor.detach().float().max())

    marks = {mark(tensor) for tensor in stored.values() if isinstance(tensor, Tensor) and tensor.numel()}
    sizes = [(weight.numel(), mark(weight) in marks) for weight in network.parameters() if weight.ndim > 1]
    if (share := sum(size for size, found in sizes if found) / sum(size for size, _ in sizes)) < 0.9:
        raise ValueError(f"the file holds only {share:.0%} of this network's weights")
    # A network without DINOv2's layer scales would take all else, and compute something different.
    scales = [any(name.endswith("ls1.gamma") for name in names) for names in (stored, network.state_dict())]
    if scales == [True, False]:
        raise ValueError("the file has layer scales, as DINOv2 does, and this network has none")
