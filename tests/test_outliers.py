"""What a model learns of its own kind of image, on synthetic retinas, and the scale that a user's transforms get."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import run_config
from dicom_files import ophthalmic, save
from monai.data import MetaTensor
from PIL import Image
from retinas import retina
from scipy.ndimage import gaussian_filter
from sklearn.covariance import LedoitWolf
from test_inspection import sections

from benchmarks.spoiled_images import FAULTS
from fas_monai.cli import main
from fas_monai.core.components import build
from fas_monai.images.admission import OTHER_KIND, describe
from fas_monai.networks.outliers import LIMIT, OutlierDetector, early_features, early_layer, ledoit_wolf
from fas_monai.runs import TrainedModel

SIDE = 128
FIELD = retina(side=SIDE).any(axis=-1, keepdims=True)


def samples(count, width=128, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)) * np.geomspace(1, 0.1, width) + 5


def distances(detector, features):
    return detector(torch.tensor(features).float()).numpy()


@pytest.mark.parametrize("count", [12, 400])
def test_the_distance_is_scikit_learns(count):
    reference, new = LedoitWolf().fit(fitted := samples(count)), samples(50, seed=1)
    np.testing.assert_allclose(ledoit_wolf(fitted), reference.covariance_, atol=1e-12)
    ratio = distances(OutlierDetector.fit("layer", fitted), new) / reference.mahalanobis(new) ** 0.5
    assert ratio == pytest.approx(ratio[0], rel=1e-4)


def test_new_images_have_a_median_of_one_with_fewer_images_than_channels():
    found = distances(OutlierDetector.fit("layer", samples(40)), samples(500, seed=1))
    assert np.median(found) == pytest.approx(1, abs=0.1) and found.max() < LIMIT


def test_a_stray_image_does_not_let_in_its_kind_and_a_small_site_does():
    shifted = samples(41, seed=1) + 4
    for count, is_refused in ((1, True), (40, False)):
        detector = OutlierDetector.fit("layer", np.vstack([samples(300), shifted[:count]]))
        assert (distances(detector, shifted[-1:])[0] > detector.limit) == is_refused


def test_too_few_or_equal_images_give_no_detector():
    assert OutlierDetector.fit("layer", samples(9)) is None and OutlierDetector.fit("layer", np.ones((50, 8))) is None


@pytest.mark.parametrize(
    ("name", "layer", "width"),
    [
        ("resnet18", "layer3.0.downsample.0", 128),
        ("convnext_atto", "stages.2.downsample.1", 80),
        ("vit_tiny_patch16_224", "blocks.3.attn.qkv", 192),
        ("swin_tiny_patch4_window7_224", "layers.1.blocks.1.mlp.fc1", 192),
    ],
)
def test_each_architecture_has_an_early_layer(name, layer, width):
    with torch.device("meta"):
        network, images = timm.create_model(name).eval(), torch.zeros(1, 3, 224, 224)
    assert early_layer(network, images) == layer
    with early_features(network, layer) as taken:
        network(images)
    assert taken[0].shape == (1, width)


def lesion(seed):
    """Synthetic mottled skin in a round field, sharp and in a retina's colours, so that only the network can tell."""
    mottle = gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE, 1)), (2, 2, 0)) * [0.9, -0.5, -0.5]
    return ((1 + mottle) * [190, 110, 70] * FIELD).clip(0, 255).astype(np.uint8)


def b_scan(seed):
    rng, (rows, columns) = np.random.default_rng(seed), np.mgrid[0 : 1 : SIDE * 1j, 0 : 1 : SIDE * 1j]
    depth = rows - rng.uniform(0.1, 0.3) * (columns - 0.5) ** 2 - rng.uniform(0.3, 0.4)
    layers = sum(120 * np.exp(-(((depth - at) / 0.025) ** 2)) for at in (0, 0.12, 0.25))
    return (60 + layers + 60 * gaussian_filter(rng.normal(size=depth.shape), 1)).clip(0, 255).astype(np.uint8)


