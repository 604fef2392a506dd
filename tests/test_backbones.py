import argparse
import json
import re
import shutil
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import config, run_config, slow
from monai.networks import nets

from fas_monai import FASLossWrapper, InputError
from fas_monai.core.tensors import load_tensors, save_tensors
from fas_monai.images.transforms import PrepareRetinad
from fas_monai.networks import Classifier, Design
from fas_monai.runs.migrations.configs import released_bundles
from fas_monai.runs.migrations.weights import migrate_network


def scores(path):
    return pd.read_csv(path).set_index("image")["probability"]


@pytest.mark.parametrize(
    ("name", "spatial_dims"),
    [
        *(slow(name, 2) for name in ("VGG-16", "Swin-B", "ConvNeXt", "DenseNet", "EfficientNet", "ViT-B")),
        ("ResNet", 2),
        ("vit_tiny_patch16_224", 2),
        ("convnext_atto", 3),
    ],
)
def test_a_backbone_takes_a_step_and_is_saved_loaded_and_scored(name, spatial_dims, tmp_path):
    torch.manual_seed(0)
    size = [64, 64] if spatial_dims == 2 else [33, 64, 64]
    images = torch.randn(2, 3 if spatial_dims == 2 else 1, *size)
    network = Classifier(name, spatial_dims, design=Design(size))
    torch.nn.init.normal_(network.head.weight, std=0.01)
    first = next(network.parameters())
    before, loss = first.detach().clone(), FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 2)
    # Training crops its pictures, which a network of fixed size has to take too.
    loss(network(images[..., :48, :48]), torch.tensor([[0.0], [1.0]]), group=[0, 1]).backward()
    torch.optim.SGD(network.parameters(), 1e-3, foreach=False).step()
    assert not torch.equal(first, before)
    save_tensors(network.state_dict(), tmp_path / "model.pt")
    loaded = Classifier(name, spatial_dims, design=Design(**asdict(network.design)))
    loaded.load_state_dict(load_tensors(tmp_path / "model.pt"))
    (tmp_path / "model.pt").unlink()
    with torch.no_grad():
        logits = loaded.eval()(images)
        assert logits.shape == (2, 1) and logits.isfinite().all() and torch.equal(logits, network.eval()(images))


@pytest.mark.parametrize("preprocess", ["contrast", "colour"])
def test_grey_is_prepared_as_three_equal_colours_at_any_exposure(preprocess, pictures):
    grey = torch.from_numpy(np.load(pictures.parent / "synthetic_0000.npy")[None, ..., 0] / 255)
    prepare = PrepareRetinad("image", (32, 32), preprocess)
    dim = prepare({"image": grey.expand(3, -1, -1) / 16})["image"]
    torch.testing.assert_close(prepare({"image": grey})["image"], dim, atol=1e-2, rtol=0)


def test_weights_of_masked_pretraining_load_and_those_of_another_network_do_not(tmp_path):
    stored = timm.create_model("vit_tiny_patch16_224", num_classes=0).state_dict()
    torch.save(
        {"model": stored | {"mask_token": torch.zeros(1), "decoder_pred.bias": torch.zeros(1)}}, tmp_path / "m.pth"
    )
    network = Classifier("vit_tiny_patch16_224", 2, True, tmp_path / "m.pth", design=Design([64, 64]))
    assert torch.equal(network.backbone.blocks[3].attn.qkv.weight, stored["blocks.3.attn.qkv.weight"])
    with pytest.raises(InputError, match="could not be loaded"):
        Classifier("resnet10t", 2, True, tmp_path / "m.pth")


def normalisation(network):
    layer = network.adapter[-1]
    return [*layer.centre.flatten().tolist(), *layer.scale.flatten().tolist()]


IMAGENET = pytest.approx([0.485, 0.456, 0.406, 0.229, 0.224, 0.225])
COLOUR = Design([56, 56], "colour")


