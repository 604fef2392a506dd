"""How often the map of `explain` peaks on a lesion, for the true positives among the synthetic test phantoms."""

import fire
import numpy as np
import pandas as pd
from scipy.ndimage import zoom
from scipy.special import expit

from fas_monai.images.phantoms import phantoms
from fas_monai.images.retina import bounds
from fas_monai.runs import TrainedModel
from fas_monai.workflows.explain.maps import evidence_map

ON_LESION = 0.25  # Of the deepest lesion's contrast.


def peaks(run):
    trained = TrainedModel(run)
    predictor = trained.predictor()
    for phantom, path in zip(phantoms(trained.kind), trained.manifest().paths, strict=True):
        if phantom.split != "test" or not phantom.label:
            continue
        (result,) = predictor.score([reading := predictor.read(path)])
        if result.logits is None or expit(result.logits[0]) < trained.record.threshold:
            continue
        found, lesions, retina = evidence_map(predictor, reading), np.abs(phantom.lesions), reading.examination.retina
        lesions = lesions if retina is None else lesions[bounds(retina)]
        lesions = zoom(lesions, np.divide(found.shape, lesions.shape), order=1)
        inside = lesions >= ON_LESION * lesions.max()
        yield {"run": trained.settings["bundle"], "on a lesion": inside.flat[found.argmax()], "chance": inside.mean()}


def main(*runs):
    """`runs` are the folders of bundles that were trained with no manifest."""
    rows = pd.DataFrame([row for run in runs for row in peaks(run)]).groupby("run")
    print(rows.mean().assign(true_positives=rows.size()).round(3).to_string())


if __name__ == "__main__":
    fire.Fire(main)
