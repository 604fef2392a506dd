import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, bundle_command, config, run_config
from hypothesis import given
from hypothesis import strategies as st
from monai.bundle import ConfigParser, ckpt_export, run, verify_metadata
from sklearn.metrics import roc_auc_score

from fas_monai.core.errors import InputError, refusal_in
from fas_monai.images.transforms import LoadImageFiled, PrepareRetinad
from fas_monai.workflows.export.disclosure import may_show


def run_inputs(trained, pictures, preprocess="contrast"):
    rows = pd.read_csv(trained / "predictions.csv")
    load, prepare = LoadImageFiled("image", 2), PrepareRetinad("image", (32, 32), preprocess)
    images = [prepare(load({"image": pictures.parent / name}))["image"] for name in rows["image"]]
    return torch.stack(images), rows.filter(like="probability").iloc[:, 0].to_numpy()


def contents(folder):
    for path in folder.rglob("*"):
        if path.suffix in (".ts", ".pt"):
            with zipfile.ZipFile(path) as archive:
                yield from (name.encode() + archive.read(name) for name in archive.namelist())
        elif path.is_file():
            yield path.read_bytes()


def assert_private(folder, *secrets):
    secrets = [str(secret).encode() for secret in (ROOT, Path(torch.__file__).parents[1], "synthetic_0", *secrets)]
    assert not {secret for content in contents(folder) for secret in secrets if secret in content}


def test_a_moved_bundle_scores_offline_from_any_folder(exported, trained, pictures, tmp_path):
    moved = shutil.copytree(exported, tmp_path / "elsewhere" / "model")
    flags = ["--manifest", pictures, "--predictions", "scores.csv"]
    done = bundle_command(
        "run", "--config_file", moved / "configs" / "inference.json", *flags, cwd=tmp_path, fresh=True
    )
    assert done.returncode == 0, done.stderr
    both = pd.read_csv(trained / "predictions.csv").merge(pd.read_csv(tmp_path / "scores.csv"), on="image")
    assert len(both) == 24 and both["probability_y"].to_numpy() == pytest.approx(both["probability_x"], abs=1e-4)


def test_a_hospital_audits_the_exported_bundle(exported, trained, pictures, tmp_path):
    run(config_file=str(exported / "configs" / "evaluate.json"), manifest=str(pictures), eval_dir=str(tmp_path))
    scores = [pd.read_csv(folder / "predictions.csv")["probability"].to_numpy() for folder in (trained, tmp_path)]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4) and (tmp_path / "report.html").exists()


def test_torchscript_and_onnx_give_the_runs_probabilities(command, trained, pictures, tmp_path):
    import onnxruntime

    command("export", trained, "--out", tmp_path, "--onnx", "--groups", "sex")
    assert "| sex | F |" in (tmp_path / "docs" / "README.md").read_text(encoding="utf-8")
    images, expected = run_inputs(trained, pictures)
    scripted = torch.jit.load(tmp_path / "models" / "model.ts")(images).detach()
    session = onnxruntime.InferenceSession(tmp_path / "models" / "model.onnx", providers=["CPUExecutionProvider"])
    for logits in (scripted, torch.from_numpy(session.run(None, {"image": images.numpy()})[0])):
        assert logits.sigmoid()[:, 0].numpy() == pytest.approx(expected, abs=1e-4)
    assert_private(tmp_path, tmp_path.parent, trained.parent.parent)


def test_ckpt_export_gives_the_same_model_from_any_folder(exported, trained, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inference, weights = str(exported / "configs" / "inference.json"), str(exported / "models" / "model.pt")
    ckpt_export("network_def", "model.ts", weights, config_file=inference)
    images, expected = run_inputs(trained, pictures)
    assert torch.jit.load("model.ts")(images).sigmoid()[:, 0].tolist() == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="pass --output_dir"):
        ckpt_export("network_def", "other.ts", weights, config_file=config("fundus_resnet_fas", "inference"))
    parser = ConfigParser(ConfigParser.load_config_file(inference))
    with pytest.raises(RuntimeError) as raised:
        parser.get_parsed_content("network_def")
    assert "set 'bundle_root'" in str(refusal_in(raised.value))


def test_the_metadata_fits_monais_schema(exported, real_data):
    verify_metadata(str(exported / "configs" / "metadata.json"), filepath=real_data / "meta_schema_20240725.json")
    assert json.loads((exported / "configs" / "metadata.json").read_text())["version"] == "1.2.3"