def write_manifest(folder, image, others, **header):
    """36 images by their seed, with the `others` added to the test split."""
    splits = ["train"] * 20 + ["val"] * 8 + ["test"] * (8 + len(others))
    images = {f"own_{seed}": image(seed) for seed in range(36)} | others
    names = [save(ophthalmic(pixels, **header), folder / "in" / f"{name}.dcm") for name, pixels in images.items()]
    rows = pd.DataFrame({"image": names, "split": splits})
    rows = rows.assign(label=rows.index % 2, patient=rows.index, group=np.where(rows.index % 4 < 2, "a", "b"))
    rows.to_csv(folder / "m.csv", index=False)
    return folder / "m.csv"


def statuses(path):
    rows = pd.read_csv(path)
    assert rows["probability"].notna().tolist() == (rows["status"] == "ok").tolist()
    return dict(zip(rows["image"].str.extract(r"(\w+)\.dcm")[0], rows["status"], strict=True))


@pytest.fixture(scope="module")
def flags(tiny, tmp_path_factory):
    others = {"skin_0": lesion(0), "skin_1": lesion(1), "blurred": FAULTS["blurred"](retina(50, SIDE))}
    manifest = write_manifest(tmp_path_factory.mktemp("kinds"), lambda seed: retina(seed, SIDE, seed % 2), others)
    return tiny | {"manifest": manifest, "image_size": 64, "epochs": 1, "batch_size": 4}


def assert_only_skin_is_refused(path):
    found = statuses(path)
    assert found["skin_0"] == found["skin_1"] == str(OTHER_KIND) and found["blurred"].startswith("ungradable")
    assert {status for name, status in found.items() if name.startswith("own")} == {"ok"}


OWN_NETWORK = {"_target_": "timm.create_model", "model_name": "test_resnet", "num_classes": 1}


@pytest.mark.parametrize(
    "changes",
    [{"views": 4}, {"frozen": True}, {"method": "transfer", "epochs": 2}, {"network_def": OWN_NETWORK}],
    ids=["views", "frozen", "wrapped", "own network"],
)
def test_another_kind_is_refused_in_the_test_split_and_in_inference(changes, flags, tmp_path):
    run_config("train", output_dir=tmp_path / "run", **flags | changes)
    run_config("inference", output_dir=tmp_path / "run", manifest=flags["manifest"], predictions=tmp_path / "p.csv")
    for path in (tmp_path / "run" / "predictions.csv", tmp_path / "p.csv"):
        assert_only_skin_is_refused(path)
    assert TrainedModel(tmp_path / "run").record.statuses["test"] == {"ok": 8, "refused": 2, "ungradable": 1}


