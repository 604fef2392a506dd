"""A user's own network, preprocessing and loss, and MONAI's own tools on a run."""

import json
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import config, run_config
from dicom_files import ophthalmic, save
from monai.bundle import ckpt_export
from monai.networks.nets import DenseNet
from monai.transforms import Resize
from test_export import run_inputs
from test_training import interrupt

from fas_monai import InputError
from fas_monai.images.decode import decode

SMALL = {"spatial_dims": 2, "out_channels": 2, "init_features": 8, "growth_rate": 4, "block_config": [1, 1]}
RESIZE = {"_target_": "Resized", "keys": "image", "spatial_size": "$@settings.image_size"}
TWICE = {"_target_": "RepeatChanneld", "keys": "image", "repeats": 2}
WIDE = {
    "_target_": "timm.models.VisionTransformer",
    "img_size": [32, 48],
    "num_classes": 1,
    "depth": 1,
    "embed_dim": 12,
}
OWN = {
    "network_def": {"_target_": "DenseNet", "in_channels": 1, **SMALL},
    "preprocessing": {
        "_target_": "Compose",
        "transforms": [{"_target_": "own_code.GreenOnlyd", "keys": "image"}, RESIZE],
    },
    "loss": {"_target_": "torch.nn.CrossEntropyLoss"},
}


def scores(path):
    return pd.read_csv(path).set_index("image")["probability"]


def test_own_parts_go_from_training_through_export_to_deployment(tiny, pictures, command, tmp_path):
    folder, model = tmp_path / "run", tmp_path / "model"
    run_config("train", output_dir=folder, **tiny | OWN | {"learning_rate": 0.02})
    expected = scores(folder / "predictions.csv")

    weights = torch.load(folder / "models" / "model.pt")
    network = DenseNet(in_channels=1, **SMALL).eval()
    network.load_state_dict({key[8:]: value for key, value in weights.items() if key.startswith("network.")})
    green = [Resize((32, 32))(torch.from_numpy(decode(pictures.parent / name, 2)[1:2])) for name in expected.index]
    logits = network(torch.stack(green).as_tensor().half().float()).detach().diff(dim=1)[:, 0]
    by_hand = (logits * weights["calibration"][0] + weights["calibration"][1]).sigmoid().numpy()
    assert expected.std() > 0.01 and by_hand == pytest.approx(expected, abs=1e-4)

    command("export", folder, "--out", model)
    card = (model / "docs" / "README.md").read_text(encoding="utf-8")
    assert "DenseNet was trained" in card and "GreenOnlyd" in card and "test_resnet" not in card
    run_config("inference", output_dir=model, manifest=pictures, predictions=tmp_path / "p.csv")
    assert scores(tmp_path / "p.csv")[expected.index].to_numpy() == pytest.approx(expected, abs=1e-4)

    pytest.importorskip("highdicom")
    from fas_monai.deploy import ExportedModel

    file = save(ophthalmic(np.load(pictures.parent / expected.index[0])), tmp_path / "dicom" / "eye.dcm")
    (result,) = ExportedModel(model).predictor.predict([file])
    assert torch.tensor(result.logits).sigmoid().item() == pytest.approx(expected.iloc[0], abs=1e-4)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_shared_cache_tells_one_preprocessing_from_another(frozen, tiny, tmp_path):
    def predictions(name, gamma, cache):
        step = {"_target_": "AdjustContrastd", "keys": "image", "gamma": gamma}
        flags = {"preprocessing": [RESIZE, step], "cache_dir": tmp_path / cache, "frozen": frozen, "epochs": 1}
        run_config("train", output_dir=tmp_path / name, **tiny | flags)
        return scores(tmp_path / name / "predictions.csv")

    first, second, alone = predictions("a", 1, "shared"), predictions("b", 3, "shared"), predictions("c", 3, "own")
    assert second.equals(alone) and not np.allclose(first, second)


def test_an_own_loss_is_the_one_that_is_weighted_and_a_run_continues_only_with_it(tiny, tmp_path, monkeypatch):
    focal = {"loss": {"_target_": "FocalLoss", "gamma": 2}}
    interrupt(monkeypatch, output_dir=tmp_path, **tiny | focal)
    with pytest.raises(InputError, match="differs in loss"):
        run_config("train", output_dir=tmp_path, **tiny)
    run_config("train", output_dir=tmp_path, **tiny | focal)
    # An untrained network gives every image 0.5, where the focal loss is a quarter of the cross-entropy.
    assert pd.read_csv(tmp_path / "history.csv")["fas_unweighted_loss"][0] == pytest.approx(np.log(2) / 4, rel=0.1)


