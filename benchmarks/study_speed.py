"""A study's run with two loader workers, against the same run alone. The images are synthetic."""

import json
import tempfile
from pathlib import Path

import fire
import yaml

from benchmarks.harness import BUNDLE_RUN, measure, train_config, write_images


def main(images=256, epochs=8):
    """The times are the runs' own, from their first step to their last validation."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        settings = {"manifest": str(write_images(root / "images", (64, 64), images, 16)), "pretrained": False}
        settings |= {"image_size": 64, "epochs": epochs, "num_workers": 2, "views": 1, "report": False}
        study = {"settings": settings, "backbones": ["resnet10t"], "methods": ["fas"], "attributes": ["group"]}
        (root / "study.yaml").write_text(yaml.safe_dump(study | {"seeds": [0], "replicates": 50, "umap": False}))
        flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
        flags += ["--backbone", "resnet10t", "--attribute", "group", "--output_dir", root / "alone"]
        measure(*BUNDLE_RUN, train_config("fundus_resnet_fas"), *flags)
        measure("fas_monai", "study", root / "study.yaml", "--out", root / "study")
        records = root / "alone" / "run.json", *root.glob("study/runs/*/run.json")
        alone, within = (json.loads(path.read_text())["costs"]["training_seconds"] for path in records)
    print(f"The run takes {alone:.1f} s alone and {within:.1f} s in a study: {within / alone:.2f} times as long.")


if __name__ == "__main__":
    fire.Fire(main)
