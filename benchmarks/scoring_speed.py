"""`Predictor` against ONNX Runtime on the same network and one core, by CPU time, on prepared synthetic images."""

import tempfile
import time
from pathlib import Path

import fire
import numpy as np
import onnxruntime
import pandas as pd
import torch
from scipy.special import expit

from fas_monai.images.admission import Verdict
from fas_monai.images.transforms.fundus import prepare_fundus
from fas_monai.networks import Classifier, Design
from fas_monai.networks.outliers import OutlierDetector, early_layer
from fas_monai.runs.predictor import Predictor, Reading, logits_of
from fas_monai.workflows.export.formats import write_onnx
from tests.retinas import retina


def main(backbone="resnet18", size=320, batch_size=16, rounds=5):
    """The engines take turns, and each one's median counts. The network has random weights and one view."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    pixels = (torch.from_numpy(retina(seed) / 255).permute(2, 0, 1).float() for seed in range(batch_size))
    images = torch.stack([prepare_fundus(image, (size, size)) for image in pixels])
    network = Classifier(backbone, 2, design=Design([size, size]))
    with torch.no_grad():
        network.head.weight.normal_(std=0.02)
        for weight in network.backbone.parameters():  # timm starts each block's last batch normalisation at zero.
            weight.add_(0.5 * (not weight.any()))
        network(images[:2])
    network.eval()
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(network, images.shape[1:], path := Path(folder, "model.onnx"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
    layer = early_layer(network, images[:1])
    network.outliers = OutlierDetector(layer, network.get_submodule(layer).in_channels)
    network.outliers.limit.fill_(torch.inf)
    readings = [Reading(Verdict(), image) for image in images]
    plain, optimised = (Predictor(network, None, "cpu", optimise=optimise) for optimise in (False, True))
    engines = {
        "ONNX Runtime": lambda: session.run(None, {session.get_inputs()[0].name: images.numpy()})[0],
        "Predictor": lambda: logits_of(optimised.score(readings), 1),
        "Predictor, not optimised": lambda: logits_of(plain.score(readings), 1),
    }
    probabilities, times = {name: expit(score()) for name, score in engines.items()}, {name: [] for name in engines}
    for _ in range(rounds):
        for name, score in engines.items():
            start = time.process_time()
            score()
            times[name].append(1000 * (time.process_time() - start) / batch_size)
    table = pd.DataFrame({"ms an image": pd.DataFrame(times).median()})
    table["speed"] = table["ms an image"]["ONNX Runtime"] / table["ms an image"]
    table["largest difference"] = [
        np.abs(found - probabilities["ONNX Runtime"]).max() for found in probabilities.values()
    ]
    print(table.to_string())
    print(
        f"The probabilities lie from {probabilities['Predictor'].min():.3f} to {probabilities['Predictor'].max():.3f}."
    )


if __name__ == "__main__":
    fire.Fire(main)
