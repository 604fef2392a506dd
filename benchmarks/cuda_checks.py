"""What must hold on a GPU. Each check takes the device, and needs the core dependencies alone."""

import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from monai import transforms
from monai.bundle import run
from scipy.stats import mannwhitneyu

from benchmarks.harness import write_images
from fas_monai import FASLossWrapper
from fas_monai.core.backends import full_precision
from fas_monai.core.shipped import BUNDLES
from fas_monai.images.transforms.batches import batched
from fas_monai.networks import Classifier
from fas_monai.training import TrainingInferer

METHODS = ("plain", "fas", "balance", "oversample", "adversarial", "transfer", "group_dro")


def gradient(network, images, forward):
    with torch.autocast("cuda", enabled=getattr(forward, "cuda_amp", False)):
        loss = forward(images, network).square().mean()
    return torch.cat([part.flatten() for part in torch.autograd.grad(1024 * loss, list(network.parameters()))]).cpu()


def shaken(backbone, dims=2):
    """A new head has weights of zero, and would pass no gradient on."""
    torch.manual_seed(0)
    network = Classifier(backbone, dims).eval()
    for parameter in network.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return network


def check_gradients(backbone, shape, device):
    """Channels-last and mixed precision against plain float32 on a CPU, which has no mixed precision in 3D."""
    network, images = shaken(backbone, len(shape) - 1), torch.randn(4, *shape)
    plain = deepcopy(network).to(memory_format=torch.contiguous_format)
    plain.is_2d = False
    expected = gradient(plain, images, lambda images, network: network(images))
    for amp, least in [(False, 0.9999), (True, 0.98)][: 1 if device == "cpu" and len(shape) == 4 else 2]:
        with full_precision():
            found = gradient(network.to(device), images.to(device), TrainingInferer(device, amp, len(shape) - 1))
        cosine = torch.cosine_similarity(found.double(), expected.double(), dim=0)
        assert cosine > least, f"{backbone}, {shape}, amp {amp}: the cosine is {cosine:.5f}"


def gradients(device):
    for backbone in ("resnet18", "densenet121"):
        for shape in ((3, 64, 64), (1, 32, 32, 32)):
            check_gradients(backbone, shape, device)


def augmentation(device):
    """The draws are made on the host, so one seed gives the same batch on any device."""
    steps = [transforms.RandSpatialCropd("image", 24), transforms.RandFlipd("image", 0.5, 1)]
    for step in (*steps, transforms.RandRotate90d("image", 0.75), transforms.RandScaleIntensityd("image", 0.2, 1)):
        results = []
        for place in ("cpu", device):
            torch.manual_seed(0)
            results.append(batched(step)(torch.rand(16, 3, 32, 32).to(place)).cpu())
        torch.testing.assert_close(*results)


def fas_never_waits(device):
    on_gpu = torch.device(device).type == "cuda"
    for mode in ("error", "divergence", "released"):
        fas = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 2, 100, mode=mode).to(device)
        logits, labels = torch.randn(16, device=device, requires_grad=True), torch.ones(16, device=device)
        set_mode = torch.cuda.set_sync_debug_mode if on_gpu else str
        set_mode("error")
        try:
            for _ in range(40):  # Beta is updated only in some steps.
                fas(logits, labels, torch.arange(16) % 2, torch.arange(16)).backward()
        finally:
            set_mode("default")
        assert logits.grad.isfinite().all()


def _run(bundle, name, **flags):
    flags = {key: str(value) if isinstance(value, Path) else value for key, value in flags.items()}
    run(config_file=str(BUNDLES / bundle / "configs" / f"{name}.json"), **flags)


def bundle_learns_and_scores_as_on_a_cpu(bundle, device):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        _run(bundle, "train", output_dir=root / "run", device=device, report=False)
        for path in sorted((root / "run" / "phantoms").glob("*.npy"))[-16:]:
            (root / path.name).write_bytes(path.read_bytes())
        rows = pd.read_csv(root / "run" / "predictions.csv")
        rows[-16:].to_csv(root / "some.csv", index=False)
        _run(bundle, "inference", output_dir=root / "run", manifest=root / "some.csv", device="cpu")
        positive, negative = (rows["probability"][rows["label"] == label] for label in (1, 0))
        auc = mannwhitneyu(positive, negative).statistic / len(positive) / len(negative)
        print(f"The test AUC on synthetic phantoms is {auc:.3f}.")
        assert auc >= 0.8
        np.testing.assert_allclose(
            pd.read_csv(root / "run_inference.csv")["probability"], rows["probability"][-16:], atol=1e-4
        )


def each_method_trains_and_resumes(device):
    with tempfile.TemporaryDirectory() as name:
        manifest = write_images(Path(name, "images"), (64, 64), 64, held_out=8)
        flags = {"manifest": manifest, "attribute": "group", "backbone": "resnet10t", "pretrained": False, "views": 1}
        flags |= {"image_size": 64, "epochs": 2, "report": False, "device": device, "num_workers": 0}
        for method in METHODS:
            flags |= {"method": method, "output_dir": Path(name, method)}
            try:
                with patch("fas_monai.training.epochs.write_history", side_effect=KeyboardInterrupt):
                    _run("fundus_resnet_fas", "train", **flags)
            except KeyboardInterrupt:
                _run("fundus_resnet_fas", "train", **flags)
            assert len(pd.read_csv(Path(name, method, "history.csv"))) == 2, method


CHECKS = {check.__name__: check for check in (gradients, augmentation, fas_never_waits, each_method_trains_and_resumes)}
CHECKS |= {
    path.name: partial(bundle_learns_and_scores_as_on_a_cpu, path.name) for path in sorted(BUNDLES.glob("*_fas"))
}