def test_a_retinal_foundation_model_loads_in_both_forms_with_imagenets_colours(tmp_path):
    mae = timm.create_model("vit_tiny_patch16_224", num_classes=0).state_dict()
    torch.save({"model": mae, "args": argparse.Namespace(lr=1), "epoch": 800}, tmp_path / "mae.pth")
    torch.save(mae, tmp_path / "timm.pth")
    from_mae, from_timm = (
        Classifier("vit_tiny_patch16_224", 2, True, tmp_path / name, design=COLOUR) for name in ("mae.pth", "timm.pth")
    )
    assert normalisation(from_mae) == IMAGENET and normalisation(from_timm) == [0.5] * 6
    source = timm.create_model("vit_small_patch14_dinov2", img_size=56, init_values=0.3).eval()
    chunked = {
        "backbone." + re.sub(r"blocks\.(\d+)", lambda n: f"blocks.{int(n[1]) // 3}.{n[1]}", name): tensor
        for name, tensor in source.state_dict().items()
    }
    chunked |= {"backbone.mask_token": torch.zeros(1, 384), "dino_head.mlp.0.weight": torch.ones(8, 384)}
    torch.save({"teacher": chunked}, tmp_path / "dino.pth")
    network = Classifier("vit_small_patch14_dinov2", 2, True, tmp_path / "dino.pth", design=COLOUR).eval()
    image = torch.rand(1, 3, 56, 56)
    torch.testing.assert_close(network.backbone(image), source(image))
    assert normalisation(network) == IMAGENET
    with pytest.raises(InputError, match="could not be loaded"):
        Classifier("vit_small_patch16_224", 2, True, tmp_path / "dino.pth")


def test_a_processor_saved_in_one_file_gives_its_normalisation(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(tmp_path)
    stated = {"image_mean": [0.25, 0.5, 0.75], "image_std": [0.125] * 3}
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": stated}))
    assert normalisation(Classifier(str(tmp_path), 2, True, design=COLOUR)) == [0.25, 0.5, 0.75, *[0.125] * 3]


@pytest.mark.parametrize("frozen", [slow(False), True])
def test_a_transformers_model_trains_and_scores_without_its_source(frozen, quick, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    source, run = tmp_path / "source", tmp_path / "run"
    model = Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, patch_size=8))
    model.save_pretrained(source)
    flags = {"backbone": str(source), "pretrained": True, "frozen": frozen, "cache_dir": tmp_path / "cache"}
    run_config("train", output_dir=run, report=False, **quick | flags)
    kept = load_tensors(run / "models" / ("backbone.pt" if frozen else "model.pt"))
    assert torch.equal(kept["backbone.model.embeddings.cls_token"], model.embeddings.cls_token) == frozen
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    run_config("inference", output_dir=run, manifest=quick["manifest"], predictions=tmp_path / "scores.csv")
    expected = scores(run / "predictions.csv")
    assert scores(tmp_path / "scores.csv")[expected.index].to_numpy() == pytest.approx(expected, abs=1e-4)


def test_features_are_computed_once_and_again_for_a_changed_image(quick, pictures, tmp_path, monkeypatch):
    rows, seen, encode = pd.read_csv(pictures), [], Classifier.encode
    for name in (pictures.name, *rows["image"]):
        shutil.copy(pictures.parent / name, tmp_path)

    def counting(network, images):
        seen.extend(images if images.ndim > 2 else ())
        return encode(network, images)

    def computed(name, **more):
        seen.clear()
        flags = {"manifest": tmp_path / pictures.name, "frozen": True, "cache_dir": tmp_path / "cache", "epochs": 1}
        run_config("train", output_dir=tmp_path / name, report=False, **quick | flags | more)
        return len(seen)

    monkeypatch.setattr(Classifier, "encode", counting)
    # A new cache passes one more image, to find the outlier detector's layer.
    assert (computed("first"), computed("second")) == (120 + 1, 0)
    assert scores(tmp_path / "first" / "predictions.csv").equals(scores(tmp_path / "second" / "predictions.csv"))
    np.save(tmp_path / rows["image"][0], np.load(tmp_path / rows["image"][0])[::-1])
    assert computed("changed", seed=1) == 1
    (tmp_path / rows["image"][5]).write_bytes(b"cut")
    with pytest.raises(InputError, match=r"row 7: .*cannot be decoded"):
        computed("broken")


