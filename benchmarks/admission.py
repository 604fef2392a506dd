"""What a model withholds of other kinds of image, of real photographs and of spoiled ones."""

from collections import Counter
from itertools import islice
from pathlib import Path

import fire
import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.spoiled_images import FAULTS
from fas_monai.images.admission import OTHER_KIND, Verdict
from fas_monai.images.kinds import kind_named
from fas_monai.runs import TrainedModel
from fas_monai.runs.predictor import Reading


def _sample(data, count):
    """Photographs of the test split, in equal shares from the three sites, as uint8."""
    rows = pd.read_csv(Path(data, "sites.csv")).query("split == 'test'").sample(frac=1, random_state=0)
    names = rows.assign(turn=rows.groupby("site").cumcount()).sort_values("turn", kind="stable")["image"]
    return (np.asarray(Image.open(Path(data, name)).convert("RGB")) for name in names[:count])


def _examined(pixels):
    return kind_named("fundus").examine(np.ascontiguousarray(np.moveaxis(pixels, -1, 0)).astype(np.float32) / 255)


def _result(predictor, pixels):
    signs, image, retina = _examined(pixels)
    verdict = predictor.read.admission.judge(signs)
    return predictor.score([Reading(verdict, None if verdict.reason else predictor.read.preparation(image, retina))])[0]


def _admitted(predictor, data, count):
    found = (pixels for pixels in _sample(data, 2 * count) if _result(predictor, pixels).verdict.status == "ok")
    return list(islice(found, count))


def _scored(predictor, data, rows):
    """The rows with each image's status, and with its distance even if a test without the network withholds it."""
    reader, verdicts = predictor.read, []

    def read(name):
        verdict, image, found, *_ = reader(Path(data, name))
        verdicts.append(verdict)
        if image is None and found.pixels is not None:
            image = reader.preparation(found.pixels, found.retina)
        return Reading(Verdict() if image is not None else verdict, image)

    predictor.read = read
    results, detector = predictor.predict(rows["image"].tolist()), predictor.outliers
    verdicts = [first if first.reason else result.verdict for first, result in zip(verdicts, results, strict=True)]
    return rows.assign(
        reason=[verdict.reason for verdict in verdicts],
        refused=[verdict.status == "refused" for verdict in verdicts],
        ungradable=[verdict.status == "ungradable" for verdict in verdicts],
        scored=[verdict.status == "ok" for verdict in verdicts],
        beyond_limit=[result.verdict == OTHER_KIND for result in results],
        distance=[np.nan if result.early is None else detector.distances(result.early[None])[0] for result in results],
    )


def _summary(rows, by):
    groups = rows.groupby(by, observed=True)
    counts = groups[["refused", "ungradable", "scored", "beyond_limit"]].sum()
    distances = groups["distance"].agg(["min", "median", "max"]).astype(float).round(2)
    print(pd.concat([groups.size().rename("images"), counts, distances], axis=1).to_string(), end="\n\n")


def kinds(run, data, count=300, split="test", out=None):
    """`count` images of each fundus site, of dermoscopy and of B-scans, and all of grade 4. `out` gets their rows."""
    predictor = TrainedModel(run).predictor()

    def rows_of(manifest):
        return pd.read_csv(Path(data, manifest)).query(f"split == '{split}'").sample(frac=1, random_state=0)

    fundus = rows_of("sites.csv")
    parts = [fundus.groupby("site").head(count), fundus.query("grade == 4").assign(site="grade 4")]
    for name, folder in (("dermoscopy", "ham10000"), ("B-scans", "bscans")):
        rows = rows_of(f"{folder}/manifest.csv")[:count]
        parts.append(pd.DataFrame({"image": f"{folder}/" + rows["image"], "site": name}))
    rows = _scored(predictor, data, pd.concat(parts, ignore_index=True))
    print(f"The limit is {predictor.outliers.limit:.2f}." if predictor.outliers else "The model has no detector.")
    _summary(rows, "site")
    if out:
        rows.to_csv(out, index=False)


def ungradable(run, data, split="test"):
    """The split's ungradable photographs by site, quality, age and grade. It makes no pass through the network."""
    rows, admission = pd.read_csv(Path(data, "sites.csv")).query(f"split == '{split}'"), TrainedModel(run).admission
    rows["ungradable"] = [admission.read([Path(data, name)])[0].status == "ungradable" for name in rows["image"]]
    quality = pd.read_csv(Path(data, "deepdrid", "manifest.csv"))
    rows["quality"] = rows["image"].map(dict(zip("deepdrid/" + quality["image"], quality["quality"], strict=True)))
    rows["age"] = pd.cut(rows["age"], [2, 50, 65, 200], right=False)  # ODIR-5K's age of 1 is a placeholder.
    for by in ("site", "quality", "age", "grade"):
        print(rows.groupby(by, observed=True)["ungradable"].agg(["size", "sum", "mean"]).round(3), end="\n\n")


def spoiled(run, data, count=100):
    """The statuses of admitted photographs once they are spoiled."""
    predictor = TrainedModel(run).predictor()
    photographs = _admitted(predictor, data, count)
    for name, spoil in FAULTS.items():
        print(name, dict(Counter(_result(predictor, spoil(pixels)).verdict.status for pixels in photographs)))


if __name__ == "__main__":
    fire.Fire({function.__name__: function for function in (kinds, ungradable, spoiled)})
