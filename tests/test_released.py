"""What earlier releases stored, as `released/make.py` wrote it."""

import json
import tarfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import torch
from conftest import config, run_config
from monai.bundle import ConfigParser, create_workflow, run

from fas_monai import InputError
from fas_monai.runs import TrainedModel
from fas_monai.runs.folder import FORMAT_VERSION
from tests.released.make import FLAGS, ROOT, thin_weights

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.tar.xz"))


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(root, filter="data")
    for path in root.glob("*/run.json"):
        path.write_text(path.read_text().replace(ROOT, json.dumps(str(root))[1:-1]))
    return root


def scores(path):
    return pd.read_csv(path, index_col="image")["probability"]


def test_todays_format_is_stored():
    assert f"format{FORMAT_VERSION}.tar.xz" in [path.name for path in ARCHIVES]


def test_a_run_and_its_export_give_the_stored_probabilities(stored, command, tmp_path):
    expected = scores(stored / "run" / "predictions.csv")
    assert expected.std() > 0.01
    command("export", stored / "run", "--out", tmp_path / "again")
    today = {"config_file": config("fundus_resnet_fas", "inference"), "output_dir": str(stored / "run")}
    exports = [
        {"config_file": str(path / "configs" / "inference.json")} for path in (stored / "export", tmp_path / "again")
    ]
    for flags in (today, *exports):
        run(**flags, manifest=str(stored / "manifest.csv"), predictions=str(tmp_path / "p.csv"), device="cpu")
        assert scores(tmp_path / "p.csv")[expected.index].to_numpy() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("bundle", ["stored", "today's"])
def test_an_unfinished_run_continues(bundle, stored, tmp_path, monkeypatch):
    # Another CPU rounds the prepared pictures otherwise, and the run's cache is not in the archive.
    monkeypatch.setattr("fas_monai.runs.training.check_same_data", lambda *_: None)
    for name in ("run.json", "checkpoint.pt"):
        (tmp_path / name).write_bytes((stored / "unfinished" / name).read_bytes())
    first_epoch = torch.load(tmp_path / "checkpoint.pt")["history"][0]
    file = stored / "bundle" / "configs" / "train.json" if bundle == "stored" else config("fundus_resnet_fas", "train")
    paths = {"manifest": stored / "manifest.csv", "weights": stored / "start.pt", "output_dir": tmp_path}
    began = json.loads((tmp_path / "run.json").read_text())["settings"]
    flags = FLAGS | {key: str(path) for key, path in paths.items()}
    workflow = create_workflow(config_file=str(file), report=False, **flags)
    workflow.run()
    fas, ended = workflow.parser.get_parsed_content("fas"), json.loads((tmp_path / "run.json").read_text())["settings"]
    assert fas.beta_step == ended["fas_beta_step"] == began.get("fas_beta_step", 0.02)
    assert fas.beta_bound == ended["fas_beta_bound"] == began.get("fas_beta_bound", 2.5)
    history = pd.read_csv(tmp_path / "history.csv")
    assert len(history) == 2 and history.iloc[0].to_dict() == pytest.approx(first_epoch)
    assert TrainedModel(tmp_path).finished


def test_a_run_of_eight_epochs_with_fixed_early_layers_ends_as_it_would_have(quick, tmp_path):
    thin_weights(tmp_path / "start.pt")
    flags = {key: quick[key] for key in ("manifest", "attribute", "image_size", "amp")}
    flags |= {"weights": tmp_path / "start.pt", "report": False, "views": 1, "batch_size": 36}
    old = {"epochs": 8, "freeze_early": True}
    run_config("train", output_dir=tmp_path / "whole", **flags | old)
    with patch("fas_monai.runs.epochs.write_history", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run_config("train", output_dir=tmp_path / "cut", **flags | old)
    with pytest.raises(InputError, match=r"epochs \(it was 8\)"):
        run_config("train", output_dir=tmp_path / "cut", epochs=7, **flags)
    run_config("train", output_dir=tmp_path / "cut", **flags)
    for name in ("history.csv", "predictions.csv"):
        assert (tmp_path / "cut" / name).read_text() == (tmp_path / "whole" / name).read_text()


@pytest.mark.parametrize(
    ("flags", "epochs", "freeze_early"),
    [
        ({}, 7, False),
        ({"method": "transfer", "transfer_epochs": 7}, 8, False),
        ({"backbone": "resnet50"}, 8, True),
        ({"frozen": True}, 8, True),
        ({"manifest": None}, 8, True),
    ],
)
def test_only_a_fine_tuned_resnet18_trains_every_layer(flags, epochs, freeze_early, pictures):
    parser = ConfigParser()
    parser.read_config(config("fundus_resnet_fas", "train"))
    parser.update({"manifest": str(pictures), "attribute": "group"} | flags)
    settings = parser.get_parsed_content("settings")
    assert (settings.epochs, settings.freeze_early) == (epochs, freeze_early)
