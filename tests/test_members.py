"""An ensemble of several seeds, as one model."""

import json
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import test_crashes
import torch
import yaml
from conftest import config, run_config, slow
from dicom_files import ophthalmic, save
from monai.bundle import ckpt_export
from scipy.special import expit, logit
from test_export import run_inputs
from test_processes import on_two, train
from test_training import interrupt, record

from fas_monai import InputError
from fas_monai.runs import RunFolder, TrainedModel
from fas_monai.runs.predictor import logits_of
from fas_monai.training import epochs, members
from fas_monai.training.datasets.cache import PreparedImages
from fas_monai.workflows.adapt.fitting import Fit
from fas_monai.workflows.adapt.layer import Layer, without_calibration
from fas_monai.workflows.adapt.refit import Correction
from fas_monai.workflows.study.grid import Grid
from fas_monai.workflows.study.spec import read_study

DENSENET = {"_target_": "DenseNet", "spatial_dims": 2, "in_channels": 3, "out_channels": 2, "block_config": [1, 1]}
FROZEN = {"frozen": True, "hidden": 8, "learning_rate": 0.02}


def table(run, name="predictions.csv"):
    return pd.read_csv(run / name)


def weights(run):
    return torch.load(run / "models" / "model.pt")


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if "tfevents" not in path.name}


def uncalibrated(run):
    line = record(run)["calibration"]
    return (logit(table(run)["probability"].to_numpy()) - line["intercept"]) / line["slope"]


def assert_evaluation_repeats_the_test(run, bundle="fundus_resnet_fas", model=None, **flags):
    out = run.with_name("evaluated")
    run_config("evaluate", bundle, output_dir=model or run, eval_dir=out, replicates=20, **flags)
    own, again = (table(folder).filter(like="probability").to_numpy() for folder in (run, out))
    assert own.std() > 0 and again == pytest.approx(own, abs=1e-4)


@pytest.fixture(scope="module")
def flags(tiny):
    return tiny | {"members": 2, "seed": 1}


@pytest.fixture(scope="module")
def ensemble(flags, tmp_path_factory):
    run_config("train", output_dir=(folder := tmp_path_factory.mktemp("members") / "run"), **flags)
    return folder


def test_its_logit_is_the_mean_of_those_of_ordinary_runs(ensemble, tiny, tmp_path):
    alone = [tmp_path / "2", tmp_path / "3"]
    for number, run in enumerate(alone):
        run_config("train", output_dir=run, seed=int(run.name), **tiny)
        whole = weights(ensemble)
        learned = {name: value for name, value in weights(run).items() if name.startswith(("backbone.", "head."))}
        assert all(torch.equal(value, whole[f"members.{number}.{name}"]) for name, value in learned.items())
        assert table(run, "history.csv").equals(table(ensemble / "members" / str(number + 1), "history.csv"))
    assert record(ensemble)["members"] == [{"seed": int(r.name), "best_epoch": record(r)["best_epoch"]} for r in alone]
    first, second = map(uncalibrated, alone)
    assert np.abs(first - second).max() > 1e-3
    assert uncalibrated(ensemble) == pytest.approx((first + second) / 2, abs=1e-5)
    assert torch.equal(whole["outliers.whitening"], weights(alone[0])["outliers.whitening"])
    assert record(ensemble)["costs"]["parameters"] == 2 * record(alone[0])["costs"]["parameters"]
    assert not list(ensemble.rglob("checkpoint*"))
    run_config("train", output_dir=tmp_path / "one", seed=2, members=1, **tiny)
    assert (tmp_path / "one" / "models" / "model.pt").read_bytes() == (alone[0] / "models" / "model.pt").read_bytes()


