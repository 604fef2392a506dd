import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from conftest import run_config
from safetensors.torch import save_file
from sklearn.metrics import roc_auc_score

from fas_monai import InputError
from fas_monai.runs.migrations.records import FORMAT_VERSION
from fas_monai.training import epochs


def table(folder, name="predictions.csv"):
    return pd.read_csv(folder / name, dtype={"patient": str})


def record(folder):
    return json.loads((folder / "run.json").read_text())


def interrupt(monkeypatch, **flags):
    """Stop a run as Ctrl-C would, just after its first epoch is stored."""

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(epochs, "write_history", stop)
        run_config("train", **flags)


def test_a_run_leaves_its_predictions_settings_curves_and_report(trained, pictures):
    test_rows = table(pictures.parent, pictures.name).query("split == 'test'").reset_index(drop=True)
    pd.testing.assert_frame_equal(table(trained).drop(columns=["probability", "status"]), test_rows)
    stored = record(trained)
    assert (stored["format_version"], stored["settings"]["seed"], stored["finished"]) == (FORMAT_VERSION, 0, True)
    assert stored["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    history = table(trained, "history.csv")
    assert {"fas_unweighted_loss", "fas_weight_minority", "fas_error_minority", "val_es_auc"} <= set(history)
    assert stored["best_epoch"] == history["val_auc"].idxmax() + 1
    assert list((trained / "tensorboard").iterdir()) and (trained / "curves.svg").exists()
    auc = table(trained, "metrics.csv").query("metric == 'auc'")["value"].iloc[0]
    assert auc == pytest.approx(roc_auc_score(test_rows["label"], table(trained)["probability"]))


def test_calibration_and_threshold_come_from_the_validation_split(trained):
    rows, stored = table(trained, "val_predictions.csv"), record(trained)
    assert set(rows["split"]) == {"val"}
    assert rows["probability"].mean() == pytest.approx(rows["label"].mean(), abs=0.02)
    negatives = rows.query("label == 0")["probability"]
    assert (negatives < stored["threshold"]).sum() == np.ceil(0.9 * len(negatives))
    assert stored["val_auc"] == pytest.approx(roc_auc_score(rows["label"], rows["probability"]))
    assert torch.load(trained / "models" / "model.pt", weights_only=True)["threshold"] == stored["threshold"]


def test_the_threshold_and_the_epoch_can_be_chosen_otherwise(quick, tmp_path):
    run_config("train", output_dir=tmp_path, sensitivity=0.75, select_by="worst_group_auc", report=False, **quick)
    positives, stored = table(tmp_path, "val_predictions.csv").query("label == 1")["probability"], record(tmp_path)
    assert (positives >= stored["threshold"]).mean() == 0.75
    assert stored["best_epoch"] == table(tmp_path, "history.csv")["val_worst_group_auc"].idxmax() + 1


def test_the_test_labels_change_nothing_in_the_model(quick, trained, pictures, tmp_path):
    rows = table(pictures.parent, pictures.name)
    rows.loc[rows["split"] == "test", "label"] ^= 1
    rows.to_excel(tmp_path / "flipped.xlsx", index=False)
    flags = quick | {"manifest": tmp_path / "flipped.xlsx", "dataset_dir": pictures.parent}
    run_config("train", output_dir=tmp_path / "run", report=False, **flags)
    assert table(tmp_path / "run")["probability"].equals(table(trained)["probability"])


@pytest.mark.parametrize(
    "flags",
    [{"seed": 1}, {"method": "plain"}, {"method": "oversample"}, {"fas_mode": "released"}],
    ids=str,
)
def test_each_method_and_seed_gives_a_model_of_its_own(flags, quick, trained, tmp_path):
    run_config("train", output_dir=tmp_path, report=False, **quick | flags)
    assert not np.allclose(table(tmp_path)["probability"], table(trained)["probability"], atol=1e-6)
    rows, stored = table(tmp_path, "val_predictions.csv"), record(tmp_path)
    assert flags.items() <= stored["settings"].items()
    assert rows["probability"].mean() == pytest.approx(rows["label"].mean(), abs=0.02)
    assert stored["val_auc"] == pytest.approx(roc_auc_score(rows["label"], rows["probability"]))


def test_the_divergence_mode_gives_a_model_of_its_own(tiny, tmp_path):
    """So short a run moves `beta` little, and only a low temperature makes that tell."""
    for mode in ("error", "divergence"):
        run_config("train", output_dir=tmp_path / mode, fas_mode=mode, fas_c=1, fas_tau=0.002, **tiny)
    assert not np.allclose(*(table(tmp_path / mode)["probability"] for mode in ("error", "divergence")), atol=1e-6)


def test_an_interrupted_run_ends_as_an_undisturbed_one(quick, trained, tmp_path, monkeypatch):
    interrupt(monkeypatch, output_dir=tmp_path, **quick)
    with pytest.raises(InputError, match="has not finished"):
        run_config("evaluate", output_dir=tmp_path)
    with pytest.raises(InputError, match=r"differs in learning_rate \(it was 0.001\)"):
        run_config("train", output_dir=tmp_path, learning_rate=0.01, **quick)
    run_config("train", output_dir=tmp_path, **quick)
    for name in ("predictions.csv", "history.csv"):
        assert (tmp_path / name).read_text() == (trained / name).read_text()


def test_a_finished_run_is_replaced_only_on_request(quick, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite true"):
        run_config("train", output_dir=folder, **quick)
    with pytest.raises(InputError, match="no column 'race'"):
        run_config("train", output_dir=folder, overwrite=True, **quick | {"attribute": "race"})
    assert record(folder) == record(trained)
    run_config("train", output_dir=folder, overwrite=True, **quick | {"epochs": 1})
    assert len(table(folder, "history.csv")) == 1 and (folder / "notes.txt").exists()


def test_a_manifest_without_a_split_gets_one_by_patient(quick, pictures, tmp_path):
    table(pictures.parent, pictures.name).drop(columns="split").to_csv(tmp_path / "m.csv", index=False, sep=";")
    flags = {"manifest": tmp_path / "m.csv", "dataset_dir": pictures.parent, "attribute": "group+sex", "epochs": 1}
    run_config("train", output_dir=tmp_path / "run", **quick | flags)
    split = table(tmp_path / "run", "split.csv")
    assert split.groupby("patient")["split"].nunique().max() == 1 and split["split"].nunique() == 3
    assert len(record(tmp_path / "run")["groups"]) == 4


def test_all_bad_rows_are_listed_before_training(quick, pictures, tmp_path):
    rows = table(pictures.parent, pictures.name).astype(object)
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    rows.loc[0, "image"], rows.loc[4, "image"] = "absent.png", str(tmp_path / "cut.png")
    rows.loc[2, "label"], rows.loc[11, "split"] = "maybe", "test"
    rows.to_csv(tmp_path / "m.csv", index=False)
    flags = quick | {"manifest": tmp_path / "m.csv", "dataset_dir": pictures.parent}
    with pytest.raises(InputError, match=r"(?s)4 problems.*row 2: absent.*row 4: label.*row 6: .*cut.*patient '005'"):
        run_config("train", output_dir=tmp_path / "run", **flags)
    assert not (tmp_path / "run" / "run.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"manifest": None, "dataset_dir": "images"}, "pass --manifest too"),
        ({"attribute": None}, "--attribute"),
        ({"method": "fair"}, "--method is 'fair'"),
        ({"backbone": "resnet81"}, "Did you mean"),
        ({"train#trainer#max_epoch": 1}, "Did you mean 'train#trainer#max_epochs'"),
        ({"specificity": 0.9, "sensitivity": 0.9}, "not both"),
    ],
    ids=str,
)
def test_bad_flags_are_refused(flags, message, quick, tmp_path):
    with pytest.raises(InputError, match=message):
        run_config("train", output_dir=tmp_path, **quick | flags)


def test_weights_come_from_a_local_file(quick, tmp_path):
    weights = timm.create_model("resnet10t").state_dict()
    save_file(weights, tmp_path / "own.safetensors")
    flags = {"pretrained": None, "weights": tmp_path / "own.safetensors", "epochs": 1, "report": False}
    run_config("train", output_dir=tmp_path / "run", **quick | flags)
    stored = torch.load(tmp_path / "run" / "models" / "model.pt", weights_only=True)
    assert torch.equal(stored["backbone.conv1.0.weight"], weights["conv1.0.weight"])


def test_a_run_begun_under_earlier_rules_for_tables_keeps_its_split_groups_and_epochs(
    tiny, pictures, tmp_path, monkeypatch
):
    rows = table(pictures.parent, pictures.name).drop(columns="split").rename(columns={"patient": "patient_id"})
    rows.assign(group=rows["group"].replace("minority", "NA").mask(rows.index < 20, "other")).to_csv(
        tmp_path / "m.csv", index=False
    )
    flags = tiny | {"manifest": tmp_path / "m.csv", "dataset_dir": pictures.parent}
    earlier = flags | {"patient_column": "none", "known": "NA"}
    run_config("train", output_dir=tmp_path / "whole", **earlier)
    interrupt(monkeypatch, output_dir=tmp_path / "run", **earlier)
    stored = record(tmp_path / "run")
    del stored["orientation"], stored["preprocessing"], stored["settings"]["known"]
    stored["settings"]["patient_column"] = None
    (tmp_path / "run" / "run.json").write_text(json.dumps(stored | {"format_version": 3}))
    run_config("train", output_dir=tmp_path / "run", **{key: value for key, value in flags.items() if key != "epochs"})
    assert table(tmp_path / "run").equals(table(tmp_path / "whole"))
