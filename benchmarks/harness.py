"""What the speed benchmarks share: synthetic files, a bundle's own components, and a clock."""

import time
from functools import partial

import numpy as np
import pandas as pd
import torch
from monai.bundle import ConfigWorkflow
from PIL import Image

from fas_monai.core.shipped import shipped_bundle
from tests.retinas import retina


def train_config(bundle):
    return shipped_bundle(bundle) / "configs" / "train.json"


def write_images(folder, shape, train, held_out=4):
    """The manifest of synthetic JPEG pictures, or of .npz volumes if the shape has three numbers."""
    folder.mkdir(parents=True)
    rng, rows = np.random.default_rng(0), []
    for i, split in enumerate(["train"] * train + ["val", "test"] * held_out):
        if len(shape) == 3:
            layers = 100 + 80 * np.cos(np.linspace(0, 9, shape[1]))[:, None]
            volume = layers.astype(np.uint8) + rng.integers(0, 60, shape, np.uint8)
            np.savez(folder / (name := f"{i}.npz"), oct_bscans=volume)
        else:
            image = Image.fromarray(retina(i, min(shape[0], 256))).resize(shape)
            image.save(folder / (name := f"{i}.jpg"), quality=90)
        rows.append((name, i // 2 % 2, i, split, "ab"[i // 4 % 2]))
    pd.DataFrame(rows, columns=["image", "label", "patient", "split", "group"]).to_csv(folder / "m.csv", index=False)
    return folder / "m.csv"


def components(bundle, manifest, **flags):
    """A function from a key of the bundle's train.json to the object that it builds."""
    flags |= {"manifest": str(manifest), "attribute": "group", "output_dir": str(manifest.parent / bundle)}
    workflow = ConfigWorkflow(str(train_config(bundle)), logging_file=False, workflow_type="train", **flags)
    workflow.initialize()
    return workflow.parser.get_parsed_content


def seconds(work, device="cpu"):
    wait = partial(torch.cuda.synchronize, device) if torch.device(device).type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start
