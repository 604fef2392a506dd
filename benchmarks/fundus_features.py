"""Frozen features of fundus photographs.

DINOv2-small gives its class token, and the mean and maximum of its patches. ResNet18 gives the mean of its last map.
"""

from functools import cache
from pathlib import Path

import numpy as np
import timm
import torch
from tqdm import tqdm

from fas_monai.core.files import digest, replacing
from fas_monai.images.transforms import LoadImageFiled, PrepareRetinad
from fas_monai.networks.backbones import IMAGENET_COLOURS

SHARD, BATCH = 128, 16
SIDES = {"dinov2": 224, "resnet18": 96}


@cache
def network(backbone):
    if backbone == "resnet18":
        return timm.create_model("resnet18", pretrained=True).eval()
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small").eval()


def load(path, side):
    return PrepareRetinad("image", (side, side), "colour")(LoadImageFiled("image", 2)({"image": path}))["image"]


@torch.no_grad()
def encode(paths, backbone):
    mean, deviation = torch.tensor(IMAGENET_COLOURS).view(2, 3, 1, 1)
    images = (torch.stack([load(path, SIDES[backbone]) for path in paths]) - mean) / deviation
    if backbone == "resnet18":
        return network(backbone).forward_features(images).mean(dim=(2, 3)).numpy()
    tokens = network(backbone)(pixel_values=images).last_hidden_state
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1), tokens[:, 1:].amax(dim=1)], dim=1).numpy()


def features(root, images, cache_dir, backbone="dinov2"):
    """A row for each of `images`, which lie under `root`. The cache grows by shards, so a stopped call goes on."""
    folder, known = Path(cache_dir, backbone), {}
    for path in folder.glob("[!.]*.npz"):
        with np.load(path) as shard:
            known |= zip(shard["images"].tolist(), shard["features"], strict=True)
    lacking = [image for image in dict.fromkeys(images) if image not in known]
    for start in tqdm(range(0, len(lacking), SHARD), desc="Computing features", disable=not lacking):
        names = lacking[start : start + SHARD]
        paths = [Path(root, name) for name in names]
        rows = np.concatenate([encode(paths[i : i + BATCH], backbone) for i in range(0, len(paths), BATCH)])
        with replacing(folder / f"{digest(names)[:32]}.npz") as scratch:
            np.savez(scratch, images=names, features=rows)
        known |= zip(names, rows, strict=True)
    return np.stack([known[image] for image in images])