def test_it_continues_in_a_member_between_members_and_after_the_last(ensemble, flags, tmp_path, monkeypatch):
    flags, trained, examined = flags | {"output_dir": tmp_path, "cache_dir": None}, [], []
    keep, examine = epochs.EpochKeeper._keep, PreparedImages.examine
    monkeypatch.setattr(epochs.EpochKeeper, "_keep", lambda k, t: (trained.append((k.seed, t.state.epoch)), keep(k, t)))
    monkeypatch.setattr(PreparedImages, "examine", lambda images, item: examined.append(item) or examine(images, item))

    def stop(*_):
        raise KeyboardInterrupt

    def stop_at(owner, name, replacement=stop):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, replacement)
            run_config("train", **flags)

    interrupt(monkeypatch, **flags)
    with pytest.raises(InputError, match=r"members \(it was 2\)"):
        run_config("train", **flags | {"members": 1})
    stop_at(members.Member, "begin", lambda member: member.settings.seed == 3 and stop())
    stop_at(epochs, "write_history", lambda history, folder, _: folder.history.parent.name == "2" and stop())
    stop_at(members, "ensemble_of")
    assert trained[-1] == (3, 2)
    trained.clear()
    run_config("train", **{key: value for key, value in flags.items() if key != "members"})
    assert not trained and len(examined) == 120
    assert table(tmp_path).equals(table(ensemble))


@pytest.mark.slow
def test_it_ends_the_same_after_kills_in_its_saves(ensemble, flags, tmp_path):
    flags = flags | {"output_dir": tmp_path}
    codes = [test_crashes.attempt(test_crashes.train, flags, in_save=save)[0] for save in (6, 9, 9, None)]
    assert codes == [-signal.SIGKILL] * 3 + [0]
    assert table(tmp_path).equals(table(ensemble)) and not list(tmp_path.rglob(".partial*"))
    for member in ("members/1", "members/2"):
        assert table(tmp_path / member, "history.csv").equals(table(ensemble / member, "history.csv"))


def test_an_unfinished_run_of_a_release_without_members_does_not_become_an_ensemble(tiny, tmp_path, monkeypatch):
    interrupt(monkeypatch, output_dir=tmp_path, **tiny)
    del (stored := record(tmp_path))["settings"]["members"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"members \(it was None\)"):
        run_config("train", output_dir=tmp_path, members=2, **tiny)


def test_the_members_have_the_training_patients_of_the_runs_seed(tiny, tmp_path):
    flags = tiny | FROZEN | {"train_fraction": 0.5, "seed": 1, "epochs": 1}
    run_config("train", output_dir=tmp_path / "one", **flags)
    run_config("train", output_dir=tmp_path / "two", members=2, **flags)
    # A frozen backbone's features are centred on those of the training images.
    centre, both = weights(tmp_path / "one")["standardise.centre"], weights(tmp_path / "two")
    assert all(torch.equal(both[f"members.{number}.standardise.centre"], centre) for number in (0, 1))
    assert_evaluation_repeats_the_test(tmp_path / "two")


def test_it_is_exported_as_one_model(ensemble, pictures, command, tmp_path):
    command("export", ensemble, "--out", model := tmp_path / "model")
    inference = str(model / "configs" / "inference.json")
    ckpt_export("network_def", str(tmp_path / "m.ts"), str(model / "models" / "model.pt"), config_file=inference)
    images, expected = run_inputs(ensemble, pictures)
    for file in (model / "models" / "model.ts", tmp_path / "m.ts"):
        assert torch.jit.load(file)(images).sigmoid()[:, 0].tolist() == pytest.approx(expected, abs=1e-4)
    assert torch.jit.load(model / "models" / "model.ts")(images * 100).isnan().all()
    assert_evaluation_repeats_the_test(ensemble, model=model, manifest=pictures)
    card = (model / "docs" / "README.md").read_text(encoding="utf-8")
    assert "An ensemble of 2 members" in card and "seeds 2, 3." in card and "None" not in card


def test_a_change_of_its_last_layer_reaches_every_member(ensemble, pictures):
    predictor, paths = TrainedModel(ensemble).predictor(), [pictures.parent / name for name in table(ensemble)["image"]]
    with without_calibration(predictor.network):
        raw = predictor.predict(paths, features=True)
    layer = Layer(predictor.network, raw, 0)
    assert layer.logits == pytest.approx(logits_of(predictor.predict(paths), 1), abs=1e-3)
    change = np.random.default_rng(0).normal(size=layer.features.shape[1])
    layer.apply(Fit([Correction(1, 2, change, 3, ())], np.array([[1.0], [0.0]]), layer.logits))
    expected = 2 * layer.logits[:, 0] + layer.features @ change + 3
    assert logits_of(predictor.predict(paths), 1)[:, 0] == pytest.approx(expected, abs=1e-2)


