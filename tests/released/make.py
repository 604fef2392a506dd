"""Stores what this checkout writes, for every later release to open: python -m tests.released.make

The ResNet18 starts from weights that are zero outside four channels of each layer. They stay zero in training, so
the archive is small. The pictures are synthetic phantoms.
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import timm
import torch
from monai.bundle import run

from fas_monai.cli import main
from fas_monai.images.kinds import kind_named
from fas_monai.images.phantoms import write_phantoms
from fas_monai.runs.migrations.records import FORMAT_VERSION

FLAGS = {"attribute": "group", "image_size": 32, "epochs": 2, "replicates": 50, "amp": False, "device": "cpu"}
FLAGS |= {"batch_size": 3, "learning_rate": 0.03, "finding": "synthetic stripes"}
ROOT = "<root>"


def thin_weights(path):
    torch.manual_seed(0)
    weights = timm.create_model("resnet18", zero_init_last=False).state_dict()
    for name, tensor in weights.items():
        if name.endswith(("weight", "bias")):
            tensor[4:] = 0
            if tensor.ndim > 1:
                tensor[:, 4:] = 0
    torch.save(weights, path)


def write_release(root):
    rows = pd.read_csv(write_phantoms(root / "all", kind_named("fundus"))).groupby(["split", "group", "label"]).head(10)
    for row in rows.itertuples():
        pixels = np.load(root / "all" / row.image)
        pixels[::4] >>= 3 * row.label  # So thin a network needs a plain sign: stripes.
        np.save(root / row.image, pixels)
    rows.to_csv(root / "manifest.csv", index=False)
    thin_weights(root / "start.pt")
    main(["bundle", "fundus_resnet_fas", "--out", str(root / "bundle")])
    flags = FLAGS | {"manifest": str(root / "manifest.csv"), "weights": str(root / "start.pt")}
    flags["config_file"] = str(root / "bundle" / "configs" / "train.json")
    flags["fas_excess"] = False  # So few images show no excess loss, and would store a beta of zero.
    run(output_dir=str(root / "run"), **flags)
    main(["export", str(root / "run"), "--out", str(root / "export")])
    with patch("fas_monai.training.epochs.write_history", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        run(output_dir=str(root / "unfinished"), **flags)
    for folder in ("all", "run/tensorboard", "unfinished/cache", "export/app"):
        shutil.rmtree(root / folder)
    for path in root.glob("*/run.json"):
        path.write_text(path.read_text().replace(json.dumps(str(root))[1:-1], ROOT))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_release(Path(name).resolve())
        with tarfile.open(Path(__file__).with_name(f"format{FORMAT_VERSION}.tar.xz"), "w:xz", preset=1) as archive:
            archive.add(name, ".")
