"""What admission withholds of real and of spoiled images, what a surround does to a score, and what it costs."""

from pathlib import Path

import fire
import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image

from benchmarks.harness import seconds
from benchmarks.spoiled_images import FAULTS, SURROUNDS
from fas_monai.admission import examine
from fas_monai.admission.examination import examine_pixels
from fas_monai.data.decode import decode
from fas_monai.runs import TrainedModel
from fas_monai.transforms import Preparation


def _sample(data, count):
    """Photographs of the test split, in equal shares from the three sites, as uint8."""
    rows = pd.read_csv(Path(data, "sites.csv")).query("split == 'test'").sample(frac=1, random_state=0)
    names = rows.assign(turn=rows.groupby("site").cumcount()).sort_values("turn", kind="stable")["image"]
    return (np.asarray(Image.open(Path(data, name)).convert("RGB")) for name in names[:count])


def _examined(pixels):
    return examine_pixels(np.ascontiguousarray(np.moveaxis(pixels, -1, 0)).astype(np.float32) / 255)


def _admitted(admission, data, count):
    found = (pixels for pixels in _sample(data, 2 * count) if admission.judge(_examined(pixels).signs).status == "ok")
    return [pixels for pixels, _ in zip(found, range(count), strict=False)]


def withheld(run, data, out=None):
    """The share of each site's photographs without a result. `out` gets each one's status."""
    admission, rows = TrainedModel(run).admission, pd.read_csv(Path(data, "sites.csv"))
    signs = [examine([Path(data, name)], 2).signs for name in rows["image"]]
    rows = rows.assign(status=[str(admission.judge(own)) for own in signs], reframed=[own.reframed for own in signs])
    quality = pd.read_csv(Path(data, "deepdrid", "manifest.csv"))
    rows["quality"] = rows["image"].map(dict(zip("deepdrid/" + quality["image"], quality["quality"], strict=True)))
    rows["age"] = pd.cut(rows["age"], [1, 50, 65, 200], right=False)
    for by in (["site"], ["site", "split"], ["quality"], ["age"], ["site", "grade"]):
        print((rows["status"] != "ok").groupby([rows[name] for name in by]).agg(["size", "sum", "mean"]).round(3))
    print(f"{rows['reframed'].sum()} are cropped otherwise than by their brightness.")
    if out:
        rows.to_csv(out, index=False)


def spoiled(run, data, count=100):
    """The statuses of admitted photographs once they are spoiled."""
    admission = TrainedModel(run).admission
    photographs = _admitted(admission, data, count)
    for name, spoil in FAULTS.items():
        statuses = pd.Series([admission.judge(_examined(spoil(pixels)).signs).status for pixels in photographs])
        print(name, statuses.value_counts(normalize=True).to_dict())


def surrounds(run, data, count=100):
    """How far each surround moves the probability of admitted photographs."""
    trained = TrainedModel(run)
    network, prepare = trained.predictor().network, Preparation(trained.preprocessing)

    def probability(pixels):
        signs, image, retina = _examined(pixels)
        if trained.admission.judge(signs).status != "ok":
            return np.nan
        with torch.no_grad():
            return network(prepare(image, retina).float()[None]).sigmoid().item()

    photographs = _admitted(trained.admission, data, count)
    bare = np.array(list(map(probability, photographs)))
    print(f"The bare probabilities have a standard deviation of {bare.std():.3f}.")
    for name, surround in SURROUNDS.items():
        moved = np.abs([probability(surround(pixels)) for pixels in photographs] - bare)
        counts = f"{(moved <= 0.02).sum()} within 0.02, {np.isnan(moved).sum()} withheld, {(moved > 0.02).sum()} beyond"
        print(f"{name}: {counts}, at most {np.nanmax(moved):.3f}")


def speed(run, data, count=60):
    """Admission of a decoded photograph of 320 pixels, against one pass of a ResNet18, turn by turn on one thread."""
    torch.set_num_threads(1)
    admission, network = TrainedModel(run).admission, timm.create_model("resnet18").eval()
    times = []
    for name in pd.read_csv(Path(data, "odir5k", "manifest.csv"))["image"][:count]:
        image = decode(Path(data, "odir5k", name), 2)
        with torch.no_grad():
            steps = (
                lambda x=image: admission.judge(examine_pixels(x).signs),
                lambda x=image: network(torch.tensor(x)[None]),
            )
            times.append([seconds(step) for step in steps])
    ours, theirs = np.median(times, axis=0)
    print(f"Admission takes {1e3 * ours:.1f} ms, and ResNet18 {1e3 * theirs:.1f} ms: a ratio of {ours / theirs:.2f}.")


if __name__ == "__main__":
    fire.Fire({function.__name__: function for function in (withheld, spoiled, surrounds, speed)})