def test_the_card_is_filled_from_the_run(exported, trained):
    card, rows = (exported / "docs" / "README.md").read_text(encoding="utf-8"), pd.read_csv(trained / "predictions.csv")
    auc = f"{roc_auc_score(rows['label'], rows['probability']):.3f}"
    assert re.search(rf"\| everyone \| {auc} \(\d\.\d+ to \d\.\d+\)", card)
    assert "| everyone | 72 / 36 / 36 | 24 / 12 / 12 | 24 / 12 / 12 |" in card
    # Each group has three patients of each class in validation and in the test split.
    assert "| group | minority | 36 / 18 / 18 | not shown | not shown |" in card
    assert "| group | minority | not shown | not shown | not shown |" in card and "ES-AUC" not in card
    assert "balanced the groups' mixes of classes" in card
    assert {"Abstract", "Methods", "Open science", "Results", "Discussion"} <= set(re.findall(r"^## (.*)", card, re.M))


def test_the_card_warns_of_leakage_beside_the_auc(exported):
    """The synthetic patients are numbered by their label."""
    abstract = (exported / "docs" / "README.md").read_text(encoding="utf-8").partition("## Introduction")[0]
    assert "**Caution:** The label can be predicted without the image, from the order of the patient ids" in abstract


def test_the_card_keeps_text_as_text_and_names_no_one(command, quick, pictures, tmp_path):
    rows = pd.read_csv(pictures).assign(patient=lambda rows: "MRN" + rows["patient"].astype(str))
    rows["site"] = np.where(rows["patient"] == "MRN0", "MRN0's home", np.where(rows["sex"] == "F", "<b>x</b>", "a|b"))
    rows.to_csv(tmp_path / "m.csv", index=False)
    flags = {"manifest": tmp_path / "m.csv", "dataset_dir": pictures.parent, "attribute": "site", "report": False}
    run_config("train", output_dir=tmp_path / "run", **quick | flags | {"frozen": True, "hidden": 4})
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    card = (tmp_path / "out" / "docs" / "README.md").read_text(encoding="utf-8")
    assert r"\<b\>x\</b\>" in card and r"a\|b" in card
    assert_private(tmp_path / "out", "MRN", tmp_path.parent)
    images, expected = run_inputs(tmp_path / "run", pictures)
    logits = torch.jit.load(tmp_path / "out" / "models" / "model.ts")(images).detach()
    assert logits.sigmoid()[:, 0].numpy() == pytest.approx(expected, abs=1e-4)


def test_what_cannot_be_exported_is_refused(command, quick, trained, exported, tmp_path):
    run_config("train", output_dir=tmp_path / "run", **quick | {"method": "transfer", "frozen": True, "report": False})
    for folder, out, message in (
        (tmp_path / "run", tmp_path / "out", "needs each patient's group"),
        (tmp_path / "none", tmp_path / "out", "no trained model"),
        (exported, tmp_path / "out", "exported bundle already"),
        (trained, exported, "not an empty folder"),
    ):
        with pytest.raises(SystemExit, match=message):
            command("export", folder, "--out", out)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@given(st.integers(0, 10_000))
def test_no_small_group_is_shown_or_follows_by_subtraction(seed):
    rng = np.random.default_rng(seed)
    race, sex = rng.choice(4, 150, p=rng.dirichlet([0.8] * 4)), rng.integers(2, size=150)
    labels, cell = rng.integers(2, size=150), 2 * race + sex
    groups = [cell >= 0, *(race == i for i in range(4)), *(sex == i for i in range(2)), *(cell == i for i in range(8))]
    shown = np.array(groups)[may_show(groups, ["", *"rrrr", *"ss", *"x" * 8], np.arange(150), labels)] * 1.0
    small = [own for own in groups if own.any() and np.bincount(labels[own], minlength=2).min() < 5]
    rank = np.linalg.matrix_rank
    assert all(rank(np.vstack([shown, own])) > rank(shown) for own in small)
    assert len(shown) == len(groups) if not small else len(shown) > 0


def test_one_patient_in_a_group_hides_a_second_group():
    site = np.repeat([0, 1, 2], [100, 40, 1])
    groups = [site >= 0, *(site == i for i in range(3))]
    assert may_show(groups, ["", *"sss"], np.arange(141), np.arange(141) % 2) == [True, True, False, False]


def test_a_killed_export_leaves_no_folder(tmp_path):
    script = "import os, pathlib, sys\nfrom fas_monai.core.files import new_folder\n"
    script += (
        "with new_folder(pathlib.Path(sys.argv[1])) as folder:\n    (folder / 'a').touch()\n    os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "out"], capture_output=True)
    assert done.returncode == -9 and not list(tmp_path.iterdir())
