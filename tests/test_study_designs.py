"""Studies in folds and with sites left out, of every task and unit, against scikit-learn."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from monai.bundle import run
from sklearn.metrics import cohen_kappa_score, recall_score, roc_auc_score
from test_study import grid, small, write

from benchmarks.fold_simulations import simulate
from fas_monai import audit_predictions
from fas_monai.cli import main
from fas_monai.core.errors import InputError
from fas_monai.core.written import WrittenFiles
from fas_monai.stats.strata import stratified_aucs


def in_this_process(config_file, runs, devices, logs):
    for own in runs:
        run(config_file=str(config_file), **own.overrides)
    return {}


def study(folder):
    with patch("fas_monai.workflows.study.command.launch", in_this_process):
        main(["study", str(folder / "s.yaml"), "--out", str(folder / "out")])
    return folder / "out"


def prepare(folder, pictures, rows, settings, **keys):
    rows.to_csv(folder / "m.csv", index=False)
    settings = {"dataset_dir": str(pictures.parent), "epochs": 1, **settings}
    write(folder / "s.yaml", small("m.csv", settings=settings, backbones=["test_resnet"], **keys))
    return folder


def read(path, query=None):
    rows = pd.read_csv(path).fillna({"group": "", "view": ""})
    return rows.query(query) if query else rows


@pytest.fixture(scope="module")
def folds(pictures, tmp_path_factory):
    """Two findings, of which one is not labelled in some rows, with two learning rates to choose from."""
    rows = pd.read_csv(pictures, dtype=str)
    rows = rows.assign(a=rows["label"], b=[("0", "1", "1", "0", "")[i // 2 % 5] for i in rows.index])
    settings, tune = {"task": "findings", "label_column": "a,b"}, {"learning_rate": [0.1, 0.0001]}
    folder = tmp_path_factory.mktemp("folds")
    return study(prepare(folder, pictures, rows, settings, methods=["plain"], folds=2, tune=tune))


def test_each_fold_chooses_on_its_own_validation_rows_and_the_test_rows_are_pooled(folds):
    def auc(rows, view):
        rows = rows.dropna(subset=[view, f"probability_{view}"])
        return roc_auc_score(rows[view], rows[f"probability_{view}"])

    tested = []
    for _, own in read(folds / "runs.csv").groupby("left_out"):
        validated = [read(folds / name / "val_predictions.csv") for name in own["run"]]
        merits = [np.mean([auc(rows, view) for view in "ab"]) for rows in validated]
        assert own["val_auc"].tolist() == pytest.approx(merits)
        (chosen,) = own.query("chosen == 1").itertuples()
        assert chosen.val_auc == pytest.approx(max(merits))
        tested.append(read(folds / chosen.run / "predictions.csv"))
        thresholds = json.loads((folds / chosen.run / "run.json").read_text())["thresholds"]
        tested[-1][["referred_a", "referred_b"]] = ~(tested[-1][["probability_a", "probability_b"]] < thresholds)
        assert not set(tested[-1]["patient"]) & set(validated[0]["patient"])
    pooled = pd.concat(tested)
    assert len(pooled) == pooled["image"].nunique() == 120
    for view in "ab":
        query = f"split == 'test' and metric == 'auc' and group == 'minority' and view == '{view}'"
        (row,) = read(folds / "results.csv", query).itertuples()
        own = pooled.query("group == 'minority'").dropna(subset=[view, f"probability_{view}"])
        assert row.mean == pytest.approx(auc(own, view)) and row.ci_low < row.mean <= row.ci_high
        assert (row.n, row.positives, row.patients) == (len(own), own[view].sum(), own["patient"].nunique())
        (row,) = read(folds / "results.csv", query.replace("auc", "sensitivity")).itertuples()
        assert row.mean == pytest.approx(recall_score(own[view], own[f"referred_{view}"]))


def test_a_lost_fold_alone_runs_again_and_only_our_plots_are_replaced(folds, capsys):
    plots = {path: path.read_bytes() for path in (folds / "plots").iterdir()}
    assert len(plots) == 8 and all(
        data[:4] == {".svg": b"<svg", ".pdf": b"%PDF"}[p.suffix] for p, data in plots.items()
    )
    before, pdf = (folds / "results.csv").read_text(), folds / "plots" / "1_group-for-a_methods.pdf"
    shutil.rmtree(folds / read(folds / "runs.csv")["run"].iloc[-1])
    pdf.write_bytes(edited := plots[pdf] + b"my note\n%%EOF")
    with pytest.raises(SystemExit, match="which fas_monai did not write"):
        study(folds.parent)
    mine, stale = (
        pdf.rename(pdf.with_stem("mine")),
        shutil.copy(pdf.with_suffix(".svg"), pdf.with_name("9_x_methods.svg")),
    )
    WrittenFiles(folds, "report").seal([f"plots/{stale.name}"])  # As if an earlier report had drawn it.
    study(folds.parent)
    assert "4 runs, and 1 are still to do" in capsys.readouterr().out
    assert (folds / "results.csv").read_text() == before
    assert mine.read_bytes() == edited and pdf.exists() and not stale.exists()


def test_all_methods_and_attributes_share_the_folds(pictures, tmp_path):
    trials = grid(small(pictures, folds=3, attributes=["group", "sex"], seeds=[0, 1]), tmp_path).trials
    assert len(trials) == 24 and len({(trial.left_out, trial.run.overrides["manifest"]) for trial in trials}) == 3


def test_no_patient_or_copy_is_on_both_sides_of_a_site(pictures, tmp_path):
    rows = pd.read_csv(pictures, dtype=str)
    for name in rows["image"]:
        shutil.copy(pictures.parent / name, tmp_path)
    rows["site"] = ["a", *["b"] * 59, *["c"] * 60]  # Patient 000 is at a and at b.
    shutil.copy(tmp_path / rows["image"][0], tmp_path / rows["image"][60])
    rows.to_csv(tmp_path / "m.csv", index=False)
    (data,) = grid(small("m.csv", outside="site"), tmp_path).data.values()
    gone = {split.left_out: set(rows["image"]) - set(split.rows["image"]) for split in data.splits}
    assert gone == {
        site: set(rows["image"][own]) for site, own in {"a": [1, 60, 61], "b": [0, 60, 61], "c": [0, 1]}.items()
    }
    assert all((split.rows.query("site == @split.left_out")["split"] == "test").all() for split in data.splits)
    rows.assign(site=rows["site"].replace("a", "")).to_csv(tmp_path / "m.csv", index=False)
    with pytest.raises(InputError, match="not a known site"):
        grid(small("m.csv", outside="site"), tmp_path)


def test_inside_against_outside_for_grades_by_patient(pictures, tmp_path):
    rows = pd.read_csv(pictures, dtype=str)
    rows["grade"] = 2 * rows.pop("label").astype(int) + rows.index % 2
    rows["site"] = [("north", "south", "west")[i // 2 % 3] for i in rows.index]
    settings = {"task": "grades", "label_column": "grade", "positive": "2,3", "unit": "patient"}
    out = study(
        prepare(
            tmp_path, pictures, rows, settings, attributes=["site"], outside="site", methods=["fas"], replicates=2000
        )
    )
    unseen = []
    for trial in read(out / "runs.csv", "method == 'fas'").itertuples():
        threshold = json.loads((out / trial.run / "run.json").read_text())["threshold"]
        assert trial.left_out not in set(read(out / trial.run / "split.csv", "split != 'test'")["site"])
        tested = read(out / trial.run / "predictions.csv")
        unseen.append(tested[tested["site"] == trial.left_out])
        for side, own in {"inside": tested.drop(unseen[-1].index), "outside": unseen[-1]}.items():
            people = own.groupby("patient")[["grade", "probability"]].max()
            label, score = people["grade"] >= 2, people["probability"]
            recalls = [recall_score(label, score >= threshold, pos_label=kind) for kind in (True, False)]
            found = read(
                out / "outside.csv", f"method == 'fas' and left_out == '{trial.left_out}' and side == '{side}'"
            )
            assert found["mean"].tolist() == pytest.approx([roc_auc_score(label, score), *recalls])
            assert (found["n"] == len(people)).all() and (found["ci_low"] < found["ci_high"]).all()
    pooled, results = (
        pd.concat(unseen),
        read(out / "results.csv", "method == 'fas' and split == 'test' and group == ''"),
    )
    results = results.set_index("metric")
    kappa = cohen_kappa_score(pooled["grade"], pooled["predicted_grade"], weights="quadratic", labels=range(4))
    assert results.loc["quadratic_kappa", ["mean", "n"]].tolist() == pytest.approx([kappa, 120])
    sites = [own.groupby("patient")[["grade", "probability"]].max() for own in unseen]
    aucs = [roc_auc_score(own["grade"] >= 2, own["probability"]) for own in sites]
    within = np.average(aucs, weights=[(own["grade"] >= 2).sum() for own in sites])
    assert results.loc["auc", ["mean", "n"]].tolist() == pytest.approx([within, 60])
    assert results.loc["auc", "ci_low"] < within < results.loc["auc", "ci_high"]
    assert (out / "plots" / "1_site_outside.pdf").exists()


def test_models_that_know_only_the_other_sites_prevalence_are_at_chance():
    rng, site = np.random.default_rng(0), np.repeat([0, 1, 2], 400)
    label = (rng.random(1200) < np.array([0.15, 0.65, 0.4])[site]) * 1
    score = np.array([label[site != own].mean() for own in range(3)])[site] + rng.normal(0, 0.01, 1200)
    women = np.flatnonzero(rng.random(1200) < 0.5)
    everyone, of_women = stratified_aucs(score, label, np.arange(1200), site, [women], 200)
    assert roc_auc_score(label, score) < 0.35
    assert everyone.estimate.low < 0.5 < everyone.estimate.high and of_women.estimate.low < 0.5 < of_women.estimate.high
    parts = [women[site[women] == own] for own in range(3)]
    aucs = [roc_auc_score(label[rows], score[rows]) for rows in parts]
    assert of_women.estimate.value == pytest.approx(np.average(aucs, weights=[label[rows].sum() for rows in parts]))


def test_without_signal_the_cross_validated_interval_covers_a_half():
    found = simulate(200, 3, 0.5, runs=30, replicates=100)
    assert found["covers"] >= 0.9 and abs(found["auc"] - 0.5) < 0.03


def test_an_audit_of_folds_widens_an_interval_near_chance_alone(predictions, tmp_path):
    def width(rows):
        rows.to_csv(tmp_path / "p.csv")
        metrics = audit_predictions(
            tmp_path / "p.csv", score="score", label="label", groups="sex", replicates=50
        ).metrics
        return metrics["ci_high"][0] - metrics["ci_low"][0]

    blind = predictions.assign(score=predictions["age"])
    for rows, ratio in ((predictions, 1), (blind, 2**0.5)):
        assert width(rows.assign(fold=rows.index // 400)) / width(rows) == pytest.approx(ratio)