@pytest.mark.parametrize("name", ["resnet10t", "densenet121", "3d"])
def test_weights_of_format_1_give_the_same_logits(name):
    if name == "3d":
        old, image = (
            nets.resnet18(spatial_dims=3, n_input_channels=1, num_classes=1, conv1_t_stride=2),
            (1, 1, 32, 32, 32),
        )
    else:
        old, image = timm.create_model(name, num_classes=1, global_pool="catavgmax"), (1, 3, 32, 32)
    stored = {f"backbone.{key}": value for key, value in old.state_dict().items()}
    network = Classifier("resnet18", 3) if name == "3d" else Classifier(name, 2)
    migrate_network(stored)
    network.load_state_dict(stored | {"calibration": torch.tensor([2.0, 1.0]), "threshold": torch.tensor(0.5)})
    images = torch.randn(image)
    torch.testing.assert_close(network.eval()(images), 2 * old.eval()(images) + 1, atol=1e-4, rtol=1e-4)


def test_four_views_are_the_mean_logit_of_four_turns():
    network, images = Classifier("resnet10t", 2, design=Design(views=4)).eval(), torch.randn(2, 3, 32, 32)
    torch.nn.init.normal_(network.head.weight)
    averaged, network.views = network(images), 1
    torch.testing.assert_close(averaged, sum(network(images.rot90(k, [2, 3])) for k in range(4)) / 4)


def to_format_1(run):
    def renamed(weights):
        return {key.replace("head.", "backbone.fc."): value for key, value in weights.items()}

    record = json.loads((run / "run.json").read_text())
    save_tensors(renamed(load_tensors(run / "models/model.pt")), run / "models/model.pt")
    keys = (
        "finished synthetic settings versions config groups data_fingerprint calibration threshold best_epoch val_auc"
    )
    record = {key: record[key] for key in keys.split()}
    flags = released_bundles(1)["fundus_resnet_fas"]["train"]["settings"].keys() - {"_target_"}
    record["settings"] = {key: record["settings"][key] for key in flags}
    record["config"]["network"] = "$@network_def.to(@device)"
    (run / "run.json").write_text(json.dumps(record | {"format_version": 1}))


def test_a_run_of_format_1_is_scored_and_exported(command, quick, pictures, tmp_path):
    run = tmp_path / "run"
    run_config("train", output_dir=run, **quick | {"views": 1, "epochs": 1, "report": False})
    to_format_1(run)
    run_config("inference", output_dir=run, manifest=pictures, predictions=tmp_path / "scores.csv")
    expected = scores(run / "predictions.csv")
    assert scores(tmp_path / "scores.csv")[expected.index].to_numpy() == pytest.approx(expected, abs=1e-4)
    command("export", run, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "run.json").read_text())["appearance"]["smallest"] == [64, 64]


def test_a_bundle_is_copied_out_of_the_package(command, tmp_path):
    command("bundle", "oct_resnet_fas", "--out", tmp_path)
    with open(config("oct_resnet_fas", "train"), "rb") as shipped:
        assert (tmp_path / "configs" / "train.json").read_bytes() == shipped.read()
    with pytest.raises(SystemExit, match="The bundles are fundus_densenet_fas"):
        command("bundle", "oct", "--out", tmp_path / "other")


def test_a_bundle_that_is_there_already_is_accepted_unless_it_was_edited(command, tmp_path, capsys):
    for _ in range(2):
        command("bundle", "oct_resnet_fas", "--out", tmp_path)
    assert capsys.readouterr().out.count("Train it with") == 2
    (tmp_path / "configs" / "train.json").write_text("{}")
    with pytest.raises(SystemExit, match="already there"):
        command("bundle", "oct_resnet_fas", "--out", tmp_path)
    assert (tmp_path / "configs" / "train.json").read_text() == "{}"