def test_the_faster_copy_for_large_images_has_every_member(ensemble, pictures, monkeypatch):
    monkeypatch.setattr("fas_monai.runs.predictor._LARGE_IMAGE", 0)
    predictor, rows = TrainedModel(ensemble).predictor(), table(ensemble)
    found = logits_of(predictor.predict([pictures.parent / name for name in rows["image"]]), 1)
    assert len(predictor._optimised_backbone) == 2
    assert expit(found[:, 0]) == pytest.approx(rows["probability"].to_numpy(), abs=1e-4)


def test_a_studys_seeds_share_no_member_and_one_member_renames_no_run(pictures, tmp_path):
    def runs(**settings):
        study = {"settings": {"manifest": str(pictures), **settings}, "methods": "fas", "attributes": "group"}
        (tmp_path / "s.yaml").write_text(yaml.safe_dump(study | {"seeds": [0, 1]}))
        return Grid(read_study(tmp_path / "s.yaml"), tmp_path, tmp_path / "out").runs

    ordinary, ensembles = runs(), runs(members=3)
    assert list(runs(members=1)) == list(ordinary) and not set(ensembles) & set(ordinary)
    assert [list(run.settings.member_seeds) for run in ensembles.values()] == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"method": "transfer"}, "not for --method transfer"), ({"seed": 2**31}, "must be below 2147483648")],
)
def test_what_cannot_be_an_ensemble_is_refused(wrong, message, flags, tmp_path):
    with pytest.raises(InputError, match=message):
        run_config("train", output_dir=tmp_path, **flags | wrong)


def test_overwrite_leaves_nothing_of_the_members_but_a_users_file(ensemble, tiny, tmp_path):
    shutil.copytree(ensemble, run := tmp_path / "run")
    (run / "members" / "2" / "history.csv").write_text("edited")
    with pytest.raises(InputError, match=r"history\.csv is in the way"):
        run_config("train", output_dir=run, overwrite=True, members=2, **tiny)
    run_config("train", output_dir=run, overwrite=True, **tiny | {"epochs": 1})
    assert files(run / "members") == {"2", "2/history.csv"}


@pytest.mark.slow
@pytest.mark.parametrize("earlier", ["folds", "adapted"])
def test_overwrite_leaves_the_files_of_a_new_run(earlier, ensemble, tiny, command, tmp_path):
    run, flags = tmp_path / "run", tiny | {"epochs": 1}
    if earlier == "adapted":
        rows = table(tiny["manifest"].parent, "manifest.csv").query("split == 'test'").drop(columns="split")
        rows.to_csv(site := tmp_path / "site.csv", index=False)
        command("adapt", ensemble, "--manifest", site, "--dataset_dir", tiny["manifest"].parent, "--out", run)
    else:
        run_config("train", output_dir=run, folds=2, members=2, **flags)
        with pytest.raises(InputError, match="its own input"):
            run_config("train", output_dir=run, overwrite=True, **flags | {"manifest": run / "folds/1/split.csv"})
    run_config("train", output_dir=run, overwrite=True, **flags)
    run_config("train", output_dir=tmp_path / "new", **flags)
    assert files(run) - {".fas_monai.report.json"} == files(tmp_path / "new")


def test_overwrite_removes_phantoms_unless_the_new_run_reads_them(ensemble, tmp_path):
    for inputs in ([tmp_path / "phantoms" / "synthetic_0000.npy"], [tmp_path / "other.png"]):
        shutil.copytree(ensemble, tmp_path, dirs_exist_ok=True)
        with (folder := RunFolder(tmp_path)).writing_phantoms():
            (folder.phantoms / "synthetic_0000.npy").touch()
            (folder.phantoms / "manifest.csv").write_text("image\nsynthetic_0000.npy\n")
        folder.clear(inputs)
        assert folder.phantoms.exists() == inputs[0].exists() == (inputs[0].suffix == ".npy")


