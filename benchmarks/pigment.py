"""How well the pigment score agrees between a patient's eyes, and how much the exposure moves it."""

from pathlib import Path

import fire
import numpy as np
import pandas as pd

from fas_monai.images.kinds import kind_named

EXPOSURES = (1, 2 / 3, 4 / 3)


def scores(path):
    """The image's score with its values multiplied by each of the exposures, and stored in 8 bits again."""
    kind = kind_named("fundus")
    pixels = kind.decode(path)
    images = (np.rint(255 * np.minimum(exposure * pixels, 1)) / 255 for exposure in EXPOSURES)
    return [kind.pigment(kind.examine(image).measurements) for image in images]


def main(manifest, patients=200):
    rows = pd.read_csv(manifest).query("split != 'train'")
    pairs = rows.groupby("patient")["image"].agg(list).loc[lambda images: images.str.len() == 2]
    pairs = pairs.sample(patients, random_state=0)
    found = np.array([[scores(Path(manifest).parent / image) for image in pair] for pair in pairs])
    found = found[~np.isnan(found).any(axis=(1, 2))]
    print(f"{len(found)} patients. Their two eyes correlate at {np.corrcoef(found[..., 0].T)[0, 1]:.3f}.")
    third = np.digitize(found, np.quantile(found[..., 0], [1 / 3, 2 / 3]))
    for index, exposure in enumerate(EXPOSURES[1:], 1):
        moved = np.mean(third[..., index] != third[..., 0])
        print(f"At {exposure:.2f} of the exposure, {moved:.1%} of the images are in another third.")


if __name__ == "__main__":
    fire.Fire(main)