def test_the_contact_sheet_gains_the_images_that_the_trained_model_refused(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("fas_monai.training.finishing.Finishing._report", lambda *_: None)
    run_config("train", output_dir=tmp_path, **flags | {"frozen": True, "report": True})
    assert [caption[:6] for caption in sections(tmp_path)[f"{OTHER_KIND} (2 of 2 shown)"]] == ["skin_0", "skin_1"]


@pytest.fixture(scope="module")
def export(flags, tmp_path_factory):
    """Its run is gone."""
    root = tmp_path_factory.mktemp("export")
    run_config("train", output_dir=root / "run", **flags)
    main(["export", str(root / "run"), "--out", str(root / "model"), "--onnx"])
    shutil.rmtree(root / "run")
    return root / "model"


def test_an_export_refuses_in_evaluation_torchscript_and_onnx(export, flags, tmp_path):
    import onnxruntime

    run_config("evaluate", output_dir=export, manifest=flags["manifest"], eval_dir=tmp_path, replicates=50)
    assert_only_skin_is_refused(tmp_path / "predictions.csv")
    read, folder = TrainedModel(export).predictor().read, flags["manifest"].parent / "in"
    images = torch.stack([read(folder / name).image for name in ("skin_0.dcm", "own_30.dcm")]).float()
    session = onnxruntime.InferenceSession(export / "models" / "model.onnx", providers=["CPUExecutionProvider"])
    scripted = torch.jit.load(export / "models" / "model.ts")(images).detach().numpy()
    for logits in (scripted, session.run(None, {"image": images.numpy()})[0]):
        assert np.isnan(logits[:, 0]).tolist() == [True, False]


def test_deployment_and_monais_own_operator_refuse(export, command, tmp_path):
    pytest.importorskip("monai.deploy")
    from tests.stock_application import probabilities

    images = {"skin": lesion(0), "retina": retina(60, SIDE)}
    for name, pixels in images.items():
        save(ophthalmic(pixels), tmp_path / "in" / f"{name}.dcm")
    command("deploy", export, "--input", tmp_path / "in", "--out", tmp_path / "out")
    rows = pd.read_csv(tmp_path / "out" / "results.csv").sort_values("file")
    assert rows["status"].tolist() == ["ok", "refused"] and OTHER_KIND.reason in rows["note"].iloc[1]
    found = probabilities(export / "models" / "model.ts", [(pixels, {}) for pixels in images.values()])
    assert np.isnan(found[:, 0]).tolist() == [True, False]


def patterned(seed):
    """A synthetic retina from a camera that shows the choroid's pattern much more than the first."""
    texture = gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE, 1)), (2, 2, 0))
    return (retina(seed, SIDE, seed % 2) * (1 + 2 * texture)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("is_new_camera", [False, True])
def test_an_adapted_model_takes_its_site_and_refuses_another_kind(is_new_camera, export, command, tmp_path):
    camera = patterned if is_new_camera else lambda seed: retina(seed, SIDE, seed % 2)
    manifest = write_manifest(tmp_path, lambda seed: camera(100 + seed), {"skin_0": lesion(0), "skin_1": lesion(1)})
    rows = pd.read_csv(manifest)
    rows.loc[36, "split"] = "train"  # A stray image among those that it learns from must change nothing.
    old, paths = TrainedModel(export).predictor(), list(map(Path, rows["image"]))
    assert any(result.verdict == OTHER_KIND for result in old.predict(paths[:28])) == is_new_camera
    old.outliers = None
    scores = np.array([result.logits[0] for result in old.predict(paths)])
    # So short a training learns nothing, and adapt refuses a model that is worse than chance.
    rows["label"] = (pd.Series(scores).groupby(rows["split"]).rank(pct=True) > 0.5) * 1
    rows.to_csv(manifest, index=False)
    command("adapt", export, "--manifest", manifest, "--out", tmp_path / "new", "--replicates", 50)
    run_config("inference", output_dir=tmp_path / "new", manifest=manifest, predictions=tmp_path / "p.csv")
    found = statuses(tmp_path / "p.csv")
    assert list(found.values()) == ["ok"] * 36 + [str(OTHER_KIND)] * 2
    assert statuses(tmp_path / "new" / "val_predictions.csv") | statuses(tmp_path / "new" / "predictions.csv") == found
    new = TrainedModel(tmp_path / "new")
    assert torch.equal(new.predictor().outliers.mean, old.network.outliers.mean) != is_new_camera
    assert ("The old model would refuse" in " ".join(new.record.cautions)) == is_new_camera


def test_a_run_that_began_with_the_tests_of_scene_keeps_its_training_images(flags, tmp_path):
    rows = pd.read_csv(flags["manifest"])
    noise = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 1)) * np.array([1, 0.5, 0.3])
    page = (0.4 * noise + 0.6 * retina(70, SIDE, whole_frame=True)).astype(np.uint8)
    rows.loc[0, "image"] = str(save(ophthalmic(page), tmp_path / "stray.dcm"))
    rows.to_csv(tmp_path / "m.csv", index=False)
    flags = flags | {"manifest": tmp_path / "m.csv", "epochs": 2}
    with (
        patch("fas_monai.training.datasets.cohort.describe", lambda images, **_: describe(images)),  # As format 4 did.
        patch("fas_monai.training.epochs.write_history", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run_config("train", output_dir=tmp_path / "begun", **flags)
    for name in ("begun", "new"):
        run_config("train", output_dir=tmp_path / name, **flags)
    assert [TrainedModel(tmp_path / name).record.train_images["all"] for name in ("begun", "new")] == [19, 20]


def test_a_feature_cache_without_early_features_opens(flags, tmp_path, monkeypatch):
    flags = flags | {"frozen": True, "cache_dir": tmp_path / "cache"}
    run_config("train", output_dir=tmp_path / "first", **flags)
    (shard,) = tmp_path.glob("cache/features_*/shard_*.npz")
    with np.load(shard) as stored:
        released = {name: stored[name] for name in ("stamps", "pixels", "features", "seconds", "timed")}
    shard.unlink()
    np.savez(shard.with_name("shard_released.npz"), **released)
    run_config("train", output_dir=tmp_path / "second", **flags)
    monkeypatch.setattr(
        "fas_monai.training.datasets.features.FrozenFeatures._encode", None
    )  # The cache is whole again.
    run_config("train", output_dir=tmp_path / "third", **flags)
    assert len({(tmp_path / name / "predictions.csv").read_text() for name in ("first", "second", "third")}) == 1
    assert_only_skin_is_refused(tmp_path / "second" / "predictions.csv")


def test_a_model_of_b_scans_refuses_grey_photographs(flags, tmp_path):
    photographs = {"round": retina(0, SIDE)[..., 1], "slo": retina(1, SIDE, whole_frame=True)[..., 1]}
    photographs["blurred"] = FAULTS["blurred"](retina(2, SIDE))[..., 1]
    manifest = write_manifest(tmp_path, b_scan, photographs, volume=True)  # Their headers call them all OCT.
    run_config("train", "oct_resnet_fas", output_dir=tmp_path / "run", **flags | {"manifest": manifest})
    found = statuses(tmp_path / "run" / "predictions.csv")
    assert [status.partition(":")[0] for status in found.values()] == ["ok"] * 8 + ["refused"] * 3


def test_a_run_finishes_though_its_test_split_is_of_another_kind(flags, tmp_path):
    rows = pd.read_csv(flags["manifest"])
    rows[(rows["split"] != "test") | rows["image"].str.contains("skin_")].to_csv(tmp_path / "m.csv", index=False)
    run_config("train", output_dir=tmp_path / "run", **flags | {"manifest": tmp_path / "m.csv", "report": True})
    trained = TrainedModel(tmp_path / "run")
    assert trained.finished and "There is no report" in " ".join(trained.record.cautions)


def test_a_users_transforms_get_a_value_on_one_scale_and_a_stored_model_keeps_its_own(flags, command, tmp_path):
    resize = {"_target_": "monai.transforms.Resized", "keys": "image", "spatial_size": [SIDE, SIDE], "mode": "nearest"}
    repeat = {"_target_": "monai.transforms.RepeatChanneld", "keys": "image", "repeats": 3}
    manifest = write_manifest(tmp_path, b_scan, {})
    changes = {"manifest": manifest, "preprocessing": {"_target_": "Compose", "transforms": [resize, repeat]}}
    run_config("train", output_dir=tmp_path / "run", **flags | changes)
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    config = json.loads((tmp_path / "model" / "configs" / "inference.json").read_text())
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    del record["appearance"]["fixed_scale"]
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    new, stored = (TrainedModel(tmp_path / name).predictor().read for name in ("model", "run"))
    for top in (1000, 4000):
        values = b_scan(0) * (top / 255)
        values[0, :2] = 500, top
        np.save(tmp_path / "signed.npy", values.astype(np.int16))
        np.save(tmp_path / "float.npy", values)
        Image.fromarray(values.astype(np.int32)).save(tmp_path / "signed.tif")
        for name, expected in {"signed.npy": 500 / 65535, "signed.tif": 500 / 65535, "float.npy": 500}.items():
            assert new(tmp_path / name).image[0, 0, 0] == pytest.approx(expected, rel=1e-3)
            assert stored(tmp_path / name).image[0, 0, 0] == pytest.approx(500 / top, rel=1e-3)
        assert build(config["preprocessing"])({"image": MetaTensor(values)})["image"][0, 0, 0] == 500
