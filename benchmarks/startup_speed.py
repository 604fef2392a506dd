"""The CPU time that a run spends on new images before its first epoch: python benchmarks/startup_speed.py MANIFEST

It uses only the bundle's config, so it runs against any checkout that is first on PYTHONPATH.
"""

import tempfile
import time
from pathlib import Path

import fire
import pandas as pd
from monai.bundle import ConfigWorkflow

import fas_monai

CONFIG = Path(fas_monai.__file__).parents[1] / "bundles" / "fundus_resnet_fas" / "configs" / "train.json"


def main(manifest, rows=300, **flags):
    """Takes a sample of the manifest's `rows`. Other flags go to `fundus_resnet_fas`, and the imports are not timed."""
    with tempfile.TemporaryDirectory() as folder:
        pd.read_csv(manifest).sample(rows, random_state=0).to_csv(sample := Path(folder, "sample.csv"), index=False)
        paths = {"manifest": sample, "dataset_dir": Path(manifest).parent, "output_dir": Path(folder, "run")}
        flags |= {name: str(path) for name, path in paths.items()} | {"pretrained": False, "device": "cpu"}
        workflow = ConfigWorkflow(str(CONFIG), logging_file=False, workflow_type="train", **flags)
        workflow.initialize()
        start = time.process_time()
        cohort = workflow.parser.get_parsed_content("job").cohort
        seconds = time.process_time() - start
    print(f"{seconds:.2f} s of CPU time, {1000 * seconds / rows:.1f} ms an image. Fingerprint {cohort.fingerprint}")


if __name__ == "__main__":
    fire.Fire(main)
