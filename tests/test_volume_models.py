"""`--volume`, inflated weights, and a volume's preprocessing."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import run_config, slow
from dicom_files import ophthalmic, save
from monai.bundle import ConfigParser, ckpt_export, verify_net_in_out
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F

from fas_monai.core.errors import refusal_in
from fas_monai.core.shipped import shipped_config
from fas_monai.core.tensors import padded
from fas_monai.images.admission import Admission, describe, examine
from fas_monai.images.kinds import kind_named
from fas_monai.images.transforms import PrepareRetinad
from fas_monai.networks import Classifier, Design, slices
from fas_monai.networks.cpu_inference import can_optimise, optimised_backbone, with_backbone
from fas_monai.runs import RunFolder, TrainedModel
from fas_monai.runs.migrations import studies
from fas_monai.runs.migrations.configs import released_bundles
from fas_monai.workflows.study.grid import Grid
from fas_monai.workflows.study.spec import Study

OCT = kind_named("oct_volume")


def settings(config=None, **flags):
    parser = ConfigParser(config or shipped_config("oct_resnet_fas", "train"))
    parser.update({key: str(value) if key == "manifest" else value for key, value in flags.items()})
    return parser.get_parsed_content("settings")


def repeat_at_the_ends(network):
    """Pad the B-scans with copies in place of zeros, as if the volume went on for ever."""
    for conv in (module for module in network.modules() if isinstance(module, nn.Conv3d)):
        ends, conv.padding = (0, 0, 0, 0, *conv.padding[:1] * 2), (0, *conv.padding[1:])
        conv.register_forward_pre_hook(lambda _, inputs, ends=ends: F.pad(inputs[0], ends, mode="replicate"))


@pytest.mark.parametrize("name", ["resnet18", slow("densenet121")])
def test_an_inflated_network_sees_repeated_b_scans_as_the_2d_network_sees_one(name, tmp_path):
    torch.manual_seed(0)
    flat = timm.create_model(name).eval()
    for norm in (module for module in flat.modules() if isinstance(module, nn.BatchNorm2d)):
        for values in (norm.weight.data, norm.running_var):
            values.uniform_(0.5, 1.5)
        for values in (norm.bias.data, norm.running_mean):
            values.normal_(0, 0.1)
    torch.save(flat.state_dict(), tmp_path / "flat.pt")
    network, scan = Classifier(name, 3, True, tmp_path / "flat.pt").eval(), torch.randn(1, 1, 32, 64)
    repeat_at_the_ends(network)
    with torch.no_grad():
        expected = flat.forward_features(scan.expand(-1, 3, -1, -1)).mean(dim=[2, 3])
        found = network.encode(scan[:, :, None].expand(-1, -1, 32, -1, -1))
    assert expected.std() > 0.01
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 * float(expected.std()))


def test_new_runs_get_the_new_defaults_and_a_stored_config_keeps_its_own(volumes):
    def chosen(config=None, **flags):
        found = settings(config, attribute="group", **flags)
        return found.pretrained, found.preprocess, found.volume

    assert chosen(manifest=volumes) == (True, "retina", None)
    assert chosen(manifest=volumes, volume="slices") == (True, "retina", "slices")
    assert chosen() == (False, "contrast", None)
    assert chosen(released_bundles(4)["oct_resnet_fas"]["train"], manifest=volumes) == (False, "contrast", None)


def test_a_finished_study_of_random_weights_on_whole_frames_stays_finished(volumes, tmp_path):
    def grid(*seeds):
        flags = {"bundle": "oct_resnet_fas", "methods": "plain", "attributes": "group", "seeds": list(seeds)}
        return Grid(Study(settings={"manifest": str(volumes)}, **flags), tmp_path, tmp_path)

    (today,), released = grid(0)._recipes.values(), released_bundles(4)["oct_resnet_fas"]["train"]
    then = settings(released, manifest=volumes, method="plain").model_dump(include={"pretrained", "preprocess"})
    name = studies._name_in_format_4(replace(today, settings=today.settings | then), released)
    (folder := RunFolder(tmp_path / "runs" / name)).path.mkdir(parents=True)
    folder.predictions.touch(), folder.validation.touch()
    record = {"format_version": 4, "finished": True, "settings": {"method": "plain"}, "preprocessing": None}
    folder.record.write_text(json.dumps(record))
    assert list(grid(0).runs) == [name] and name not in grid(0, 1).runs


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"volume": "3d", "backbone": "test_resnet"}, "--volume 3d takes --backbone densenet121 or resnet18"),
        ({"volume": "channels", "frozen": True}, "pass --volume slices"),
        ({"volume": "slices", "image_size": [32, 64, 64]}, "ROWS,COLUMNS"),
        ({"volume": "slices", "preprocess": "contrast"}, "needs --preprocess retina"),
    ],
)
def test_flags_that_do_not_fit_the_volume_are_refused(flags, message):
    with pytest.raises(RuntimeError) as raised:
        settings(**flags)
    assert message in str(refusal_in(raised.value))


def test_channels_takes_the_2d_form_of_a_network_that_has_both():
    network = Classifier("resnet18", 3, design=Design([8, 32, 32], volume="channels"))
    assert not any(isinstance(module, nn.Conv3d) for module in network.modules())
    assert network(torch.randn(2, 1, 8, 32, 32)).shape == (2, 1)


@pytest.mark.parametrize("pixels", [slices._PIXELS, 3 * 32 * 32])
def test_slices_pool_each_volume_s_own_b_scans_in_any_batch_and_in_chunks(pixels, monkeypatch):
    monkeypatch.setattr(slices, "_PIXELS", pixels)
    torch.manual_seed(0)
    network = Classifier("test_resnet", 3, design=Design([32, 32], volume="slices")).eval()
    flat, scans = network.backbone.network, [torch.randn(1, count, 32, 32) for count in (2, 7, 4)]
    each = [flat(volume[0, :, None].expand(-1, 3, -1, -1)) for volume in scans]
    expected = torch.stack([torch.cat([features.mean(0), features.amax(0)]) for features in each])
    found = network.encode(torch.stack(padded(scans)).flip(2))  # A flip puts the padding first.
    torch.testing.assert_close(found, expected)
    first = next(flat.parameters())
    gradients = [torch.autograd.grad(features.square().sum(), first)[0] for features in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_the_faster_copy_for_a_cpu_pools_slices_alike():
    torch.manual_seed(0)
    network = Classifier("test_resnet", 3, design=Design([32, 32], volume="slices")).eval()
    assert can_optimise(network) == torch.backends.mkldnn.is_available()
    faster = with_backbone(network, optimised_backbone(network)) if can_optimise(network) else network
    with torch.no_grad():
        for volume in (torch.randn(1, 1, count, 32, 32) for count in (5, 2)):
            torch.testing.assert_close(faster.encode(volume), network.encode(volume), rtol=1e-4, atol=1e-4)


def layered(top, rows=128):
    """A synthetic volume of eight B-scans whose retina fills the 24 rows from `top`."""
    rng, scans = np.random.default_rng(0), np.full((8, rows, 96), 0.1, np.float32)
    scans[:, top : top + 24] = np.repeat([0.7, 0.4, 0.5, 0.8], 6)[:, None]
    return scans + rng.normal(0, 0.02, scans.shape).astype(np.float32)


def test_a_volume_is_prepared_alike_at_any_depth_and_brightness_and_with_wedges_or_a_blink():
    def prepared(scans, preprocess="retina"):
        return PrepareRetinad("image", (8, 32, 32), preprocess)({"image": scans[None]})["image"][0, 1:]

    usual, other = layered(30), 0.6 * layered(80) + 0.1
    other[0] = np.random.default_rng(1).normal(0.16, 0.012, other[0].shape)
    other[3:6, :20] = 1
    assert np.corrcoef(prepared(usual).flatten(), prepared(other).flatten())[0, 1] > 0.97
    assert np.corrcoef(prepared(usual, "contrast").flatten(), prepared(other, "contrast").flatten())[0, 1] < 0.1
    assert (prepared(usual).mean(dim=[0, 2]) > prepared(usual).min() + 1).float().mean() > 0.7


def test_real_macular_volumes_are_admitted_with_severe_oedema_and_wedges(real_data):
    found = {name: examine([real_data / "oct_macula" / name], OCT).measurements for name in ("dme", "amd", "healthy")}
    for size in ((32, 64, 64), (128, 256)):
        for training in ([], ["healthy"], ["amd"], ["dme"], list(found)):
            model = Admission(size, describe([found[name] for name in training]), image_kind=OCT.name)
            assert [str(model.judge(volume)) for volume in found.values()] == ["ok"] * 3


@pytest.fixture(scope="module")
def uneven(volumes, tmp_path_factory):
    """The manifest of synthetic volumes with 3 to 8 B-scans."""
    folder, rows = tmp_path_factory.mktemp("uneven"), pd.read_csv(volumes)
    for index, name in enumerate(rows["image"]):
        np.save(folder / name, np.load(volumes.parent / name)[12 : 15 + index % 6])
    rows.to_csv(folder / "uneven.csv", index=False)
    return folder / "uneven.csv"


@pytest.fixture(scope="module", params=[False, slow(True)], ids=["fine-tuned", "frozen"])
def sliced(request, tiny, uneven, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sliced") / "run"
    flags = {"manifest": uneven, "volume": "slices", "frozen": request.param, "batch_size": 4, "epochs": 1}
    run_config("train", "oct_resnet_fas", output_dir=folder, **tiny | flags)
    return folder


def test_a_model_of_slices_scores_any_number_of_b_scans_as_its_test_split(sliced, uneven, volumes, tmp_path):
    model, tested = TrainedModel(sliced), pd.read_csv(sliced / "predictions.csv")
    assert set(tested["status"]) == {"ok"} and tested["probability"].nunique() == len(tested)
    alone = [expit(model.predict([uneven.parent / name])[0].logits[0]) for name in tested["image"]]
    assert alone == pytest.approx(tested["probability"].tolist(), abs=1e-4)
    scans = np.load(volumes.parent / tested["image"][0])[14:16]
    for copies in (1, 3, 64):
        np.save(tmp_path / f"{copies}.npy", np.repeat(scans, copies, axis=0))
    cross, six, many = model.predict([tmp_path / f"{copies}.npy" for copies in (1, 3, 64)])
    assert six.logits == pytest.approx(many.logits, abs=1e-3)
    assert str(cross.verdict).startswith("refused: it has only 2 B-scans, and the training volumes have 3 or more")


@pytest.mark.slow
def test_a_model_of_slices_passes_through_the_other_commands(sliced, uneven, command, tmp_path):
    import onnxruntime

    expected = pd.read_csv(sliced / "predictions.csv", index_col="image")["probability"]
    run_config("evaluate", "oct_resnet_fas", output_dir=sliced, eval_dir=tmp_path / "eval", replicates=20)
    run_config("inference", "oct_resnet_fas", output_dir=sliced, manifest=uneven, predictions=tmp_path / "p.csv")
    for path in (tmp_path / "eval" / "predictions.csv", tmp_path / "p.csv"):
        found = pd.read_csv(path, index_col="image")["probability"][expected.index]
        assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    command("explain", sliced, "--out", tmp_path / "why", "--replicates", 20)
    assert "B-scan " in next((tmp_path / "why").glob("*.html")).read_text()
    command("export", sliced, "--out", (export := tmp_path / "export"), "--onnx")
    assert "any number of B-scans" in (export / "docs" / "README.md").read_text()
    files = {
        "config_file": str(export / "configs" / "inference.json"),
        "meta_file": str(export / "configs" / "metadata.json"),
    }
    verify_net_in_out("network_def", device="cpu", any=3, **files)
    ckpt_export("network_def", str(tmp_path / "scripted.ts"), str(export / "models" / "model.pt"), **files)
    modules = [torch.jit.load(path) for path in (export / "models" / "model.ts", tmp_path / "scripted.ts")]
    session, read = (
        onnxruntime.InferenceSession(export / "models" / "model.onnx"),
        TrainedModel(export).predictor().read,
    )
    for name, probability in expected.items():
        image = read(uneven.parent / name).image[None].float()
        logits = [*(module(image).item() for module in modules), session.run(None, {"image": image.numpy()})[0].item()]
        assert expit(logits) == pytest.approx([probability] * 3, abs=1e-4)


@pytest.mark.slow
def test_fine_tuned_slices_learn_and_are_adapted_and_deployed(tiny, volumes, command, tmp_path):
    pytest.importorskip("holoscan")
    from fas_monai.deploy import ExportedModel, ScreeningApplication

    every = pd.read_csv(volumes.with_name("manifest.csv")).query("group == 'majority'")
    own = every.groupby(["split", "label"]).head(24)
    rows = every.drop(own.index).groupby("label").head(20).drop(columns="split")
    for index, name in enumerate([*own["image"], *rows["image"]]):
        np.save(tmp_path / name, np.load(volumes.parent / name)[index % 5 :: 2])
    own.to_csv(tmp_path / "own.csv", index=False), rows.to_csv(tmp_path / "site.csv", index=False)
    flags = {
        "manifest": tmp_path / "own.csv",
        "volume": "slices",
        "method": "plain",
        "epochs": 8,
        "learning_rate": 0.003,
    }
    run_config("train", "oct_resnet_fas", output_dir=tmp_path / "run", **tiny | flags)
    tested = pd.read_csv(tmp_path / "run" / "predictions.csv")
    assert roc_auc_score(tested["label"], tested["probability"]) > 0.8
    command(
        "adapt", tmp_path / "run", "--manifest", tmp_path / "site.csv", "--out", tmp_path / "new", "--replicates", 20
    )
    command("export", tmp_path / "new", "--out", tmp_path / "export")
    paths = [tmp_path / name for name in sorted(rows["image"])[:4]]
    for path in paths:
        save(ophthalmic(np.load(path), volume=True), tmp_path / "in" / f"{path.stem}.dcm")
    ScreeningApplication(ExportedModel(tmp_path / "export"), tmp_path / "in", tmp_path / "out").run()
    expected = [expit(result.logits[0]) for result in TrainedModel(tmp_path / "new").predict(paths)]
    found = pd.read_csv(tmp_path / "out" / "results.csv").sort_values("file")["probability"]
    assert found.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_frozen_model_of_transformers_takes_slices(tiny, uneven, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(config).save_pretrained(tmp_path / "dino")
    flags = {"manifest": uneven, "volume": "slices", "frozen": True, "backbone": tmp_path / "dino", "pretrained": True}
    run_config("train", "oct_resnet_fas", output_dir=tmp_path / "run", **tiny | flags | {"image_size": [32, 42]})
    tested = pd.read_csv(tmp_path / "run" / "predictions.csv")
    results = TrainedModel(tmp_path / "run").predict([uneven.parent / name for name in tested["image"]])
    assert [expit(result.logits[0]) for result in results] == pytest.approx(tested["probability"].tolist(), abs=1e-4)
