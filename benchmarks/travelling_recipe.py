"""Whether more augmentation or weight averaging helps at sites that the model never saw. See docs/results.md."""

import json
import shutil
from pathlib import Path

import fire
import pandas as pd
from ignite.engine import Events
from monai.bundle import run
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.harness import train_config
from fas_monai import compare_predictions
from fas_monai.core.tensors import load_tensors, save_tensors
from fas_monai.runs.folder import RunFolder

TRAIN = train_config("fundus_resnet_fas")
FLAGS = {"task": "grades", "label_column": "grade", "positive": "2,3,4", "method": "plain", "views": 1}
ZOOM = {"min_zoom": 0.85, "max_zoom": 1.15, "mode": "bilinear", "padding_mode": "constant"}
CAMERA = {
    "RandZoomd": {"prob": 0.8, **ZOOM},
    "RandGaussianSmoothd": {"prob": 0.3, "sigma_x": [0.3, 1.0], "sigma_y": [0.3, 1.0]},
    "RandBiasFieldd": {"prob": 0.5, "degree": 2, "coeff_range": [-0.2, 0.2]},
    "RandScaleIntensityd": {"prob": 0.8, "factors": 0.4, "channel_wise": True},
}


class Averaging:
    """A handler that stores a moving average of the weights and batch statistics. It forgets in a sixth of the run."""

    def __init__(self, path):
        self.path = Path(path)

    def attach(self, trainer):
        trainer.add_event_handler(Events.STARTED, self.start)

    def start(self, trainer):
        decay = 1 - 6 / (trainer.state.max_epochs * len(trainer.data_loader))
        average = AveragedModel(trainer.network, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: average.update_parameters(trainer.network))
        trainer.add_event_handler(Events.COMPLETED, lambda: save_tensors(average.module.state_dict(), self.path))


def write_manifest(data, site, path):
    """The other sites' validation rows take the place of a test split, and no real test row is used."""
    rows = pd.read_csv(data / "sites.csv")[["image", "grade", "patient", "eye", "site", "split"]]
    inside, outside = rows.query("site == @site and split != 'test'"), rows.query("site != @site and split == 'val'")
    pd.concat([inside, outside.assign(split="test")]).to_csv(path, index=False)


def train_and_average(folder, flags):
    """Trains, and scores the average of the same run's weights, in `NAME_averaged_eval`."""
    average, copy = folder.with_suffix(".pt"), folder.with_name(f"{folder.name}_averaged")
    shipped = json.loads(TRAIN.read_text(encoding="utf-8"))["train"]["handlers"]
    handlers = [*shipped, {"_target_": "benchmarks.travelling_recipe.Averaging", "path": str(average)}]
    if not average.exists():  # The average is not in a checkpoint, so an unfinished run starts again.
        run(config_file=str(TRAIN), output_dir=str(folder), overwrite=True, **flags, **{"train#handlers": handlers})
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    kept = {name: load_tensors(RunFolder(folder).model)[name] for name in ("calibration", "threshold")}
    save_tensors(load_tensors(average) | kept, RunFolder(copy).model)
    run(config_file=str(TRAIN.with_name("evaluate.json")), output_dir=str(copy), attribute="site", replicates=200)
    return folder / "predictions.csv", copy.with_name(f"{copy.name}_eval") / "predictions.csv"


def main(data, out, site="deepdrid", image_size=224, epochs=6, seed=0):
    """Print each recipe's AUC at each outside site, and its difference from the shipped recipe's.

    Args:
        data: the folder with sites.csv.
        out: a folder for the runs.
        site: the one to train on.
        image_size: the network's input.
        epochs: of each run. The last is kept.
        seed: of both runs.
    """
    data, out = Path(data).resolve(), Path(out).resolve()
    out.mkdir(parents=True, exist_ok=True)
    write_manifest(data, site, manifest := out / f"{site}.csv")
    flags = FLAGS | {"manifest": str(manifest), "dataset_dir": str(data), "cache_dir": str(out / "cache")}
    flags |= {"image_size": image_size, "epochs": epochs, "val_interval": epochs, "seed": seed, "report": False}
    camera = [{"_target_": name, "keys": "image", **options} for name, options in CAMERA.items()]
    shipped, files = json.loads(TRAIN.read_text(encoding="utf-8"))["augment"], {}
    for name, augment in {"shipped": shipped, "camera": camera + shipped}.items():
        folder = out / f"{name}_{site}_{image_size}_{epochs}_{seed}"
        files[name], files[f"{name}, averaged"] = train_and_average(folder, flags | {"augment": augment})
    first = files.pop("shipped")
    for name, file in files.items():
        columns = {"score": "probability", "label": "grade", "positive": [2, 3, 4], "groups": "site", "id": "image"}
        table = compare_predictions(first, file, **columns).table.query("metric == 'auc'")
        print(name, table[["group", "a", "b", "difference", "ci_low", "ci_high"]].round(3).to_string(), sep="\n")


if __name__ == "__main__":
    fire.Fire(main)