@pytest.mark.parametrize(
    "more",
    [
        FROZEN | {"task": "grades", "label_column": "grade", "positive": "1,2"},
        slow({"task": "classes", "label_column": "grade", "views": 2}),
        slow({"task": "findings", "label_column": "label,other", "method": "adversarial"}),
        slow({"network_def": DENSENET, "views": 2}),
    ],
    ids=["frozen grades", "classes", "findings", "own network"],
)
def test_other_models_are_scored_and_scripted_as_they_were_tested(more, flags, pictures, tmp_path):
    rows = pd.read_csv(pictures, dtype={"patient": str})
    rows = rows.assign(grade=rows["label"] * (1 + rows.index % 2), other=rows.index % 2)
    rows.to_csv(tmp_path / "m.csv", index=False)
    paths = {"manifest": tmp_path / "m.csv", "dataset_dir": pictures.parent, "output_dir": (run := tmp_path / "run")}
    run_config("train", **flags | paths | more)
    assert_evaluation_repeats_the_test(run)
    configs = {"meta_file": "metadata", "config_file": "inference"}
    configs = {key: config("fundus_resnet_fas", name) for key, name in configs.items()}
    ckpt_export("network_def", str(tmp_path / "m.ts"), str(run / "models/model.pt"), output_dir=str(run), **configs)
    images = run_inputs(run, pictures)[0]
    torch.testing.assert_close(torch.jit.load(tmp_path / "m.ts")(images), TrainedModel(run).predictor().network(images))


@pytest.mark.slow
@pytest.mark.parametrize("more", [{"volume": "channels"}, FROZEN | {"volume": "slices"}], ids=["channels", "slices"])
def test_it_takes_volumes(more, volumes, tmp_path):
    flags = {
        "manifest": volumes,
        "attribute": "group",
        "backbone": "test_resnet",
        "pretrained": False,
        "image_size": 32,
    }
    flags |= {"members": 2, "epochs": 2, "report": False} | more
    run_config("train", "oct_resnet_fas", output_dir=tmp_path / "run", **flags)
    assert_evaluation_repeats_the_test(tmp_path / "run", "oct_resnet_fas")


@pytest.mark.slow
def test_each_fold_is_an_ensemble_and_continues(flags, tmp_path, monkeypatch):
    flags = flags | FROZEN | {"folds": 2}
    run_config("train", output_dir=tmp_path / "whole", **flags)
    interrupt(monkeypatch, output_dir=tmp_path / "run", **flags)
    with pytest.raises(InputError, match=r"members \(it was 2\)"):
        run_config("train", output_dir=tmp_path / "run", **flags | {"members": 3})
    run_config("train", output_dir=tmp_path / "run", **flags)
    assert table(tmp_path / "run").equals(table(tmp_path / "whole"))
    assert [len(record(tmp_path / "run" / "folds" / fold)["members"]) for fold in "12"] == [2, 2]


@pytest.mark.slow
def test_an_ensemble_of_one_process_continues_on_two(flags, tmp_path, monkeypatch):
    interrupt(monkeypatch, **(flags := flags | {"output_dir": tmp_path / "run"}))
    on_two(train, flags)
    assert record(tmp_path / "run")["processes"] == 2
    assert_evaluation_repeats_the_test(tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, FROZEN], ids=["fine-tuned", "frozen"])
def test_it_is_explained_adapted_and_deployed(more, flags, pictures, command, tmp_path):
    run_config("train", output_dir=(run := tmp_path / "run"), **flags | more)
    command("explain", run, "--out", tmp_path / "why", "--replicates", 20, "--examples", 1)
    assert "The tests on features used 24" in (tmp_path / "why" / "report.html").read_text(encoding="utf-8")
    rows = table(pictures.parent, "manifest.csv").query("split == 'test' and group == 'majority'")
    rows = rows[~rows["image"].isin(pd.read_csv(pictures)["image"])][:80]
    rows.assign(split=["val"] * 60 + ["test"] * 20).to_csv(site := tmp_path / "site.csv", index=False)
    adapted, model = tmp_path / "adapted", tmp_path / "model"
    command("adapt", run, "--manifest", site, "--dataset_dir", pictures.parent, "--replicates", 20, "--out", adapted)
    assert_evaluation_repeats_the_test(adapted)
    command("export", adapted, "--out", model, "--onnx")
    images, expected = run_inputs(adapted, pictures)
    session = pytest.importorskip("onnxruntime").InferenceSession(model / "models" / "model.onnx")
    assert expit(session.run(None, {"image": images.numpy()})[0][:, 0]) == pytest.approx(expected, abs=1e-4)
    save(ophthalmic(np.load(pictures.parent / table(adapted)["image"][0])), tmp_path / "in" / "1.dcm")
    command("deploy", model, "--input", tmp_path / "in", "--out", tmp_path / "out")
    assert table(tmp_path / "out", "results.csv")["probability"][0] == pytest.approx(expected[0], abs=1e-4)
