"""Vision models of `transformers` as backbones. No code of a model's repository is ever run."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fas_monai.core.errors import InputError, listing
from fas_monai.networks.backbones import Backbone, loading_weights, zero_head
from fas_monai.networks.checkpoints import IMAGENET_COLOURS


class _Pooled(nn.Module):
    """The mean token beside the class token, or the mean and the maximum of a convolutional network's map."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in model.state_dict())
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, image: Tensor) -> Tensor:
        states = self.model(pixel_values=image, **self.options).last_hidden_state
        if states.ndim == 4:
            return torch.cat([states.mean(dim=[2, 3]), states.amax(dim=[2, 3])], dim=1)
        return torch.cat([states[:, 0], states[:, 1:].mean(dim=1)], dim=1) if self.has_class_token else states.mean(1)


def _trained_model(source: str, config: Any) -> Any:
    from transformers import AutoModel

    model, found = AutoModel.from_pretrained(
        source, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    if missing := [name for name in found["missing_keys"] if "pooler" not in name]:
        raise ValueError(f"they lack {listing(missing, most=3)}")
    return model


def _colours(source: str) -> Any:
    from transformers.utils import cached_file

    stated: dict[str, Any] = {}
    for name in ("preprocessor_config.json", "processor_config.json"):  # The second may hold the first.
        if path := cached_file(source, name, _raise_exceptions_for_missing_entries=False):
            content = json.loads(Path(path).read_text(encoding="utf-8"))
            stated |= content.get("image_processor", content)
    if stated.get("do_normalize") is False:
        return (0.0,), (1.0,)
    return stated.get("image_mean") or IMAGENET_COLOURS[0], stated.get("image_std") or IMAGENET_COLOURS[1]


def transformers_backbone(
    name: str, pretrained: bool, weights: Path | None, side: int | None, stored: dict[str, Any] | None
) -> Backbone:
    """`stored` is the model's config as an earlier call gave it. With that, no hub is needed."""
    from transformers import AutoConfig, AutoModel, logging

    logging.set_verbosity_error()  # It would list the classifier's weights as unused.
    if weights is not None and not weights.is_dir():
        raise InputError(f"--weights for {name} must be a folder with config.json and the weights, not {weights}.")
    source, colours = str(weights or name), IMAGENET_COLOURS
    with loading_weights(name, weights, "FOLDER"):
        if stored:
            config = AutoConfig.for_model(**stored)
        else:
            config, colours = AutoConfig.from_pretrained(source, trust_remote_code=False), _colours(source)
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # A masked autoencoder would hide patches at random.
        if pretrained:
            model = _trained_model(source, config)
        else:
            model = AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
    model = getattr(model, "vision_model", model)
    if "pixel_values" not in inspect.signature(model.forward).parameters:
        raise InputError(f"--backbone {name} is not a vision model.")
    network, side = _Pooled(model).eval(), side or 224
    try:
        with torch.no_grad():
            width = network(torch.zeros(1, 3, side, side)).shape[1]
    except (ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot take pictures of {side} pixels: change --image_size. ({error})") from error
    plain = {key: value for key, value in json.loads(config.to_json_string()).items() if key != "_name_or_path"}
    return Backbone(network.train(), zero_head(width), colours, side, plain)
