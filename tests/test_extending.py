"""A method, a flag or a bundle is one change."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from conftest import ROOT, config, run_config
from manual_pages import blocks
from monai.bundle import run
from pydantic import create_model
from test_training import interrupt

from fas_monai import InputError
from fas_monai.methods import METHODS
from fas_monai.training.bundle import generate
from fas_monai.training.settings import SETTINGS


@pytest.fixture(autouse=True)
def only_the_shipped_methods_stay():
    before = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(before)


def test_the_committed_bundles_and_the_page_of_flags_are_fresh():
    files = generate.generated(ROOT)
    stale = [path for path, text in files.items() if not path.exists() or path.read_text(encoding="utf-8") != text]
    assert stale == [], "Run: python -m fas_monai.training.bundle.generate"
    assert {path for path in (ROOT / "bundles").glob("*/*/*") if path.parent.name != "runs"} <= set(files)


def test_the_training_config_holds_little_logic():
    text = Path(config("fundus_resnet_fas", "train")).read_text()
    logic = [found for found in re.findall(r'"\$(.*?)"', text) if not re.fullmatch(r"import .*|@[\w#.]+", found)]
    assert 0 < len(logic) <= 25 and sum(bool(re.search(r"\b(if|and|or|not)\b", own)) for own in logic) <= 3


@pytest.mark.usefixtures("forked_workers")
def test_the_method_of_the_guide_trains_by_its_flag_and_in_a_study(reader, tiny, command, monkeypatch):
    monkeypatch.chdir(reader.after(page := "adding-a-method.md").folder)
    assert len(blocks(page, "python")[0].splitlines()) < 60
    assert json.loads(Path("runs/reweight/run.json").read_text())["settings"]["reweight_power"] == 0.5
    with pytest.raises(InputError, match="--reweight_power is -1"):
        run_config("train", plugin="reweight.py", method="reweight", reweight_power=-1, **tiny)
    del METHODS["reweight"]
    command("export", "runs/reweight", "--out", "model", "--finding", "synthetic lesions")

    rows = pd.read_csv("data.csv", dtype=str)  # Groups of one size would get equal weights.
    rows.drop(rows.query("split == 'train' and sex == 'M'").index[::2]).to_csv("data.csv", index=False)
    study = yaml.safe_load(blocks(page, "yaml")[0]) | {"backbones": "test_resnet", "replicates": 20, "umap": False}
    study["settings"] |= {"pretrained": False, "frozen": True, "image_size": 32, "epochs": 2}
    study["tune"]["reweight_power"][0] = 0
    Path("study.yaml").write_text(yaml.safe_dump(study))
    command("study", "study.yaml", "--out", "study", "--workers", "1")
    runs = pd.read_csv("study/runs.csv").fillna("").set_index("settings")["run"]
    plain, neutral, weighted = (
        pd.read_csv(Path("study", runs[key], "predictions.csv"))["probability"]
        for key in ("", "reweight_power 0", "reweight_power 1")
    )
    assert np.allclose(plain, neutral, atol=1e-5) and not np.allclose(plain, weighted, atol=1e-4)


WRAPPER = """
from fas_monai.methods import Method, register
from fas_monai.networks import Calibrated

class Doubled(Calibrated):
    def __init__(self, network):
        super().__init__(network.design)
        self.network = network

    def forward(self, image):
        return self.calibrated(2 * self.network(image))

@register
class Doubling(Method):
    name = "doubling"

    def wrap(self, network, num_groups):
        return Doubled(network)
"""


def test_a_wrapper_must_calibrate_and_its_code_must_not_change_within_a_run(tiny, tmp_path, monkeypatch):
    flags = tiny | {"plugin": (file := tmp_path / "doubling.py"), "method": "doubling", "output_dir": tmp_path / "run"}
    file.write_text(WRAPPER.replace("self.calibrated(", "("))
    with pytest.raises(InputError, match=r"return self.calibrated"):
        run_config("train", **flags)
    file.write_text(WRAPPER)
    interrupt(monkeypatch, **flags)
    file.write_text(WRAPPER.replace("2 *", "30 *"))
    with pytest.raises(InputError, match="the code of its --plugin"):
        run_config("train", **flags)


def test_a_new_field_is_a_flag_of_every_bundle(monkeypatch):
    monkeypatch.setitem(SETTINGS, "train", create_model("More", __base__=SETTINGS["train"], warm_up=(int, 3)))
    trains = [text for path, text in generate.generated(ROOT).items() if path.name == "train.json"]
    assert [json.loads(text)["warm_up"] for text in trains] == [3] * 5


def test_one_more_entry_in_the_source_is_a_bundle_that_trains_and_exports(tiny, command, tmp_path, monkeypatch):
    source = shutil.copytree(generate.SOURCE, tmp_path / "source")
    with (source / "bundles.yaml").open("a") as file:
        file.write("\nfundus_tiny_fas:\n  <<: *fundus\n  network: tiny ResNet\n")
        file.write("  flags: {spatial_dims: 2, backbone: test_resnet, batch_size: 8, learning_rate: 0.001}\n")
    monkeypatch.setattr(generate, "SOURCE", source)
    shutil.copy(ROOT / "LICENSE", tmp_path)
    for path, text in generate.generated(tmp_path).items():
        generate.write_text(path, text)
    flags = {key: value for key, value in tiny.items() if key != "backbone"} | {"output_dir": str(tmp_path / "run")}
    run(config_file=str(tmp_path / "bundles" / "fundus_tiny_fas" / "configs" / "train.json"), **flags)
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    settings = json.loads((tmp_path / "model" / "run.json").read_text())["settings"]
    assert (settings["bundle"], settings["backbone"], settings["batch_size"]) == ("fundus_tiny_fas", "test_resnet", 8)
