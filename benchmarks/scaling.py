"""The time and memory of a whole training command at two sizes of data."""

import tempfile
from pathlib import Path

import fire
import pandas as pd

from benchmarks.harness import BUNDLE_RUN, measure, train_config, write_images


def main(images=250):
    """One epoch on synthetic pictures of 224 pixels. The network is tiny, so that it does not hide the rest."""
    flags = ["--attribute", "group", "--backbone", "test_resnet", "--pretrained", "false", "--image_size", 224]
    flags += ["--epochs", 1, "--views", 1, "--replicates", 200]
    rows = {}
    with tempfile.TemporaryDirectory() as root:
        for count in (16, images, 10 * images):
            manifest = write_images(Path(root, str(count)), (224, 224), count, max(count // 10, 4))
            places = ["--manifest", manifest, "--output_dir", manifest.parent / "run"]
            rows[count] = measure(*BUNDLE_RUN, train_config("fundus_resnet_fas"), *flags, *places)
    print(pd.DataFrame(rows).T.rename_axis("training images").round(2))


if __name__ == "__main__":
    fire.Fire(main)
