"""A threshold for each group, from the run to the clinic."""

import json
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import omits, run_config
from dicom_files import ophthalmic
from monai.bundle import ConfigParser
from sklearn.metrics import recall_score

from benchmarks import group_thresholds
from fas_monai import audit_predictions, compare_predictions
from fas_monai.cli import main
from fas_monai.core.errors import InputError
from fas_monai.runs import TrainedModel
from fas_monai.runs.group_thresholds import Grouping, GroupThresholds, Thresholds

BY = "age:50+site"
YOUNG, OLD, FEW = (
    f"{age} \N{MULTIPLICATION SIGN} {site}"
    for age, site in [("under 50", "Oslo"), ("50 and over", "Oslo"), ("under 50", "Lima, Peru")]
)


@pytest.fixture(scope="module")
def rows(pictures):
    """Each synthetic picture is a patient. Lima has too few cases, and only the test split has Cairo or no age."""
    rows = pd.read_csv(pictures, dtype=str).sample(frac=1, random_state=1)
    rank = rows.groupby("label").cumcount().to_numpy()
    return rows.assign(
        patient=[f"p{index}" for index in rows.index],
        split=np.select([rank < 20, rank < 42], ["train", "val"], "test"),
        age=np.where(rank == 59, "", np.where((rank % 4 == 1) | (rank % 10 == 0), "35", "64")),
        site=np.select([rank == 58, rank % 10 == 0], ["Cairo", "Lima, Peru"], "Oslo"),
    )


@pytest.fixture(scope="module")
def flags(tiny, rows, pictures, tmp_path_factory):
    rows.to_csv(manifest := tmp_path_factory.mktemp("by group") / "m.csv", index=False)
    given = {"manifest": manifest, "dataset_dir": pictures.parent, "threshold_by": BY, "sensitivity_floor": 0.5}
    return tiny | given | {"attribute": None, "method": "plain", "epochs": 1, "replicates": 20}


@pytest.fixture(scope="module")
def run(flags):
    run_config("train", output_dir=(run := flags["manifest"].parent / "run"), **flags | {"report": True})
    return run


@pytest.fixture(scope="module")
def export(run):
    main(["export", str(run), "--out", str(run.parent / "model")])
    return run.parent / "model"


def stored(run):
    """Each group's threshold, as plain JSON has it."""
    record = json.loads((run / "run.json").read_text())
    by = record["group_thresholds"]
    thresholds = {name: own["thresholds"][0] for name, own in by["groups"].items()}
    return thresholds | {"unknown": record["threshold"]}, by["pooled"]["thresholds"][0]


def check_table(table, run):
    """Each row has the threshold of its age and site, and the decision that this gives."""
    thresholds, _ = stored(run)
    names = np.where(table["age"] < 50, "under 50", "50 and over") + " \N{MULTIPLICATION SIGN} " + table["site"]
    names = names.where(names.isin(thresholds) & table["age"].notna(), "unknown")
    assert table["threshold_group"].tolist() == names.tolist()
    assert table["threshold"].tolist() == pytest.approx(names.map(thresholds).tolist(), abs=1e-12)
    assert table["decision"].tolist() == (table["probability"] >= table["threshold"]).tolist()


def overall(metrics, name):
    return metrics.query("metric == @name")["value"].iloc[0]


def test_a_run_decides_reports_and_is_audited_by_each_groups_threshold(run):
    (thresholds, pooled), table = stored(run), pd.read_csv(run / "predictions.csv")
    assert set(thresholds) == {YOUNG, OLD, FEW, "unknown"} and thresholds[YOUNG] != thresholds[OLD]
    assert thresholds[FEW] == pooled and thresholds["unknown"] == min(pooled, *thresholds.values())
    assert torch.load(run / "models" / "model.pt")["threshold"].item() == thresholds["unknown"]
    check_table(table, run)
    assert (table["threshold_group"] == "unknown").sum() == 4
    page = (run / "report.html").read_text()
    assert "takes the pooled threshold" in page and "3 of the 5 positive patients" in page
    assert f"{thresholds[OLD]:.4f}" in page and "get the lowest threshold: 4 of 36" in page
    assert "uses the patient&#39;s age and site, which some laws restrict" in page.partition("How good is it?")[0]
    referred = table["decision"].mean()
    assert referred < (table["probability"] >= thresholds["unknown"]).mean()
    audit = audit_predictions(run, replicates=20)
    assert f"take the pooled threshold: {FEW}." in str(audit)
    for metrics in (pd.read_csv(run / "metrics.csv"), audit.metrics):
        assert overall(metrics, "positive_rate") == pytest.approx(referred) and OLD in set(metrics["group"])


