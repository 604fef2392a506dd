"""Plants a gap in real photographs, for a random tenth of the patients: python -m benchmarks.planted_gaps --help."""

from pathlib import Path

import fire
import numpy as np
import pandas as pd
from PIL import Image
from tqdm import tqdm

MINORITY = 0.1


def look(gap, group, label, draw):
    """How a patient's pictures look under a group's rule. `draw` is the patient's own number from 0 to 1."""
    if gap == "scarce":
        return "inverted" if group == "minority" else "colour"
    red_free = 0.5 if group == "minority" else 0.9 if label else 0.1
    return "red_free" if draw < red_free else "colour"


def planted_rows(rows, gap, seed=0, ceiling=False):
    """A training row with its patient's group and look, and a held-out row once for each group."""
    rng, patients = np.random.default_rng(seed), sorted(set(rows["patient"]))
    minority = set(rng.choice(patients, round(MINORITY * len(patients)), replace=False))
    draws, planted = dict(zip(patients, rng.random(len(patients)), strict=True)), []
    for row in rows.itertuples():
        own = "minority" if row.patient in minority else "majority"
        for group in [own] if row.split == "train" else ["majority", "minority"]:
            rule = "minority" if row.split == "train" and ceiling else group
            seen_as = look(gap, rule, row.label, draws[row.patient])
            planted.append((row.Index, row.image, row.label, row.patient, row.split, group, seen_as))
    return pd.DataFrame(planted, columns=["place", "image", "label", "patient", "split", "group", "look"])


def render(source, look, target):
    with Image.open(source) as picture:
        pixels = np.asarray(picture.convert("RGB"))
    changed = {"colour": pixels, "red_free": pixels[..., 1], "inverted": 255 - pixels[..., 1]}[look]
    target.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(changed).save(scratch := target.with_suffix(".part"), format="PNG", compress_level=1)
    scratch.replace(target)


def plant(manifest, gap, out, seed=0):
    """Write the pictures, GAP.csv, and GAP_ceiling.csv, whose training pictures all follow the minority's rule.

    A tenth of a split is too small to measure on, so each held-out picture has a row for each group's rule.

    Args:
        manifest: a CSV file with image, label, patient and split.
        gap: shortcut or scarce.
        out: the folder to write.
        seed: of the choice of patients.
    """
    if gap not in ("shortcut", "scarce"):
        raise SystemExit(f"The gap must be shortcut or scarce, got {gap!r}.")
    manifest, out = Path(manifest), Path(out)
    rows = pd.read_csv(manifest, dtype={"patient": str})
    for name in (gap, f"{gap}_ceiling"):
        planted = planted_rows(rows, gap, seed, ceiling=name != gap)
        images = [f"{row.group}/{row.look}/{row.place}.png" for row in planted.itertuples()]
        for row, image in zip(tqdm(list(planted.itertuples()), desc=name, mininterval=5), images, strict=True):
            if not (out / image).exists():
                render(manifest.parent / row.image, row.look, out / image)
        planted = planted.assign(image=images, planted_group=planted["group"])
        planted[["image", "label", "patient", "split", "planted_group"]].to_csv(out / f"{name}.csv", index=False)


if __name__ == "__main__":
    fire.Fire(plant)
