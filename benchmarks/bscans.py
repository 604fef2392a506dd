"""What a model of single B-scans withholds, and how the bundles tell B-scans from photographs."""

from pathlib import Path

import fire
import numpy as np
import pandas as pd

from fas_monai.images.admission.bscan import layering
from fas_monai.images.bscans import GRID, as_grey, find_tissue
from fas_monai.images.kinds import kind_named
from fas_monai.runs import TrainedModel
from fas_monai.runs.predictor import Reading

BSCAN = kind_named("bscan")


def _test_rows(data, manifest, count):
    rows = pd.read_csv(path := Path(data, manifest)).query("split == 'test'").sample(count, random_state=0)
    return [BSCAN.decode(path.parent / name) for name in rows["image"]]


def _spoiled(scan, rng):
    """The scan with each fault. What the fault removes is filled with the scan's own background."""
    _, level, tissue = find_tissue(scan)
    weights = np.square(level * tissue).sum(axis=1)
    centre = int(np.average(np.arange(GRID[0]), weights=weights) * len(scan) / GRID[0])
    noise, third = rng.choice(scan[scan <= np.median(scan)], scan.shape), scan.shape[1] // 3
    return {
        "no signal": noise,
        "two thirds without signal": np.hstack([scan[:, :third], noise[:, third:]]),
        "cut at its centre by the top": np.vstack([scan[centre:], noise[:centre]]),
        "cut at its centre by the bottom": np.vstack([noise[centre:], scan[:centre]]),
        "on its side": scan.T,
        "upside down": scan[::-1],
        "black on white": 1 - scan,
    }


def _status(predictor, pixels):
    pixels = np.ascontiguousarray(pixels)
    verdict = predictor.read.admission.judge(BSCAN.examine(pixels).measurements)
    image = None if verdict.reason else predictor.read.preparation(pixels)
    return predictor.score([Reading(verdict, image)])[0].verdict.status


def withheld(run, data, count=50):
    """The statuses of other kinds of image, of another device's B-scans, and of spoiled test scans."""
    predictor, rng = TrainedModel(run).predictor(), np.random.default_rng(0)
    sets = {"fundus": _test_rows(data, "sites.csv", count), "skin": _test_rows(data, "ham10000/manifest.csv", count)}
    for folder in sorted(path for path in Path(data, "oct_macula").iterdir() if path.is_dir()):
        sets[f"Spectralis, {folder.name}"] = list(map(BSCAN.decode, folder.glob("*.jpg")))
    for pixels in _test_rows(data, "bscans/manifest.csv", count):
        for fault, scan in _spoiled(as_grey(pixels), rng).items():
            sets.setdefault(fault, []).append(scan[None])
    for name, images in sets.items():
        print(name, pd.Series([_status(predictor, pixels) for pixels in images]).value_counts().to_dict(), flush=True)


def layers(data, count=100):
    """The quantiles of `layering` in each set."""
    for manifest in ("bscans/manifest.csv", "sites.csv", "ham10000/manifest.csv"):
        values = [layering(as_grey(pixels)) for pixels in _test_rows(data, manifest, count)]
        print(manifest, np.quantile(values, [0.05, 0.5, 0.95]).round(2))


if __name__ == "__main__":
    fire.Fire({"withheld": withheld, "layers": layers})