def test_the_card_reports_the_groups_that_have_their_own_thresholds(export):
    """They are no --attribute of this run."""
    performance = (export / "docs" / "README.md").read_text().partition("### Model performance")[2]
    assert f"| {OLD} |" in performance


def test_the_benchmark_finds_the_runs_own_decisions(run):
    manifest, probabilities, is_test = group_thresholds.read(run, BY)
    _, decided, too_few = group_thresholds.decisions(manifest, probabilities, [is_test], BY, floor=0.5)
    table = pd.read_csv(run / "predictions.csv")
    has_own = table["threshold_group"].isin([YOUNG, OLD])
    assert decided[is_test][has_own].tolist() == table["decision"][has_own].tolist() and too_few == {FEW}


def test_a_bad_attribute_is_refused_before_training(flags, tmp_path):
    for changes, message in (
        ({"threshold_by": "agee:50"}, "no column 'agee'"),
        ({"threshold_by": "age:18"}, "needs two known groups"),
        ({"task": "classes"}, "not for --task classes"),
    ):
        with pytest.raises(InputError, match=message):
            run_config("train", output_dir=tmp_path / "run", **flags | changes)
        assert not (tmp_path / "run" / "history.csv").exists()


def test_inference_takes_the_group_from_the_manifest(run, rows, pictures, tmp_path):
    rows = rows.query("split == 'test'")
    rows.assign(site=rows["site"].str.upper()).to_csv(tmp_path / "m.csv", index=False)
    given = {"output_dir": run, "dataset_dir": pictures.parent, "predictions": tmp_path / "out.csv"}
    run_config("inference", manifest=tmp_path / "m.csv", **given)
    found = pd.read_csv(tmp_path / "out.csv")
    check_table(found.assign(age=pd.to_numeric(rows["age"]).to_numpy(), site=rows["site"].to_numpy()), run)
    rows.drop(columns="age").to_csv(tmp_path / "m.csv", index=False)
    for source in ({}, {"manifest": tmp_path / "m.csv"}):
        with pytest.raises(InputError, match="needs a --manifest with age and site"):
            run_config("inference", **given, **source)
    run_config("inference", manifest=tmp_path / "m.csv", threshold=0, **given)
    assert set(pd.read_csv(tmp_path / "out.csv")["decision"]) == {1}
    with patch("fas_monai.runs.trained.logger") as log:
        assert TrainedModel(run).rule(0.5).by is None
    assert "in place of the thresholds by" in log.warning.call_args.args[0]


@pytest.mark.slow
def test_an_export_says_what_the_decision_uses_and_evaluates_as_the_run(export, run, flags, tmp_path):
    card, (thresholds, _) = (export / "docs" / "README.md").read_text(), stored(run)
    assert "uses the patient's age and site" in card and "Some laws restrict" in card and "--group site=NAME" in card
    assert f"| {OLD} | {thresholds[OLD]:.4f} |" in card and omits(card, "The model is given no demographics.")
    for name in ("docs/README.md", "configs/metadata.json", "configs/inference.json"):
        assert "know no group, and give no decision" in (export / name).read_text()
    after = ConfigParser(json.loads((export / "configs" / "inference.json").read_text())["postprocessing"])
    with patch("fas_monai.deploy.stock.logger") as log:
        step = after.get_parsed_content()
        assert [step({"pred": torch.zeros(1), "status": "ok"})["pred"].item() for _ in range(2)] == [0.5, 0.5]
    assert ["know no group" in call.args[0] for call in log.warning.call_args_list] == [True]
    given = {name: flags[name] for name in ("manifest", "dataset_dir", "replicates")}
    run_config("evaluate", output_dir=export, eval_dir=tmp_path, **given)
    check_table(table := pd.read_csv(tmp_path / "predictions.csv"), run)
    assert table["decision"].tolist() == pd.read_csv(run / "predictions.csv")["decision"].tolist()


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({"PatientAge": "039Y"}, "under 40"),
        ({"PatientAge": "040Y", "PatientBirthDate": "20000101"}, "40 and over"),
        ({"PatientAge": "100M"}, "under 40"),
        ({"PatientBirthDate": "19840101"}, "40 and over"),
        ({"PatientBirthDate": "19840102"}, "under 40"),
        ({"PatientAge": "000Y", "PatientBirthDate": "19500101"}, "40 and over"),
        ({"PatientAge": "999Y", "PatientBirthDate": "19000101"}, ""),
        ({"PatientBirthDate": "20240101"}, ""),
        ({"PatientBirthDate": ""}, ""),
        ({"StudyDate": None}, ""),
    ],
)
def test_the_age_comes_from_the_header(header, expected):
    groups = patient_groups({"Age:40": "Age"}, ["under 40", "40 and over"])
    assert groups(ophthalmic(np.zeros((2, 2), np.uint8), **header)) == expected


