import json
from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from conftest import ROOT, bundle_command, config, run_config, slow
from monai.bundle import ConfigWorkflow, ckpt_export, verify_metadata, verify_net_in_out
from sklearn.metrics import roc_auc_score

from fas_monai.networks import Classifier

BUNDLES = ["fundus_densenet_fas", "fundus_resnet_fas", "general_resnet_fas", "oct_densenet_fas", "oct_resnet_fas"]


def read(bundle, name):
    return json.loads(Path(config(bundle, name)).read_text())


@pytest.mark.parametrize("bundle", BUNDLES)
def test_a_bundle_has_the_model_zoos_files_and_properties(bundle, pictures, volumes, tmp_path):
    for name in ("LICENSE", "docs/README.md", "configs/logging.conf"):
        assert (ROOT / "bundles" / bundle / name).stat().st_size
    metadata = read(bundle, "metadata")
    assert metadata["version"] in metadata["changelog"]
    data = {"manifest": str(volumes if "oct" in bundle else pictures), "attribute": "group"}
    data |= {"pretrained": False, "image_size": 32}
    for name, kind in (("evaluate", "infer"), ("inference", "infer"), ("train", "train")):
        files = {"config_file": config(bundle, name), "meta_file": config(bundle, "metadata")}
        flags = data if name == "train" else {}
        workflow = ConfigWorkflow(**files, **flags, workflow_type=kind, output_dir=str(tmp_path / "run"))
        workflow.initialize()
        assert workflow.check_properties() == []
        assert read(bundle, name)["name"] == bundle
        assert read(bundle, name)["backbone"] == read(bundle, "train")["backbone"]


@pytest.mark.parametrize("bundle", BUNDLES)
def test_metadata_fits_monais_schema(bundle, real_data, tmp_path):
    schema = real_data / "meta_schema_20240725.json"
    verify_metadata(meta_file=config(bundle, "metadata"), filepath=schema)
    (tmp_path / "broken.json").write_text(json.dumps(read(bundle, "metadata") | {"version": 1}))
    with pytest.raises(ValueError):
        verify_metadata(meta_file=str(tmp_path / "broken.json"), filepath=schema)


@pytest.mark.parametrize("bundle", [name if name == "fundus_resnet_fas" else slow(name) for name in BUNDLES])
def test_monai_verifies_and_exports_the_network(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The config takes its design from a run in the working folder, if there is one.
    files = {"meta_file": config(bundle, "metadata"), "config_file": config(bundle, "inference")}
    verify_net_in_out("network_def", device="cpu", **files)
    inference = read(bundle, "inference")
    network = Classifier(inference["backbone"], inference["spatial_dims"]).eval()
    for parameter in network.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    torch.save(network.state_dict(), tmp_path / "model.pt")
    ckpt_export("network_def", str(tmp_path / "model.ts"), str(tmp_path / "model.pt"), **files)
    image = torch.randn(2, 3, 64, 64) if inference["spatial_dims"] == 2 else torch.randn(2, 1, 32, 32, 32)
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts")(image), network(image))


@pytest.mark.parametrize(
    "flags",
    [pytest.param([], marks=pytest.mark.slow, id="as typed"), pytest.param(["--backbone", "test_resnet"], id="small")],
)
def test_the_first_command_of_the_readme_works_offline_from_any_folder(flags, tmp_path):
    done = bundle_command(
        "run", "--config_file", config("oct_densenet_fas", "train"), *flags, cwd=tmp_path, fresh=not flags
    )
    assert done.returncode == 0, done.stderr
    assert "SYNTHETIC" in done.stdout and "minority" in done.stdout and "Epoch [1/" in done.stderr
    run = tmp_path / "runs" / "oct_densenet_fas"
    rows = pd.read_csv(run / "predictions.csv")
    assert roc_auc_score(rows["label"], rows["probability"]) >= 0.80
    assert "SYNTHETIC" in (run / "report.html").read_text()


@pytest.mark.slow
def test_the_fundus_densenet_bundle_trains(quick, tmp_path):
    flags = {key: value for key, value in quick.items() if key != "backbone"} | {"epochs": 1, "batch_size": 36}
    run_config("train", "fundus_densenet_fas", output_dir=tmp_path, report=False, **flags)
    assert pd.read_csv(tmp_path / "predictions.csv")["probability"].nunique() > 1


@pytest.mark.slow
@pytest.mark.parametrize("bundle", ["fundus_densenet_fas", "fundus_resnet_fas", "general_resnet_fas", "oct_resnet_fas"])
def test_the_other_bundles_learn_the_phantoms(bundle, tmp_path):
    run_config("train", bundle, output_dir=tmp_path / "run", replicates=50)
    rows = pd.read_csv(tmp_path / "run" / "predictions.csv")
    assert roc_auc_score(rows["label"], rows["probability"]) >= 0.80


def test_a_misspelt_override_is_one_line_and_a_failure(tmp_path):
    done = bundle_command("run", "--config_file", config("oct_resnet_fas", "train"), "--epoch", 1, cwd=tmp_path)
    assert done.returncode and "Traceback" not in done.stderr
    assert "no key 'epoch'. Did you mean 'epochs'?" in done.stderr


def test_missing_imagenet_weights_name_the_way_on(pictures, tmp_path):
    flags = ["--manifest", pictures, "--attribute", "group", "--backbone", "resnet14t"]
    done = bundle_command("run", "--config_file", config("fundus_resnet_fas", "train"), *flags, cwd=tmp_path)
    assert done.returncode and "Traceback" not in done.stderr
    assert "--pretrained false" in done.stderr


def test_a_local_file_of_weights_is_loaded(tmp_path):
    stored = timm.create_model("resnet18").state_dict()
    torch.save(stored, tmp_path / "resnet18.pth")
    network = Classifier("resnet18", 2, pretrained=True, weights=tmp_path / "resnet18.pth")
    assert torch.equal(network.backbone.conv1.weight, stored["conv1.weight"])
