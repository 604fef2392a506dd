"""Frozen DINOv2-small features of fundus photographs: the class token, and the mean and maximum of the patches."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from fas_monai.core.files import digest, replacing
from fas_monai.images.transforms import LoadImageFiled, PrepareRetinad
from fas_monai.networks.backbones import IMAGENET_COLOURS

SHARD, BATCH = 128, 16


@cache
def backbone():
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small").eval()


def load(path, red_free):
    image = LoadImageFiled("image", 2)({"image": path})["image"]
    return PrepareRetinad("image", (224, 224), "colour")({"image": image[1:2] if red_free else image})["image"]


@torch.no_grad()
def encode(paths, red_free):
    mean, deviation = torch.tensor(IMAGENET_COLOURS).view(2, 3, 1, 1)
    images = (torch.stack([load(path, red_free) for path in paths]) - mean) / deviation
    tokens = backbone()(pixel_values=images).last_hidden_state
    return torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1), tokens[:, 1:].amax(dim=1)], dim=1).numpy()


def features(root, images, cache_dir, red_free=False):
    """A row for each of `images`, which lie under `root`. The cache grows by shards, so a stopped call goes on."""
    folder, known = Path(cache_dir, "red_free" if red_free else "colour"), {}
    for path in folder.glob("[!.]*.npz"):
        with np.load(path) as shard:
            known |= zip(shard["images"].tolist(), shard["features"], strict=True)
    lacking = [image for image in dict.fromkeys(images) if image not in known]
    for start in tqdm(range(0, len(lacking), SHARD), desc="Computing features", disable=not lacking):
        names = lacking[start : start + SHARD]
        paths = [Path(root, name) for name in names]
        rows = np.concatenate([encode(paths[i : i + BATCH], red_free) for i in range(0, len(paths), BATCH)])
        with replacing(folder / f"{digest(names)[:32]}.npz") as scratch:
            np.savez(scratch, images=names, features=rows)
        known |= zip(names, rows, strict=True)
    return np.stack([known[image] for image in images])