def patient_groups(parts, names, flag=None):
    from fas_monai.deploy.patient_groups import PatientGroups

    one, grouping = Thresholds(thresholds=[0.5]), Grouping(attribute="+".join(parts), parts=parts)
    return PatientGroups(GroupThresholds(grouping=grouping, pooled=one, groups=dict.fromkeys(names, one)), flag)


@pytest.mark.parametrize("names", [("F", "M"), ("female", "Male"), ("Women", "Men")])
def test_the_sex_comes_from_the_header_in_the_models_spelling(names):
    groups = patient_groups({"gender": "gender"}, names)
    found = [groups(ophthalmic(np.zeros((2, 2), np.uint8), PatientSex=sex)) for sex in ("F", "M", "O", None)]
    assert found == [*names, "", ""]


@pytest.mark.parametrize(
    ("parts", "names", "flag", "message"),
    [
        ({"site": "site"}, ["Oslo", "Lima"], None, "pass --group site=NAME. The model knows Oslo, Lima"),
        ({"site": "site"}, ["Oslo", "Lima"], "site=Olso", "Did you mean 'Oslo'"),
        ({"site": "site"}, ["Oslo", "Lima"], "sight=Oslo", "takes site alone"),
        ({"site": "site"}, ["Oslo", "Lima"], "Oslo", "as in site=NAME"),
        ({"site": "site"}, ["Oslo", "Lima"], "site=Oslo,site=Lima", "each attribute once"),
        ({"sex": "sex"}, ["F", "M"], "sex=F", "reads them from the DICOM header"),
        ({"sex": "sex"}, ["1", "2"], None, "does not give sex as the model learned it"),
        ({"sex": "sex"}, ["H", "M"], None, "does not give sex as the model learned it"),
        ({"age": "age"}, ["young", "old"], None, "does not give age as the model learned it"),
        ({"age_at_onset:9": "age_at_onset"}, ["under 9", "9 and over"], None, "pass --group age_at_onset=NAME"),
    ],
)
def test_a_missing_or_misspelt_group_is_refused(parts, names, flag, message):
    with pytest.raises(InputError, match=message):
        patient_groups(parts, names, flag)


def test_a_new_site_is_named_as_unknown():
    assert patient_groups({"site": "site"}, ["Oslo", "Lima"], "site=unknown").possible == [""]
    assert patient_groups({"site": "site"}, ["Oslo", "Lima"], " Site = oslo").possible == ["Oslo"]