def test_a_network_written_as_a_call_is_stored(tiny, tmp_path):
    call = "$monai.networks.nets.DenseNet(2, 3, 1, init_features=8, growth_rate=4, block_config=(1, 1))"
    run_config(
        "train", output_dir=tmp_path / "run", **tiny | {"network_def": call, "method": "adversarial", "views": 2}
    )
    run_config("evaluate", output_dir=tmp_path / "run", replicates=20)
    again = scores(tmp_path / "run_eval" / "predictions.csv")
    assert again.to_numpy() == pytest.approx(scores(tmp_path / "run" / "predictions.csv"), abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"network_def": OWN["network_def"]}, r"cannot take a batch of shape \(2, 3, 32, 32\)"),
        ({"network_def": OWN["network_def"] | {"in_channels": 3, "out_channels": 5}}, r"and gave \(2, 5\)"),
        ({"preprocessing": [{"_target_": "LoadImaged", "keys": "image"}]}, "Leave LoadImaged out"),
        ({"preprocessing": [{"_target_": "RandFlipd", "keys": "image"}]}, "move RandFlipd to 'augment'"),
        ({"preprocessing": [{"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x"}]}, "is a function"),
        ({"loss": "$lambda logits, y: logits * y"}, "must be lower for right logits"),
        ({"network_def": {"_target_": "DenseNet12"}}, "names DenseNet12"),
        ({"network_def": "$torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 1))"}, "is a Sequential"),
        ({"preprocessing": [RESIZE, TWICE]}, "cannot take what 'preprocessing' gives"),
        ({"preprocessing": [RESIZE | {"spatial_size": [32, 48]}]}, "what 'augment' makes"),
        (
            {"preprocessing": [RESIZE | {"spatial_size": [32, 48]}], "augment": [], "views": 4, "network_def": WIDE},
            "--views 1",
        ),
        ({"network_def#backbone": "resnet10t"}, "with --backbone"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_part_that_could_not_be_stored_or_trained_is_refused_before_an_epoch(flags, message, tiny, tmp_path):
    with pytest.raises(InputError, match=message):
        run_config("train", output_dir=tmp_path, **tiny | flags)
    assert not (tmp_path / "run.json").exists()


def test_the_file_that_a_network_started_from_is_not_needed_again(tiny, command, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=1).state_dict(), start := tmp_path / "start.pt")
    network = {
        "_target_": "timm.create_model",
        "model_name": "test_resnet",
        "num_classes": 1,
        "checkpoint_path": str(start),
    }
    run_config("train", output_dir=tmp_path / "run", network_def=network, **tiny | {"epochs": 1})
    start.unlink()
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    stored = (tmp_path / "model" / "run.json").read_text()
    assert "start.pt" not in stored and json.loads(stored)["design"]["head"] == "fc"


def test_a_record_cannot_make_a_model_run_a_function(exported, pictures, tmp_path):
    model, mark = shutil.copytree(exported, tmp_path / "model"), tmp_path / "made"
    record = json.loads((model / "run.json").read_text(encoding="utf-8"))
    for key in ("preprocessing", "network"):
        (model / "run.json").write_text(json.dumps(record | {key: {"_target_": "os.mkdir", "path": str(mark)}}))
        with pytest.raises(InputError, match="so it is not run"):
            run_config("inference", output_dir=model, manifest=pictures)
    assert not mark.exists()


def test_ckpt_export_takes_a_frozen_run(tiny, pictures, tmp_path):
    run_config("train", output_dir=tmp_path, **tiny | {"frozen": True, "learning_rate": 0.02})
    files = {
        "meta_file": config("fundus_resnet_fas", "metadata"),
        "config_file": config("fundus_resnet_fas", "inference"),
    }
    ckpt_export(
        "network_def", str(tmp_path / "m.ts"), str(tmp_path / "models" / "model.pt"), output_dir=str(tmp_path), **files
    )
    images, expected = run_inputs(tmp_path, pictures)
    assert torch.jit.load(tmp_path / "m.ts")(images).sigmoid()[:, 0].tolist() == pytest.approx(expected, abs=1e-4)


def test_mlflow_tracks_a_run_whatever_its_groups_are_called(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    run_config("train", output_dir=tmp_path / "run", tracking="mlflow", **tiny | {"attribute": "group+sex"})
    run_config("inference", output_dir=tmp_path / "run", tracking="mlflow", manifest=tiny["manifest"])
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path / 'run' / 'mlruns.db'}")
    runs = client.search_runs([client.get_experiment_by_name("monai_experiment").experiment_id])
    (tracked,) = (run for run in runs if "val_auc" in run.data.metrics)
    logged = [metric.value for metric in client.get_metric_history(tracked.info.run_id, "val_auc")]
    assert logged == pytest.approx(pd.read_csv(tmp_path / "run" / "history.csv")["val_auc"].tolist())
    assert "fas_weight_minority _ F" in tracked.data.metrics and tracked.info.status == "FINISHED"
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        run_config("train", output_dir=tmp_path / "other", tracking="mlflow", epoch=1, **tiny)


def test_validation_follows_its_interval_and_its_handlers_and_leaves_no_hook(tiny, tmp_path):
    hook, saver = sys.excepthook, {"_target_": "MetricsSaver", "save_dir": str(tmp_path / "own")}
    flags = tiny | {"epochs": 3, "val_interval": 2, "validate#handlers": [saver], "report": True}
    run_config("train", output_dir=tmp_path / "run", **flags)
    history = pd.read_csv(tmp_path / "run" / "history.csv")
    assert history["val_auc"].notna().tolist() == [False, True, True] and (tmp_path / "own" / "metrics.csv").exists()
    assert json.loads((tmp_path / "run" / "run.json").read_text())["best_epoch"] == history["val_auc"].idxmax() + 1
    assert sys.excepthook is hook
