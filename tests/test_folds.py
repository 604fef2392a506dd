"""Cross-validation by patient in one run."""

import numpy as np
import pandas as pd
import pytest
from conftest import run_config
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from test_training import record

from fas_monai import InputError
from fas_monai.runs import TrainedModel
from fas_monai.tables.splits import fold_splits
from fas_monai.training import epochs


def table(run, name="predictions.csv"):
    return pd.read_csv(run / name, dtype={"patient": str})


@pytest.fixture(scope="module")
def flags(tiny):
    return tiny | {"folds": 3, "frozen": True, "epochs": 3, "learning_rate": 0.02, "report": True}


@pytest.fixture(scope="module")
def whole(flags, tmp_path_factory):
    run_config("train", output_dir=(folder := tmp_path_factory.mktemp("folds") / "run"), **flags)
    return folder


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 2), st.integers(-1, 1)), min_size=1), st.integers(2, 6))
def test_every_row_is_tested_once_and_no_patient_or_copy_is_on_two_sides(rows, folds):
    patients, labels, groups = np.array(rows).T
    copies = [str(place % 40) for place in range(len(rows))]
    splits = np.array(fold_splits(patients.astype(str), labels, groups, 0, copies, folds))
    assert ((splits == "test").sum(axis=0) == 1).all()
    for split in splits:
        assert all(pd.Series(split).groupby(np.array(key)).nunique().max() == 1 for key in (patients, copies))


def test_every_row_is_scored_once_by_a_model_that_never_saw_its_patient(whole, pictures):
    rows = table(whole)
    assert rows["image"].equals(table(pictures.parent, pictures.name)["image"]) and "split" not in rows
    for number, tested in rows.groupby("fold"):
        fold = whole / "folds" / str(number)
        split, val = table(fold, "split.csv"), table(fold, "val_predictions.csv")
        assert set(tested["patient"]) == set(split["patient"]) - set(split.query("split != 'test'")["patient"])
        assert not set(val["patient"]) & set(tested["patient"]) and len(tested) == 40
        assert tested["threshold"].to_numpy() == pytest.approx(record(fold)["threshold"])
    metrics = table(whole, "metrics.csv").drop_duplicates("metric").set_index("metric")["value"]
    assert metrics["auc"] == pytest.approx(roc_auc_score(rows["label"], rows["probability"]))
    assert metrics["sensitivity"] == pytest.approx(rows.query("label == 1").eval("probability >= threshold").mean())
    assert "take the model of fold 1" in (whole / "report.html").read_text()


def test_the_first_folds_model_is_the_one_that_is_used(whole, pictures, command, tmp_path):
    assert TrainedModel(whole).leakage.images == record(whole)["leakage"]["images"]  # For the model card.
    command("export", whole, "--out", tmp_path / "model")
    assert "fold 1 of 3" in (tmp_path / "model" / "docs" / "README.md").read_text(encoding="utf-8")
    run_config("inference", output_dir=tmp_path / "model", manifest=pictures, predictions=tmp_path / "p.csv")
    first = table(whole)["fold"] == 1
    assert table(tmp_path, "p.csv")["probability"][first].tolist() == pytest.approx(
        table(whole)["probability"][first], abs=1e-4
    )
    command("compare", whole, whole, "--out", tmp_path / "comparison", "--replicates", 20)
    assert "sensitivity" in set(table(tmp_path / "comparison", "comparison.csv")["metric"])


def test_it_continues_fold_by_fold_on_the_same_data_and_settings(whole, flags, tmp_path, monkeypatch):
    rows, run, write = table(flags["manifest"].parent, flags["manifest"].name), tmp_path / "run", epochs.write_history
    rows["Fold"] = "mine"
    rows.to_csv(tmp_path / "m.csv", index=False)
    flags = flags | {"output_dir": run, "manifest": tmp_path / "m.csv", "dataset_dir": flags["manifest"].parent}

    def stop_in_the_second(history, folder, curves):
        if folder.path.name == "2":
            raise KeyboardInterrupt
        write(history, folder, curves)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(epochs, "write_history", stop_in_the_second)
        run_config("train", **flags)
    written = (run / "folds" / "1" / "run.json").stat().st_mtime_ns
    with pytest.raises(InputError, match="has not finished"):
        run_config("evaluate", output_dir=run)
    with pytest.raises(InputError, match=r"seed \(it was 0\)"):
        run_config("train", seed=1, **flags)
    rows.assign(patient=rows["patient"].replace("000", "001")).to_csv(tmp_path / "m.csv", index=False)
    with pytest.raises(InputError, match=r"differs in|other images, labels"):
        run_config("train", **flags)
    rows.to_csv(tmp_path / "m.csv", index=False)
    run_config("train", **{key: value for key, value in flags.items() if key != "learning_rate"})
    assert table(run).drop(columns="manifest_Fold").equals(table(whole))
    assert (run / "folds" / "1" / "run.json").stat().st_mtime_ns == written
    with pytest.raises(InputError, match="holds a finished run"):
        run_config("train", **flags)
    run_config("train", **flags | {"folds": None, "overwrite": True, "report": False})
    assert len(table(run)) == 24 and not list(run.glob("folds/*/*.csv"))


def test_the_data_are_checked_and_shown_once_for_all_folds(whole):
    assert list(whole.rglob("contact_sheet.html")) == [whole / "contact_sheet.html"]
    assert record(whole)["leakage"]["images"] == (table(whole)["fold"] != 1).sum()
    assert "What predicts the label without the image" in (whole / "report.html").read_text(encoding="utf-8")