def test_every_result_of_a_deployment_names_its_threshold(export, run, pictures, command, tmp_path):
    pytest.importorskip("holoscan")
    from test_deploy import comments, reports
    from test_referrals import anew, visit_reports
    from test_visit_pdf import page_in

    from fas_monai.deploy.model import ExportedModel

    with pytest.raises(InputError, match="pass --group site=NAME"):
        ExportedModel(export)
    with pytest.raises(InputError, match="never goes with --threshold"):
        ExportedModel(export, threshold=0.5, group="site=Oslo")
    model, (thresholds, _), out = ExportedModel(export, group="site=oslo"), stored(run), tmp_path / "out"
    low, high = sorted([YOUNG, OLD], key=thresholds.get)
    tested = pd.concat(map(pd.read_csv, [run / "predictions.csv", run / "val_predictions.csv"]))
    between = tested.iloc[(tested["probability"] - (thresholds[low] + thresholds[high]) / 2).abs().argmin()]
    pixels, ages = np.load(pictures.parent / between["image"]), {YOUNG: "035Y", OLD: "064Y"}
    # The same images come again, with a corrected age.
    for group, referral in ((low, "refer"), (high, "no referral")):
        eyes = [(pixels, "p", eye, f"1.{i}", {"PatientAge": ages[group]}) for i, eye in enumerate("LR")]
        visit = anew(tmp_path, model, *eyes).loc["p"]
        assert (visit["referral"], float(visit["threshold"]), visit["threshold_group"]) == (
            referral,
            thresholds[group],
            group,
        )
        results = pd.read_csv(out / "results.csv")[-2:]
        assert results["threshold"].tolist() == pytest.approx([thresholds[group]] * 2, abs=1e-12)
        assert set(results["threshold_group"]) == {group}
        said, report = f"the group is {group}: {thresholds[group]:.4f}", visit_reports(out / "referrals")["p"]
        stated = [measured for _, measured in reports(out).values()]
        for measured in (*stated, *report.content.get_image_measurement_groups()[1:]):
            assert measured.get_measurements()[1].value == pytest.approx(thresholds[group])
        assert len(stated) == 2 and said in comments(report) and said in page_in(out / "pdf")[2]
    # Its images now disagree, so the visit has no one threshold, and names both.
    visit = anew(tmp_path, model, (pixels, "p", "L", "1.0", {"PatientAge": ages[low]})).loc["p"]
    assert (visit["referral"], visit["threshold"], visit["threshold_group"]) == ("refer", "", f"{OLD}; {YOUNG}")
    assert all(f"{thresholds[group]:.4f}" in page_in(out / "pdf")[2] for group in (low, high))
    # A corrected --group replaces the reports too.
    eyes = [(pixels, "p", eye, f"1.{i}", {"PatientAge": "035Y"}) for i, eye in enumerate("LR")]
    visit = anew(tmp_path, ExportedModel(export, group="site=Lima, Peru"), *eyes).loc["p"]
    assert (float(visit["threshold"]), visit["threshold_group"]) == (thresholds[FEW], FEW)
    assert "takes the pooled threshold" in page_in(out / "pdf")[2]
    command("monitor", out, "--out", tmp_path / "monitor")
    assert f"{thresholds[FEW]:.4g} for {FEW}" in pd.read_csv(tmp_path / "monitor" / "models.csv")["threshold"][0]
    assert f"group: {FEW} (1)." in (tmp_path / "monitor" / "report.html").read_text()


