"""Grades, classes and findings, and the units on which they are decided."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import omits, run_config, slow
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import cohen_kappa_score, log_loss, recall_score, roc_auc_score
from test_export import run_inputs
from test_inspection import sections
from test_training import interrupt, record

from fas_monai import InputError
from fas_monai.audit.classes import ClassColumns, report_classes
from fas_monai.audit.options import Options
from fas_monai.core.errors import Problems
from fas_monai.methods import METHODS
from fas_monai.networks import Calibrated, Design
from fas_monai.stats.floor import sensitivity_floor
from fas_monai.tables.labels import Classes
from fas_monai.tables.reading import Table
from fas_monai.tables.tasks.calibration import fit_softmax
from fas_monai.tables.tasks.classes import Categories
from fas_monai.tables.tasks.grades import Grades

TASKS = {
    "grades": {"task": "grades", "label_column": "grade", "positive": "2,3,4"},
    "refer": {"task": "grades", "label_column": "grade", "positive": "2,3,4", "refer": "oedema"},
    "classes": {"task": "classes", "label_column": "kind"},
    "findings": {"task": "findings", "label_column": "label,dark", "finding": None},
}


def labelled(manifest, path):
    """The phantoms with grades, three classes and a finding with gaps. These follow the colour, which is plain."""
    rows = pd.read_csv(manifest, dtype={"patient": str})
    turn = rows.groupby(["split", "label"]).cumcount()
    rows["image"] = [manifest.parent / name for name in rows["image"]]
    rows["grade"] = np.where(rows["group"] == "minority", 2 + turn % 3, turn % 2)
    rows["refer"] = rows["grade"] >= 2
    rows["kind"] = np.where(rows["label"], "lesion", np.where(rows["group"] == "minority", "dark eye", "=normal"))
    rows["dark"] = (rows["group"] == "minority").map({True: "yes", False: "no"})
    rows.loc[(turn % 4 == 3) & (rows["split"] != "val"), "dark"] = ""
    rows.loc[rows.index[turn == 5], "dark"] = "N/A"
    rows["oedema"] = rows["label"].astype(str).mask((turn % 5 == 4) & (rows["split"] == "train"), "")
    rows.assign(eye=["L", "R"] * (len(rows) // 2)).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def flags(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    own = {"manifest": labelled(tiny["manifest"], folder / "m.csv"), "cache_dir": folder / "cache", "attribute": "sex"}
    return (
        tiny
        | own
        | {"frozen": True, "hidden": 16, "epochs": 12, "learning_rate": 0.02, "batch_size": 24, "preprocess": "colour"}
    )


@pytest.fixture(scope="module")
def runs(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task_runs")
    for name, own in TASKS.items():
        run_config("train", output_dir=folder / name, **flags | own | {"report": True})
    return folder


def table(run, name="predictions.csv"):
    return pd.read_csv(run / name, keep_default_na=False)


def overall(run, view, metric):
    rows = pd.read_csv(run / "metrics.csv")
    rows = rows[rows["view"].str.startswith("referral") == (view == "referral")]
    return rows[rows["attribute"].isna() & rows["view"].str.contains(view) & (rows["metric"] == metric)]["value"].item()


def test_grades_are_in_order_and_are_audited_as_scikit_learn_has_them(runs):
    rows, run = table(runs / "grades"), runs / "grades"
    reached = rows[[f"probability_{grade}" for grade in range(1, 5)]].to_numpy()
    assert (np.diff(reached) <= 0).all() and rows["probability"].equals(rows["probability_2"])
    passed = reached >= record(run)["cut_points"]
    assert rows["predicted_grade"].tolist() == [max(np.flatnonzero(row) + 1, default=0) for row in passed]
    auc = roc_auc_score(rows["grade"] >= 2, rows["probability"])
    assert overall(run, "referable", "auc") == pytest.approx(auc) and auc > 0.7
    assert overall(run, "vision", "auc") == pytest.approx(roc_auc_score(rows["grade"] >= 3, rows["probability_3"]))
    kappa = cohen_kappa_score(rows["grade"], rows["predicted_grade"], labels=range(5), weights="quadratic")
    assert overall(run, "grades", "quadratic_kappa") == pytest.approx(kappa)
    assert overall(run, "referable", "sensitivity") == pytest.approx(recall_score(rows["grade"] >= 2, rows["decision"]))
    assert table(run, "val_predictions.csv").query("grade >= 2")["decision"].mean() >= 0.85


def test_a_further_finding_refers_and_counts_as_disease(runs, command, tmp_path):
    rows, run = table(runs / "refer"), runs / "refer"
    diseased = (rows["grade"] >= 2) | (rows["oedema"] == 1)
    assert rows["referral_label"].tolist() == diseased.tolist() and diseased.sum() > (rows["grade"] >= 2).sum()
    assert rows["probability"].equals(rows[["probability_2", "probability_oedema"]].max(axis=1))
    assert overall(run, "oedema", "auc") == pytest.approx(roc_auc_score(rows["oedema"], rows["probability_oedema"]))
    assert overall(run, "referral", "sensitivity") == pytest.approx(recall_score(diseased, rows["decision"]))
    alone = (rows["grade"] < 2) & (rows["oedema"] == 1)
    assert rows["decision"][alone].mean() > table(runs / "grades")["decision"][alone].mean()
    command("audit", run, "--unit", "patient", "--replicates", 20, "--out", tmp_path / "audit")
    patients = rows.groupby("patient")[["referral_label", "decision"]].max()
    found = pd.read_csv(tmp_path / "audit" / "metrics.csv").query("metric == 'sensitivity'")["value"].iloc[0]
    assert found == pytest.approx(recall_score(patients["referral_label"], patients["decision"]))
    command("compare", run, run, "--replicates", 20, "--out", tmp_path)
    assert "A yes in the column &#39;decision&#39;" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("task", "columns"),
    [
        ({"label_column": "refer", "refer": "oedema"}, ["label", "oedema"]),
        ({"task": "findings", "label_column": "dark,label,refer", "refer": "REFER,label"}, ["refer", "label"]),
    ],
)
def test_any_of_the_findings_that_refer_decides(task, columns, flags, command, tmp_path):
    run_config("train", output_dir=tmp_path / "run", **flags | task | {"report": True, "specificity": 0.8})
    assert table(tmp_path / "run", "val_predictions.csv").query("referral_label == 0")["decision"].mean() <= 0.2
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    run_config("inference", output_dir=tmp_path / "model", manifest=flags["manifest"], predictions=tmp_path / "p.csv")
    rows, tested = table(tmp_path, "p.csv").set_index("image"), table(tmp_path / "run").set_index("image")
    assert rows["decision"].equals(rows[[f"decision_{name}" for name in columns]].max(axis=1))
    assert rows["decision"][tested.index].equals(tested["decision"]) and rows["decision"].nunique() == 2


def test_the_contact_sheet_has_a_row_for_each_grade_class_and_finding(runs):
    for name in ("grades", "classes", "findings"):
        training = table(runs / name, "split.csv").query("split == 'train'")
        column = training[TASKS[name]["label_column"].split(",")[0]].astype(str).str.lstrip("'")
        counts = {f"{'Grade ' * (name == 'grades')}{level}": count for level, count in column.value_counts().items()}
        counts = {column.name: counts["1"]} if name == "findings" else counts
        assert {f"{title} ({min(n, 6)} of {n} shown)" for title, n in counts.items()} <= set(sections(runs / name))


def test_a_run_of_a_later_format_is_refused(runs, command, tmp_path):
    shutil.copytree(runs / "grades", later := tmp_path / "later")
    (later / "run.json").write_text(json.dumps(record(later) | {"format_version": 99}))
    for arguments in (("compare", runs / "grades", later), ("explain", later), ("audit", later)):
        with pytest.raises(SystemExit, match="format 99"):
            command(*arguments, "--out", tmp_path / "out")


def test_classes_sum_to_one_and_each_is_audited_against_the_others(runs):
    rows = table(runs / "classes")
    shares = rows.filter(like="probability_")
    assert shares.sum(axis=1).to_numpy() == pytest.approx(1) and shares.shape[1] == 3
    assert rows["predicted_class"].str.lstrip("'").equals(shares.idxmax(axis=1).str.removeprefix("probability_"))
    kinds = rows["kind"].str.lstrip("'")
    aucs = {kind: roc_auc_score(kinds == kind, rows[f"probability_{kind}"]) for kind in set(kinds)}
    assert {kind: overall(runs / "classes", kind, "auc") for kind in aucs} == pytest.approx(aucs)
    # These random features barely hold the third class: scikit-learn's logistic regression reaches 0.66 on it.
    assert aucs["=normal"] > 0.85 and aucs["lesion"] > 0.85
    assert overall(runs / "classes", "classes", "accuracy") == pytest.approx(
        (rows["kind"] == rows["predicted_class"]).mean()
    )


def test_a_finding_is_audited_on_the_rows_that_have_its_label(runs):
    rows = table(runs / "findings")
    known = rows[rows["dark"].isin(["yes", "no"])]
    auc = roc_auc_score(known["dark"] == "yes", known["probability_dark"])
    assert (
        len(known) < len(rows) == 24 and overall(runs / "findings", "dark", "auc") == pytest.approx(auc) and auc > 0.7
    )


def test_a_missing_label_teaches_nothing(flags, tmp_path):
    """Were it read as negative, a finding that is labelled in its positive rows and few others would look rare."""
    rows = table(flags["manifest"].parent, "m.csv").assign(gap=lambda rows: rows.index // 2 % 2)
    rows["gap"] = rows["gap"].astype(str).mask((rows["split"] == "train") & (rows.index > 4), "")
    rows.to_csv(tmp_path / "m.csv", index=False)
    own = {"manifest": tmp_path / "m.csv", "task": "findings", "label_column": "label,gap", "method": "plain"}
    run_config("train", output_dir=tmp_path / "run", **flags | own | {"epochs": 1, "learning_rate": 1e-9})
    share = (rows.query("split == 'train'")["gap"] != "").mean()
    assert table(tmp_path / "run", "history.csv")["train_loss"][0] == pytest.approx(
        np.log(2) * (1 + share) / 2, rel=0.05
    )


@pytest.mark.parametrize("task", ["refer", "classes", slow("grades"), slow("findings")])
def test_evaluation_inference_and_an_export_give_the_runs_columns(task, runs, flags, command, tmp_path):
    run, expected = runs / task, table(runs / task).set_index("image").filter(regex="^(pr|decision)")
    command("export", run, "--out", tmp_path / "model")
    run_config("evaluate", output_dir=run, eval_dir=tmp_path / "site", manifest=flags["manifest"], replicates=20)
    for _ in range(2):
        run_config(
            "inference", output_dir=tmp_path / "model", manifest=flags["manifest"], predictions=tmp_path / "p.csv"
        )
    for found in (table(tmp_path / "site"), table(tmp_path, "p.csv")):
        pd.testing.assert_frame_equal(found.set_index("image").loc[expected.index, list(expected)], expected, atol=1e-4)
    logits = torch.jit.load(tmp_path / "model" / "models" / "model.ts")(
        run_inputs(run, flags["manifest"], "colour")[0]
    ).detach()
    probabilities = logits.softmax(dim=1) if task == "classes" else logits.sigmoid()
    assert probabilities.numpy() == pytest.approx(expected.filter(like="probability_").to_numpy(), abs=1e-4)
    metadata = json.loads((tmp_path / "model" / "configs" / "metadata.json").read_text())
    assert metadata["network_data_format"]["outputs"]["pred"]["num_channels"] == logits.shape[1]
    card = (tmp_path / "model" / "docs" / "README.md").read_text(encoding="utf-8")
    view = {"grades": "vision", "refer": "oedema", "classes": "lesion", "findings": "dark"}[task]
    assert f"{overall(run, view, 'auc'):.3f} (" in card
    assert "its AUC for " in " ".join(card.split()) and "with AdamW at a peak" in card


def test_a_site_with_other_labels_is_asked_only_what_the_model_answers(runs, flags, tmp_path):
    site = {"manifest": flags["manifest"], "eval_dir": tmp_path, "replicates": 20}
    run_config("evaluate", output_dir=runs / "grades", task="binary", label_column="refer", **site)
    found = pd.read_csv(tmp_path / "metrics.csv").query("metric == 'auc'")["value"].iloc[0]
    assert found == pytest.approx(overall(runs / "grades", "referable", "auc"))
    with pytest.raises(InputError, match="This model refers grade 2 or more"):
        run_config("evaluate", output_dir=runs / "grades", positive="3,4", **site)
    rows = table(flags["manifest"].parent, "m.csv")
    rows.assign(other=rows["label"]).to_csv(tmp_path / "m.csv", index=False)
    with pytest.raises(InputError, match="does not predict other"):
        run_config(
            "evaluate", output_dir=runs / "findings", label_column="other", **site | {"manifest": tmp_path / "m.csv"}
        )


@pytest.mark.parametrize(
    "method", [name if name in ("adversarial", "transfer") else slow(name) for name in sorted(set(METHODS) - {"fas"})]
)
def test_every_method_trains_every_task(method, flags, tmp_path):
    for task, own in TASKS.items():
        run_config("train", output_dir=tmp_path / task, **flags | own | {"method": method, "epochs": 2})
        assert table(tmp_path / task).filter(like="probability_").std().gt(0).all()
    rows = table(tmp_path / "findings", "val_predictions.csv")
    known = rows[rows["dark"].isin(["yes", "no"])]
    aucs = (
        roc_auc_score(rows["label"], rows["probability_label"]),
        roc_auc_score(known["dark"], known["probability_dark"]),
    )
    assert record(tmp_path / "findings")["val_auc"] == pytest.approx(np.mean(aucs))
    rows = table(tmp_path / "classes", "val_predictions.csv")
    kinds = rows["kind"].str.lstrip("'")
    aucs = [roc_auc_score(kinds == kind, rows[f"probability_{kind}"]) for kind in set(kinds)]
    assert record(tmp_path / "classes")["val_auc"] == pytest.approx(np.mean(aucs))
    for task in ("grades", "refer", "findings"):  # The calibration of classes can change their ranking.
        run, history = record(tmp_path / task), pd.read_csv(tmp_path / task / "history.csv")
        assert history["val_auc"][run["best_epoch"] - 1] == pytest.approx(run["val_auc"])


def test_grades_of_volumes_continue_after_an_interruption(tiny, volumes, tmp_path, monkeypatch):
    rows = pd.read_csv(volumes)
    rows.assign(grade=rows["label"] * (1 + rows.index % 2)).to_csv(tmp_path / "m.csv", index=False)
    own = {"manifest": tmp_path / "m.csv", "dataset_dir": volumes.parent, "task": "grades", "label_column": "grade"}
    own = tiny | own | {"bundle": "oct_resnet_fas", "positive": "1,2", "batch_size": 4}
    run_config("train", output_dir=tmp_path / "whole", **own)
    interrupt(monkeypatch, output_dir=tmp_path / "run", **own)
    run_config("train", output_dir=tmp_path / "run", **own)
    assert table(tmp_path / "run").equals(table(tmp_path / "whole")) and "probability_2" in table(tmp_path / "run")


def test_the_threshold_is_chosen_on_the_unit_that_decides(flags, tmp_path):
    run_config("train", output_dir=tmp_path, unit="patient", specificity=0.5, **flags | {"report": True})
    threshold = record(tmp_path)["threshold"]
    val, test = (
        table(tmp_path, name).groupby("patient")[["label", "probability"]].max()
        for name in ("val_predictions.csv", "predictions.csv")
    )
    assert (val.query("label == 0")["probability"] < threshold).mean() == 0.5
    assert (table(tmp_path, "val_predictions.csv").query("label == 0")["probability"] < threshold).mean() > 0.5
    auc = pd.read_csv(tmp_path / "metrics.csv").query("metric == 'auc'").iloc[0]
    assert (auc["n"], auc["value"]) == (12, pytest.approx(roc_auc_score(test["label"], test["probability"])))


def test_a_run_holds_a_floor_where_it_can_and_says_where_it_cannot(flags, tmp_path):
    with pytest.raises(InputError, match="needs 19 positive patients in the val split, which has 6"):
        run_config("train", output_dir=tmp_path, sensitivity_floor=0.85, **flags)
    run_config("train", output_dir=tmp_path, sensitivity_floor=0.5, **flags)
    rows, stored = table(tmp_path, "val_predictions.csv"), record(tmp_path)
    edge = sensitivity_floor(rows["probability"], rows["label"], rows["patient"], None, 0.5).threshold
    assert (rows["probability"] >= stored["threshold"]).equals(rows["probability"] >= edge)
    assert len(stored["cautions"]) == 2 and "not promised for F" in stored["cautions"][0]


@pytest.mark.parametrize(
    ("own", "cell", "message"),
    [
        (TASKS["grades"] | {"positive": None}, None, "such as --positive 2,3,4"),
        (TASKS["grades"] | {"positive": "2,3", "negative": "0,1,4"}, None, "grade 2 is referred, and 4 is not"),
        (TASKS["grades"] | {"positive": "0,1,2,3,4"}, None, "not all of them"),
        (TASKS["grades"], ("grade", 9), "--ungradable"),
        (TASKS["grades"], ("grade", 0.5), "not a whole number"),
        (TASKS["refer"], ("oedema", 2), "oedema is '2'"),
        (TASKS["refer"] | {"refer": "grade"}, None, "--refer takes further columns"),
        (TASKS["refer"] | {"refer": "edema"}, None, "no column 'edema'"),
        (TASKS["findings"] | {"refer": "oedema"}, None, "--refer must name some of the findings"),
        (TASKS["classes"] | {"refer": "oedema"}, None, "--refer is for the tasks"),
        (TASKS["classes"], ("kind", "Dark_eye"), "look like one class"),
        (TASKS["findings"], ("dark", "perhaps"), "dark is 'perhaps'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_labels_that_do_not_fit_the_task_are_refused(own, cell, message, flags, tmp_path):
    rows = table(flags["manifest"].parent, "m.csv").astype(object)
    if cell:
        rows.loc[0, cell[0]] = cell[1]
    rows.to_csv(tmp_path / "m.csv", index=False)
    with pytest.raises(InputError, match=message):
        run_config("train", output_dir=tmp_path / "run", **flags | own | {"manifest": tmp_path / "m.csv"})


@given(st.integers(0, 1000))
def test_no_calibration_puts_grades_out_of_order(seed):
    rng, network = torch.Generator().manual_seed(seed), Calibrated(Design(outputs=4, ordered=True)).eval()
    network.calibration.copy_(torch.rand(2, 4, generator=rng) * 3)
    assert (network.calibrated(torch.randn(8, 4, generator=rng)).diff(dim=1) <= 0).all()


def test_the_calibration_of_classes_recovers_the_true_probabilities():
    rng = np.random.default_rng(0)
    true = rng.normal(size=(4000, 3)) * 1.5
    targets, raw = rng.multinomial(1, softmax(true, axis=1)).astype(float), 4 * true + [3, 0, -2]
    slope, intercept = fit_softmax(raw, targets)
    calibrated = softmax(raw * slope + intercept, axis=1)
    assert np.abs(calibrated - softmax(true, axis=1)).max() < 0.05
    assert log_loss(targets, calibrated) < log_loss(targets, softmax(raw, axis=1))


@pytest.mark.parametrize("task", ["grades", slow("classes"), slow("findings")])
def test_deployment_gives_the_columns_of_inference_in_its_table_and_its_reports(task, runs, flags, command, tmp_path):
    from test_deploy import assert_valid, ophthalmic, reports, save  # It skips without MONAI Deploy.

    from fas_monai.deploy import ExportedModel, ScreeningApplication
    from tests.stock_application import probabilities

    model, source, out = tmp_path / "model", tmp_path / "in", tmp_path / "out"
    command("export", runs / task, "--out", model)
    pixels = [np.load(name) for name in pd.read_csv(flags["manifest"])["image"][::40]]
    for i, own in enumerate([pixels[0] // 12, *pixels]):
        save(ophthalmic(own, ImageLaterality=["L", "R", "L", None][i]), source / f"{i}.dcm")
    run_config("inference", output_dir=model, dataset_dir=source, predictions=tmp_path / "p.csv")
    for _ in range(2):
        ScreeningApplication(ExportedModel(model), source, out).run()
    expected, rows = pd.read_csv(tmp_path / "p.csv").filter(regex="^(pr|decision)"), pd.read_csv(out / "results.csv")
    pd.testing.assert_frame_equal(rows[list(expected)], expected, atol=1e-4)
    assert rows["status"].tolist() == ["ungradable", "ok", "ok", "ok"]
    assert (out / "referrals.csv").exists() == rows["decision"].notna().any() == (task == "grades")
    each, found = rows.filter(like="probability_"), reports(out)
    assert probabilities(model, [(own, {}) for own in pixels]) == pytest.approx(each[1:].to_numpy(), abs=1e-4)
    for place, row in rows[1:].iterrows():
        groups = found[row["sop_instance_uid"]][0].content.get_image_measurement_groups()
        stated = {own.tracking_identifier: own.get_measurements()[0].value for own in groups[1:]}
        names = {name: name.removeprefix("probability_") for name in each if name != "probability_2"}
        form = "grade {} or more" if task == "grades" else "{}"
        assert stated == pytest.approx({form.format(own): each.loc[place, name] for name, own in names.items()})
        answers = {one.name.meaning: one.value.meaning for own in groups for one in own.get_qualitative_evaluations()}
        if task == "grades":
            assert answers["Predicted grade"] == f"Grade {row['predicted_grade']:.0f}"
            assert answers["grade 3 or more"] == ("Present" if row["decision_3"] else "Absent")
        elif task == "classes":
            assert answers["Predicted class"] == row["predicted_class"].lstrip("'")
        else:
            assert answers["dark"] == ("Present" if row["decision_dark"] else "Absent")
    assert_valid(out)
    command("monitor", out, "--out", tmp_path / "monitor")
    months = pd.read_csv(tmp_path / "monitor" / "months.csv")
    assert months["referral_rate"].notna().all() == (task == "grades") and months["ungradable_share"][0] == 0.25


@pytest.mark.parametrize(("grades", "scale"), [([0, 2, 3, 4], range(5)), ([10, 20, 35, 47], [10, 20, 35, 47])])
def test_kappa_keeps_the_place_of_an_absent_grade(grades, scale):
    true, predicted = np.random.default_rng(0).choice(grades, (2, 200))
    rows = Table.from_frame(pd.DataFrame({"grade": true, "predicted_grade": predicted, "p": 0.5, "g": "a"}), "t")
    task = Grades("grade", Classes(list(map(str, grades[2:])))).fitted(rows)
    options = Options(score="p", label="grade", groups="g", replicates=20)
    found = report_classes(rows, ClassColumns(*task.agreement), options).everyone.kappa.value
    assert found == pytest.approx(cohen_kappa_score(true, predicted, labels=scale, weights="quadratic"))


@pytest.mark.parametrize(
    ("cells", "levels", "expected"),
    [
        (["0,0", "1", "1,0", "2.0"], (), [0, 1, 1, 2]),
        (["good", "Poor quality", "usable"], ("good", "usable", "poor quality"), [0, 2, 1]),
    ],
)
def test_classes_are_read_alike_in_training_and_in_the_audit(cells, levels, expected):
    rows, problems = Table.from_frame(pd.DataFrame({"dx": cells}), "t"), Problems("t")
    task = Categories("dx", levels=levels).fitted(rows)
    targets = task.read(rows, problems)
    assert targets.tolist() == np.eye(3)[expected].tolist()
    assert [view.classes.read(rows.column("dx"), problems).tolist() for view in task.views] == targets.T.tolist()
    assert not problems.found


def test_grades_with_a_leading_zero_are_refused_for_that():
    rows = Table.from_frame(pd.DataFrame({"grade": ["00", "01", "02", "03"]}), "t")
    with pytest.raises(InputError, match="leading zero") as caught:
        Grades("grade", Classes(["2", "3"])).fitted(rows)
    assert omits(str(caught.value), "is referred")
