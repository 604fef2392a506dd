"""The cache, the batched augmentation and the fast kernels, each against its plain counterpart."""

import os
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import DEVICES, run_config, slow
from monai import transforms as T
from monai.data import list_data_collate
from monai.engines import PrepareBatchDefault
from scipy.stats import chi2_contingency, ks_2samp

from benchmarks.cuda_checks import check_gradients, gradient, shaken
from fas_monai import InputError
from fas_monai.images.kinds import base, kind_named
from fas_monai.images.transforms import LoadImageFiled, Preparation, PrepareRetinad
from fas_monai.images.transforms.batches import batched
from fas_monai.training import BatchAugmentation, TrainingInferer
from fas_monai.training.datasets import cache


def test_the_cache_decodes_once_and_notices_a_change(pictures, tmp_path, monkeypatch):
    image, decoded = shutil.copy(pictures.with_name("synthetic_0000.npy"), tmp_path), []
    item = {"image": image}

    decode = base.decode
    monkeypatch.setattr(base, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))

    def read(size=(32, 32)):
        preparation = Preparation(
            {"_target_": "fas_monai.images.transforms.PrepareRetinad", "keys": "image", "size": size}
        )
        return cache.PreparedImages(preparation, kind_named("fundus"), tmp_path / "cache")(item)["image"]

    first = read()
    assert torch.equal(read(), first) and len(decoded) == 1
    assert torch.equal(first, T.Compose([LoadImageFiled("image", 2), PrepareRetinad("image", (32, 32))])(item)["image"])
    (entry,) = (tmp_path / "cache").iterdir()
    os.truncate(entry, 500)
    decoded.clear()
    assert torch.equal(read(), first) and len(decoded) == 1
    assert read((48, 48)).shape == (3, 48, 48)
    shutil.copy(pictures.with_name("synthetic_0001.npy"), image)
    assert not torch.equal(read(), first)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_decodes_each_new_image_once_and_a_cached_one_never(frozen, tiny, tmp_path, monkeypatch):
    decode, decoded = base.decode, []
    monkeypatch.setattr(base, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    for name in ("first", "second"):
        run_config(
            "train", output_dir=tmp_path / name, frozen=frozen, **tiny | {"cache_dir": tmp_path / "c", "epochs": 1}
        )
        assert len(decoded) == len(tiny["manifest"].read_text().splitlines()) - 1


def test_runs_share_a_cache_and_need_none(tiny, tmp_path, capsys):
    for name, flags in {
        "a": {"cache_dir": tmp_path / "c"},
        "b": {"cache_dir": tmp_path / "c"},
        "off": {"cache": False},
    }.items():
        run_config("train", output_dir=tmp_path / name, **tiny | flags)
        assert (tmp_path / name / "predictions.csv").read_text() == (tmp_path / "a" / "predictions.csv").read_text()
    sizes = [
        line.rpartition("of which ")[2] for line in capsys.readouterr().out.splitlines() if "The cache takes" in line
    ]
    assert sizes == ["1 MB are new.", "0 MB are new."]


def test_a_cache_that_cannot_fit_is_refused_before_it_is_built(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"The cache needs 1 MB.*--cache false"):
        run_config("train", output_dir=tmp_path, **tiny | {"cache_dir": None})
    assert not list(tmp_path.rglob("*.npy"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("transform", "shape"),
    [
        (T.RandSpatialCropd("image", 3), (2, 5, 4)),
        (T.RandSpatialCropd("image", [2, -1, 9]), (1, 4, 3, 3)),
        (T.RandFlipd("image", 0.3, 1), (2, 3, 4)),
        (T.RandFlipd("image", 0.5, [0, -1]), (1, 2, 3, 4)),
        (T.RandRotate90d("image", 0.6, 2), (2, 3, 3)),
        (T.RandRotate90d("image", 0.75, spatial_axes=(1, 2)), (1, 2, 3, 3)),
        (T.RandScaleIntensityd("image", (-0.1, 0.3), 0.7), (2, 3, 3)),
    ],
)
def test_a_batched_transform_draws_as_monais_does(transform, shape, device):
    image = torch.arange(1.0, np.prod(shape) + 1).view(shape)
    torch.manual_seed(0)
    transform.set_random_state(0)
    theirs = torch.stack([transform({"image": image.clone()})["image"].as_tensor() for _ in range(300)])
    ours = batched(transform)(image.repeat(3000, *[1] * len(shape)).view(-1, *shape).to(device)).cpu()
    if isinstance(transform, T.RandScaleIntensityd):
        assert ks_2samp(ours[:, 0, 0, 0], theirs[:, 0, 0, 0]).pvalue > 0.001
        torch.testing.assert_close(ours / ours[:, :1, :1, :1], image.expand_as(ours))
    else:
        counts = pd.DataFrame([Counter(repr(one.tolist()) for one in batch) for batch in (ours, theirs)])
        assert counts.notna().all(axis=None) and chi2_contingency(counts).pvalue > 0.001


def test_a_transform_with_no_batched_form_keeps_its_place(monkeypatch):
    steps = [T.RandFlipd("image", 1, 0), T.ShiftIntensityd("image", 1), T.RandScaleIntensityd("image", (1, 1), 1)]
    monkeypatch.setattr(cache.PreparedImages, "__call__", lambda _, item: item)
    augmentation = BatchAugmentation(
        cache.PreparedImages(Preparation([]), kind_named("fundus"), None), steps, PrepareBatchDefault()
    )
    item = {"image": torch.tensor([[[1.0], [2.0]]]), "label": 0}
    assert augmentation(list_data_collate([augmentation.per_sample(item)]))[0].flatten().tolist() == [6, 4]
    assert augmentation(list_data_collate([item]))[0].flatten().tolist() == [1, 2]


@pytest.mark.parametrize("backbone", ["resnet18", slow("densenet121")])
@pytest.mark.parametrize("shape", [(3, 32, 32), slow((3, 64, 64))], ids=str)
def test_mixed_precision_and_channels_last_follow_plain_float32(backbone, shape):
    check_gradients(backbone, shape, "cpu")


def test_mixed_precision_is_refused_in_3d_on_a_cpu():
    with pytest.raises(InputError, match="NaN gradients"):
        TrainingInferer("cpu", True, 3)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_gradients_are_those_of_the_network(device):
    network, images = shaken("test_resnet").train().to(device), torch.randn(4, 3, 64, 64, device=device)
    found, expected = (gradient(network, images, TrainingInferer(device, False, 2, on)) for on in (True, False))
    assert torch.cosine_similarity(found, expected, dim=0) > 0.999


def test_the_fused_optimiser_and_accumulation_train_the_same_model(tiny, tmp_path):
    """On frozen features, which have no batch statistics. The rate is constant, since it moves with each batch."""
    flags = tiny | {"frozen": True, "method": "plain", "hidden": 4, "epochs": 1, "train#handlers#0#epoch_level": True}
    runs = {"plain": {"batch_size": 24, "optimizer#fused": False}, "fast": {"batch_size": 8, "accumulate": 3}}
    flags["lr_scheduler#total_steps"] = 1000
    for name, own in runs.items():
        run_config("train", output_dir=tmp_path / name, learning_rate=0.5, **flags | own)
    plain, fast = (torch.load(tmp_path / name / "models" / "model.pt")["head.weight"] for name in runs)
    assert plain.abs().max() > 0.01
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-3)