@pytest.mark.slow
def test_the_commands_take_the_group(export, rows, pictures, command, tmp_path):
    from clinic import Service, photograph
    from conftest import FORKS
    from dicom_files import save

    pixels, (thresholds, _) = np.load(pictures.parent / rows["image"].iloc[0]), stored(export)
    save(photograph(pixels, 1, "L", PatientAge="035Y"), tmp_path / "in" / "1.dcm")
    command("deploy", export, "--input", tmp_path / "in", "--out", tmp_path / "out", "--group", "site=Oslo")
    with Service(FORKS, export, tmp_path / "out") as service:
        assert service.port is None and "pass --group site=NAME" in service.log
    with Service(FORKS, export, tmp_path / "out", "--group", "site=Oslo") as service:
        service.send(photograph(pixels // 12, 2, "L", PatientAge="064Y"))
        assert service.answer(2, "retake")["threshold"] == ""
    results = pd.read_csv(tmp_path / "out" / "results.csv")
    assert results["threshold"].tolist() == pytest.approx([thresholds[YOUNG], thresholds[OLD]], abs=1e-12)


@pytest.fixture(scope="module")
def local(pictures, tmp_path_factory):
    """Other synthetic pictures, as those of a site."""
    from clinic import retaken

    folder, rows = tmp_path_factory.mktemp("site"), pd.read_csv(pictures)[::2].drop(columns="split")
    for index, name in rows["image"].items():
        np.save(folder / f"{index}.npy", retaken(np.load(pictures.parent / name)[::-1], name))
    rows = rows.assign(image=[f"{index}.npy" for index in rows.index], age=[35, 64] * 30, site="Oslo")
    rows.to_csv(folder / "m.csv", index=False)
    rows.drop(columns="site").to_csv(folder / "no site.csv", index=False)
    return folder


def test_adapt_keeps_the_attribute_and_needs_its_columns(run, local, command, tmp_path):
    with pytest.raises(SystemExit, match="pass --threshold_by none"):
        command("adapt", run, "--manifest", local / "no site.csv", "--out", tmp_path / "new")
    command("adapt", run, "--manifest", local / "m.csv", "--out", tmp_path / "new", "--replicates", 20)
    thresholds, _ = stored(tmp_path / "new")
    assert set(thresholds) == {YOUNG, OLD, "unknown"} and thresholds[YOUNG] != thresholds[OLD]
    check_table(after := pd.read_csv(tmp_path / "new" / "predictions.csv"), tmp_path / "new")
    check_table(before := pd.read_csv(tmp_path / "new" / "before_after" / "before.csv"), run)
    gain = np.diff([recall_score(table["label"], table["decision"], pos_label=0) for table in (before, after)])
    changes = pd.read_csv(tmp_path / "new" / "before_after" / "comparison.csv").query("metric == 'specificity'")
    assert changes["difference"].iloc[0] == pytest.approx(gain[0])


@pytest.mark.slow
def test_adapt_sets_and_resets_it(run, trained, local, command, tmp_path):
    given = "--manifest", local / "no site.csv", "--replicates", 20, "--sensitivity", 0.5, "--threshold_by"
    command("adapt", run, "--out", tmp_path / "one", *given, "none")
    assert TrainedModel(tmp_path / "one").rule().by is None
    assert "decision" not in pd.read_csv(tmp_path / "one" / "predictions.csv")
    command("adapt", trained, "--out", tmp_path / "each", *given, "age:50")
    assert set(stored(tmp_path / "each")[0]) == {"under 50", "50 and over", "unknown"}
    table = compare_predictions(tmp_path / "one", tmp_path / "each", replicates=20).table
    one, each = (pd.read_csv(tmp_path / name / "predictions.csv") for name in ("one", "each"))
    decisions = one["probability"] >= TrainedModel(tmp_path / "one").rule().threshold, each["decision"]
    expected = [recall_score(one["label"], decided, pos_label=0) for decided in decisions]
    assert table.query("metric == 'specificity'")[["a", "b"]].iloc[0].tolist() == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "task",
    [
        {"task": "grades", "label_column": "grade", "positive": "2,3", "refer": "oedema"},
        {"task": "findings", "label_column": "label,oedema"},
    ],
)
def test_folds_of_several_outputs_by_patient(flags, rows, task, command, tmp_path):
    """The group differs between some patients' two eyes."""
    index = np.arange(len(rows := rows.sort_index()))
    rows = rows.assign(patient=index // 2, eye=np.where(index % 2, "left", "right"))
    rows = rows.assign(grade=2 * rows["label"].astype(int) + index // 2 % 2, oedema=index // 2 % 3 % 2)
    rows.assign(age=np.where((index // 2 % 4 < 2) ^ (index % 20 == 0), 35, 64)).to_csv(tmp_path / "m.csv", index=False)
    given = {"manifest": tmp_path / "m.csv", "threshold_by": "age:50", "sensitivity_floor": 0.05, "unit": "patient"}
    run_config("train", output_dir=tmp_path / "run", folds=2, **flags | task | given | {"report": True})
    table = pd.read_csv(tmp_path / "run" / "predictions.csv")
    for (fold, group), part in table.groupby(["fold", "threshold_group"]):
        own = TrainedModel(tmp_path / "run" / "folds" / str(fold)).rule().of_group(group).thresholds[-1]
        assert part["threshold_oedema"].tolist() == pytest.approx([own] * len(part))
        assert part["decision_oedema"].tolist() == (part["probability_oedema"] >= own).tolist()
    patients = table.groupby("patient")[["decision" if "refer" in task else "decision_label"]].max()
    for metrics in (
        pd.read_csv(tmp_path / "run" / "metrics.csv"),
        audit_predictions(tmp_path / "run", replicates=20).metrics,
    ):
        assert overall(metrics, "positive_rate") == pytest.approx(patients.mean().item())
    command("export", tmp_path / "run", "--out", tmp_path / "model")
    assert "for oedema |" in (tmp_path / "model" / "docs" / "README.md").read_text()
    path = tmp_path / "run" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"finished": False}))
    with pytest.raises(InputError, match="finished with --threshold_by age:50, which every fold must share"):
        run_config("train", output_dir=tmp_path / "run", folds=2, **flags | task | given | {"threshold_by": "none"})


@pytest.mark.slow
def test_a_study_counts_each_runs_own_decisions(rows, pictures, tmp_path):
    from test_study_designs import prepare, read, study

    rows = rows.assign(site=np.where(np.arange(len(rows)) % 2, "A", "B"))
    settings = {"threshold_by": "age:50", "sensitivity_floor": 0.2}
    out = study(prepare(tmp_path, pictures, rows, settings, outside="site", methods=["plain"], seeds=[0]))
    found = read(out / "outside.csv", "side == 'outside' and metric == 'specificity'").set_index("left_out")["mean"]
    for path in out.glob("runs/*/predictions.csv"):
        table = pd.read_csv(path).query("study_side == 'outside'")
        assert found[table["site"].iloc[0]] == pytest.approx(
            recall_score(table["label"], table["decision"], pos_label=0)
        )
