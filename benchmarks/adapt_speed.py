"""The time of `adapt` on about 400 photographs, as a ratio to that of scoring them. See docs/adapt.md."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import fire
import pandas as pd

from fas_monai.runs import TrainedModel
from fas_monai.workflows.adapt.command import adapt_model
from fas_monai.workflows.adapt.options import AdaptOptions


def timed(work):
    """In the processor's seconds, so that other jobs on the machine do not count."""
    start = time.process_time()
    work()
    return time.process_time() - start


def main(data, run):
    """`data` is the folder with sites.csv, and `run` a model of grade 2 or more. DeepDRiD's test rows are the site."""
    data, run = Path(data).resolve(), Path(run).resolve()
    rows = pd.read_csv(data / "sites.csv").query("site == 'deepdrid' and split == 'test'")
    rows = rows[["image", "grade", "patient", "eye"]]
    scoring = timed(lambda: TrainedModel(run).predict([data / name for name in rows["image"]]))
    with TemporaryDirectory() as folder:
        rows.to_csv(manifest := Path(folder, "site.csv"), index=False)
        options = AdaptOptions(manifest=manifest, dataset_dir=data, attribute="eye", sensitivity=0.85, device="cpu")
        adapting = timed(lambda: adapt_model(run, Path(folder, "adapted"), options))
    print(f"{len(rows)} images: scoring {scoring:.1f} s, adapt {adapting:.1f} s, ratio {adapting / scoring:.2f}")


if __name__ == "__main__":
    fire.Fire(main)
