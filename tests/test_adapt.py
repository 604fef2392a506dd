"""`fas-monai adapt`, on synthetic phantoms."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import omits, run_config, slow
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from fas_monai.audit.single import Audit
from fas_monai.cli import main
from fas_monai.core.errors import InputError
from fas_monai.core.report_files import AUDIT_PLOTS
from fas_monai.runs import TrainedModel
from fas_monai.tables.units import Units
from fas_monai.workflows.adapt.fitting import Local, check_enough

DENSENET = {"_target_": "DenseNet", "spatial_dims": 2, "in_channels": 3, "out_channels": 2, "init_features": 8}
DENSENET |= {"growth_rate": 4, "block_config": [1, 1]}


def adapt(model, rows, folder, *flags):
    folder.mkdir(exist_ok=True)
    rows.to_csv(folder / "site.csv", index=False)
    words = ["adapt", model, "--manifest", folder / "site.csv", "--out", folder / "new", "--replicates", 50, *flags]
    main([str(word) for word in words])
    return folder / "new"


@pytest.fixture(autouse=True)
def _no_audit_plots(monkeypatch):
    """They are slow to draw, and only the run of `cross_fitted`, which is made before this, needs them."""
    monkeypatch.setattr(Audit, "_plots", lambda *_: dict.fromkeys(AUDIT_PLOTS))


def record_of(run):
    return json.loads((run / "run.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def site(pictures):
    """Both eyes of 70 patients whom no model has seen. Twenty of them are a test split."""
    rows = pd.read_csv(pictures.with_name("manifest.csv")).query("group == 'majority'")
    rows = rows[~rows["image"].isin(pd.read_csv(pictures)["image"])].groupby("label").head(70).sort_values("label")
    person = np.arange(140) // 2
    return rows.assign(
        image=[pictures.parent / name for name in rows["image"]],
        patient=[f"local{i}" for i in person],
        split=np.where(person % 7 < 2, "test", "train"),
        clinic=np.where(person % 5, "town", "hills"),
    ).drop(columns="group")


@pytest.fixture(scope="module")
def cross_fitted(exported, site, tmp_path_factory):
    """From an export without digests of its training images, as formats 1 to 4 are."""
    older = shutil.copytree(exported, tmp_path_factory.mktemp("older") / "export")
    (older / "seen_images.txt").unlink()
    flags = ("--sensitivity", 0.85, "--attribute", "clinic")
    return adapt(older, site.drop(columns="split"), tmp_path_factory.mktemp("adapted"), *flags)


def test_the_new_network_gives_the_reported_scores_and_differs_only_in_its_last_layer(tiny, site, tmp_path):
    run_config("train", output_dir=tmp_path / "old", **tiny | {"network_def": DENSENET, "epochs": 1, "image_size": 64})
    new = adapt(tmp_path / "old", site, tmp_path)
    assert record_of(new)["adaptation"]["strength"] > 0 and not record_of(new)["adaptation"]["cross_fitted"]
    run_config("evaluate", output_dir=new, replicates=20)
    reported, again = (pd.read_csv(folder / "predictions.csv") for folder in (new, tmp_path / "new_eval"))
    assert len(reported) == 40 and again["probability"].tolist() == pytest.approx(reported["probability"], abs=1e-4)
    before, after = (TrainedModel(run).predictor().network.state_dict() for run in (tmp_path / "old", new))
    changed = {name.split(".")[-1]: after[name] for name in after if not torch.equal(before[name], after[name])}
    assert sorted(changed) == ["calibration", "threshold", "weight"]
    assert changed["threshold"] == record_of(new)["threshold"]


def margin_of_the_last_output(run, features):
    """How far each image lies above the threshold, in logits before the calibration."""
    network = TrainedModel(run).predictor().network.requires_grad_(False)
    slope, intercept = network.calibration.view(2, -1)[:, -1].tolist()
    edge = (logit(record_of(run)["thresholds"][-1]) - intercept) / slope
    return network.head(torch.from_numpy(features))[:, -1].numpy() - edge


@pytest.mark.parametrize("task", ["grades", slow("findings")])
def test_several_outputs_are_adapted_and_one_with_few_cases_keeps_its_operating_point(
    task, pictures, tiny, site, command, tmp_path
):
    def labelled(rows, rare):
        person = pd.factorize(rows["patient"])[0]
        severe = rows["label"] * (person % rare == 0)
        return rows.assign(grade=np.where(rows["label"], 2 + 2 * severe, person % 2), severe=severe)

    labelled(pd.read_csv(pictures), 2).to_csv(tmp_path / "data.csv", index=False)
    flags = {
        "manifest": tmp_path / "data.csv",
        "dataset_dir": pictures.parent,
        "task": task,
        "frozen": True,
        "epochs": 1,
    }
    flags |= {"label_column": "grade", "positive": [2, 4]} if task == "grades" else {"label_column": "label,severe"}
    run_config("train", output_dir=tmp_path / "old", **tiny | flags | {"image_size": 64, "unit": "patient"})
    local = labelled(site, 12)
    local["label"] = local["label"].where(np.arange(140) > 0)  # A finding may be unlabelled in a row.
    new = adapt(tmp_path / "old", local, tmp_path)
    old, record = record_of(tmp_path / "old"), record_of(new)
    assert record["adaptation"]["strength"] > 0 and len(record["adaptation"]["unfitted"]) == 1
    assert record["threshold"] != old["threshold"]
    before, after = (
        margin_of_the_last_output(run, np.load(new / "val_features.npy")) for run in (tmp_path / "old", new)
    )
    assert after.mean() == pytest.approx(before.mean(), abs=1e-3)
    command("export", new, "--out", tmp_path / "bundle")
    card = (tmp_path / "bundle" / "docs" / "README.md").read_text(encoding="utf-8")
    assert ("Its metrics are withheld" in card) == (task == "findings") and "---|\n\n" not in card
    reported, model = pd.read_csv(new / "predictions.csv"), TrainedModel(tmp_path / "bundle")
    logits = np.array([result.logits for result in model.predict(list(map(Path, reported["image"])))])
    for name, column in model.task.columns(logits).items():
        assert list(column) == pytest.approx(reported[name].tolist(), abs=1e-4)


def test_test_rows_teach_it_nothing(trained, site, tmp_path):
    swapped = site.assign(label=site["label"] ^ (site["split"] == "test") * 1)
    first, second = (adapt(trained, rows, tmp_path / name) for name, rows in (("a", site), ("b", swapped)))
    assert (first / "val_predictions.csv").read_text() == (second / "val_predictions.csv").read_text()
    assert record_of(first)["threshold"] == record_of(second)["threshold"]
    # Nor does the copy take the old run's images, or the check of its rows.
    assert (trained / "contact_sheet.html").exists() and not list(first.rglob("contact_sheet.html"))
    assert record_of(trained)["leakage"] and "leakage" not in record_of(first)


def test_before_and_after_are_those_of_the_two_tables_by_group(cross_fitted):
    before, after = (pd.read_csv(cross_fitted / name) for name in ("before_after/before.csv", "predictions.csv"))
    found = pd.read_csv(cross_fitted / "before_after" / "comparison.csv").query("group == 'town' and metric == 'auc'")
    aucs = [
        roc_auc_score(*rows.query("clinic == 'town'")[["label", "probability"]].T.values) for rows in (before, after)
    ]
    assert found["difference"].item() == pytest.approx(aucs[1] - aucs[0]) and aucs[1] > aucs[0]
    assert len(np.load(cross_fitted / "val_features.npy")) == len(pd.read_csv(cross_fitted / "val_predictions.csv"))


def test_the_report_opens_with_before_and_after_and_admits_that_it_is_optimistic(cross_fitted, exported):
    page = " ".join((cross_fitted / "report.html").read_text(encoding="utf-8").split("<body>")[1].split())
    opening, audit = page.split("</section>", 1)
    tables = (pd.read_csv(cross_fitted / name) for name in ("before_after/before.csv", "predictions.csv"))
    before, after = (
        (rows.query("label == 1")["probability"] >= record_of(run)["threshold"]).mean()
        for rows, run in zip(tables, (exported, cross_fitted), strict=True)
    )
    assert f"from {before:.1%} to {after:.1%} and the specificity" in opening and "Audit of the adapted" in audit
    assert all(text in opening for text in ("Calibration error", ">hills</text>", "optimistic", "on other patients"))
    assert "optimistic" in (cross_fitted / "before_after" / "report.html").read_text(encoding="utf-8")


def test_a_floor_leaves_a_margin_and_names_the_group_that_it_cannot_promise(cross_fitted):
    record, rows = record_of(cross_fitted), pd.read_csv(cross_fitted / "predictions.csv")
    assert (rows.query("label == 1 and clinic == 'town'")["probability"] >= record["threshold"]).mean() > 0.94
    page = (cross_fitted / "report.html").read_text(encoding="utf-8")
    assert "hills: that needs 19 positive patients" in page and omits(page, "val split") and omits(page, "to separate")


def test_a_model_that_separates_nothing_says_so_on_its_page_and_its_card(trained, site, command, tmp_path, capsys):
    rows = site.iloc[40:100].assign(label=np.arange(60) % 2, split=["test"] * 4 + ["train"] * 56)
    command("export", new := adapt(trained, rows, tmp_path), "--out", tmp_path / "bundle")
    page, card = (
        path.read_text(encoding="utf-8") for path in (new / "report.html", tmp_path / "bundle/docs/README.md")
    )
    assert all("is not shown to separate the classes" in text for text in (page, card))
    assert "is withheld, since a class has too few patients" in card and "since no flag named another" in page
    assert "Do not use it yet." in page and "Do not use it yet." in capsys.readouterr().out


def test_a_floor_that_cannot_be_kept_says_that_it_is_the_old_models(cross_fitted, pictures, tmp_path):
    rows = pd.read_csv(pictures).query("split == 'test'").drop(columns="split")
    with pytest.raises(SystemExit, match=r"The old model .* with a floor.* needs 19 positive"):
        adapt(cross_fitted, rows, tmp_path, "--dataset_dir", pictures.parent)


def test_scores_that_are_worse_than_chance_may_be_the_labels_or_the_models_fault():
    label = np.arange(40)[:, None] % 2 * 1.0
    with pytest.raises(InputError, match=r"worse than chance.*--positive.*the model fails at this site"):
        check_enough(Local(-label, label, label, Units("image", np.arange(40), np.full(40, ""))), 0, "")


def test_the_card_of_an_adapted_export_says_what_is_cross_fitted_and_names_nobody(cross_fitted, command, tmp_path):
    command("export", cross_fitted, "--out", tmp_path / "bundle")
    card = " ".join((tmp_path / "bundle" / "docs" / "README.md").read_text(encoding="utf-8").split())
    for truth in (
        "adapted to a new site with 70 labelled patients",
        "cross-fitted, and not from a test split",
        "| Attribute | Group | Adaptation | |---|---|---| | | everyone | 140 / 70 / 70 |",
        "on the groups of group.",
        "0.85 or more with 95% confidence, in every group that has enough local cases. That holds only if none",
        "Groups that had too few",
        "could not be checked against those of the first training",
    ):
        assert truth in card
    texts = [path.read_text(encoding="utf-8") for path in (tmp_path / "bundle").rglob("*.[jm][sd]*")]
    assert not any(private in text for text in texts for private in ("local1", str(cross_fitted.parent)))


def test_an_export_without_digests_gets_no_promise(cross_fitted):
    notes = " ".join(record_of(cross_fitted)["notes"])
    assert "aims at a sensitivity of 0.85. That is not promised" in notes and omits(notes, "95% confidence")


def test_an_export_leaves_out_its_training_patients_and_so_do_its_successors(
    exported, trained, pictures, site, command, tmp_path
):
    training = pd.read_csv(pictures).query("split == 'train'")[:12]
    training = training.assign(image=[pictures.parent / name for name in training["image"]], clinic="town")
    other_eye = site[:1].assign(patient=training["patient"].iloc[0])
    local = site[2:].drop(columns="split")
    new = adapt(exported, pd.concat([local, training, other_eye])[local.columns], tmp_path, "--sensitivity", 0.85)
    record = record_of(new)
    assert record["statuses"]["val"] == {"ok": 138, "refused": 13} and record["adaptation"]["patients"] == 69
    assert "with 95% confidence" in " ".join(record["notes"])
    command("export", new, "--out", tmp_path / "again")
    with pytest.raises(SystemExit, match=r"0 positive and 0 negative.*26 refused: the model was trained or tuned"):
        adapt(tmp_path / "again", pd.concat([local[::10], training])[local.columns], tmp_path / "third")
    plain, salted = (set((folder / "seen_images.txt").read_text().split()) for folder in (trained, exported))
    assert len(plain) == len(salted) == 96 and not plain & salted


def test_the_adapted_model_refuses_to_be_tested_on_its_own_patients(cross_fitted, tmp_path):
    with pytest.raises(ValueError, match="trained or tuned on this image"):
        run_config("evaluate", output_dir=cross_fitted, manifest=cross_fitted.parent / "site.csv", eval_dir=tmp_path)


def test_a_local_label_of_another_form_keeps_the_models_meaning(pictures, tiny, site, tmp_path):
    rows = pd.read_csv(pictures)
    rows.assign(grade=2 * rows["label"] + rows.index % 2).drop(columns="label").to_csv(tmp_path / "grades.csv")
    flags = {"manifest": tmp_path / "grades.csv", "dataset_dir": pictures.parent, "label_column": "grade"}
    run_config("train", output_dir=tmp_path / "old", **tiny | flags | {"positive": [2, 3], "epochs": 1})
    new = adapt(tmp_path / "old", site.query("split == 'test'"), tmp_path, "--split", "all")
    assert TrainedModel(new).outcome == TrainedModel(tmp_path / "old").outcome
    assert not TrainedModel(new).outcome.rules_out_finding
    assert "The local label, label 1, was taken to mean what grade 2 or 3" in " ".join(record_of(new)["cautions"])


def test_a_copy_under_another_patient_is_left_out(trained, site, tmp_path):
    rows = site.query("split == 'test'").drop(columns="split")
    copy = rows.head(1).assign(image=shutil.copy(rows["image"].iloc[0], tmp_path / "copy.npy"), patient="other")
    new = adapt(trained, pd.concat([rows, copy]), tmp_path)
    assert pd.read_csv(new / "predictions.csv")["status"].iloc[-1].startswith("refused: it is a copy")
    assert record_of(new)["adaptation"]["patients"] == 20


@pytest.mark.parametrize(
    ("choose", "flags", "message"),
    [
        (lambda rows: rows.iloc[50:78], (), "needs 5 patients or more in each class, and these are 4 positive and 10"),
        (lambda rows: rows.iloc[50:90], ("--sensitivity", 0.85), "needs 19 positive patients, and there are 10"),
        (lambda rows: rows, ("--sensitivity", 0.85, "--specificity", 0.9), "Pass one of them"),
        (lambda rows: rows.assign(split="test"), (), "--split all learns from them"),
        (lambda rows: rows, ("--device", "tpu"), "this machine has cpu"),
        (lambda rows: rows[:20].assign(label=[0, 1] * 10), ("--unit", "patient"), "10 positive and 0 negative"),
        (
            lambda rows: rows.assign(split=["test"] * 4 + ["val"] * 136),
            (),
            "test split needs a positive and a negative",
        ),
    ],
    ids=range(7),
)
def test_what_cannot_be_done_is_refused_and_leaves_nothing(choose, flags, message, trained, site, tmp_path):
    with pytest.raises(SystemExit, match=message):
        adapt(trained, choose(site.drop(columns="split")), tmp_path, *flags)
    assert [path.name for path in tmp_path.iterdir()] == ["site.csv"]


def test_the_models_own_training_images_do_not_count(trained, pictures, tmp_path):
    rows = pd.read_csv(pictures).query("split == 'train'")
    with pytest.raises(SystemExit, match=r"0 positive and 0 negative.*72 refused: the model was trained or tuned"):
        adapt(trained, rows, tmp_path, "--dataset_dir", pictures.parent)
