"""`fas-monai deploy` against `inference.json`, as whole commands on the same synthetic DICOM files."""

import tempfile
from pathlib import Path

import fire
import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import BUNDLE_RUN, measure
from fas_monai.core.shipped import shipped_bundle
from fas_monai.images.kinds import kind_named
from fas_monai.images.phantoms import write_phantoms
from tests.dicom_files import ophthalmic, save


def main(images=1000):
    """The model is a ResNet18 at 320 pixels with one view. The pictures are in colour, of 512 pixels."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        rows = pd.read_csv(write_phantoms(root, kind_named("fundus")))
        rows.groupby(["split", "label"]).head(4).to_csv(root / "few.csv", index=False)
        flags = ["--manifest", root / "few.csv", "--method", "plain", "--pretrained", "false", "--epochs", 1]
        train = shipped_bundle("fundus_resnet_fas") / "configs" / "train.json"
        measure(*BUNDLE_RUN, train, *flags, "--views", 1, "--output_dir", root / "run")
        measure("fas_monai", "export", root / "run", "--out", root / "model", "--finding", "synthetic lesions")
        for i in range(images):
            picture = Image.fromarray(np.load(root / rows["image"][i % len(rows)])).resize((512, 512))
            save(ophthalmic(np.asarray(picture)), root / "in" / ("tenth" if i < images // 10 else "rest") / f"IM{i}")
        deploy, inference = ("fas_monai", "deploy", root / "model"), root / "model" / "configs" / "inference.json"
        timed = {
            "deploy, a tenth": measure(*deploy, "--input", root / "in" / "tenth", "--out", root / "tenth"),
            "deploy": measure(*deploy, "--input", root / "in", "--out", root / "out"),
            "inference": measure(*BUNDLE_RUN, inference, "--dataset_dir", root / "in", "--predictions", root / "p.csv"),
        }
        ours, theirs = (pd.read_csv(root / path)["probability"] for path in ("out/results.csv", "p.csv"))
        reports = len(list((root / "out").glob("*.dcm")))
    print(pd.DataFrame(timed).T.round(2))
    print(f"{reports} reports. The probabilities differ by at most {np.abs(ours - theirs).max():.1e}.")
    print(
        f"deploy has {timed['inference']['seconds'] / timed['deploy']['seconds']:.0%} of the speed of inference.json."
    )


if __name__ == "__main__":
    fire.Fire(main)
