"""`fas-monai explain`: each cause on synthetic features, then tables, then runs on synthetic phantoms."""

import base64
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from conftest import omits, run_config, slow
from fire.parser import DefaultParseValue
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from benchmarks.planted_causes import PLANTED, diagnoses, named_first, planted
from fas_monai.cli import load_command, main
from fas_monai.core.arguments import parse
from fas_monai.core.errors import Problems
from fas_monai.core.text import split_option
from fas_monai.runs.predictor import Predictor, Reading
from fas_monai.tables.attributes import Attribute, read_crossed
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.reading import Table
from fas_monai.workflows.explain.command import explanation_of
from fas_monai.workflows.explain.exhibits import Curator
from fas_monai.workflows.explain.maps import evidence_map, views_of
from fas_monai.workflows.explain.options import ExplainOptions
from fas_monai.workflows.explain.runs import _other_columns

FLAGS = ("--score", "score", "--label", "label", "--replicates", 200)


@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_cause_is_named_first(cause):
    assert named_first(planted(cause, seed=0, replicates=200)) == PLANTED[cause]


@pytest.mark.parametrize(("cause", "column"), [("case mix", "grade"), ("shortcut", "camera")])
def test_the_images_of_a_blamed_column_are_of_the_levels_in_which_the_groups_differ_most(cause, column):
    evidence = planted(cause, seed=0, replicates=50)
    evidence = replace(evidence, factors=evidence.factors * (cause == "case mix"))  # A shortcut needs no --by.
    diagnosis, cohort = diagnoses(evidence)[0], evidence.cohort
    exhibit, factor = Curator(evidence, "disease", 2).of_causes(diagnosis)[0], cohort.columns[column]
    rows = pd.DataFrame({"level": np.take(factor.names, factor.codes), "label": cohort.label}, cohort.case)
    rows = rows.drop(-1).query(f"label == {int('with disease' in exhibit.title)}")
    groups = dict(zip(exhibit.rows, (rows[rows.index.isin(cases)] for cases in diagnosis.question.rows), strict=True))
    worse, better = (group["level"].value_counts(normalize=True) for group in groups.values())
    for name, samples in exhibit.rows.items():
        for sample, level in zip(samples, ((worse - better).idxmax(), (worse - better).idxmin()), strict=True):
            assert groups[name]["level"][sample.cases].tolist() == [level] * 2
            assert f"{column} {level}: {(groups[name]['level'] == level).mean():.0%}" in sample.caption


def test_blamed_quality_is_shown_by_each_groups_poorest_and_typical_images():
    evidence = planted("image quality", seed=0, replicates=50)
    diagnosis = diagnoses(evidence)[0]
    exhibit = Curator(evidence, "disease", 1).of_causes(diagnosis)[0]
    for (poorest, typical), cases in zip(exhibit.rows.values(), diagnosis.question.rows, strict=True):
        quality = evidence.quality[cases[evidence.cases.label[cases] == 0]]
        assert evidence.quality[poorest.cases] == quality.min()
        assert (quality < evidence.quality[typical.cases]).mean() == pytest.approx(0.5, abs=0.01)


@pytest.fixture
def milder():
    """An equally good model, and milder disease in group b."""
    rng = np.random.default_rng(0)
    group, label = rng.choice(["a", "b"], 3000), rng.integers(2, size=3000)
    grade = label * np.where(rng.random(3000) < np.where(group == "b", 0.8, 0.2), 1, 3)
    return pd.DataFrame({"group": group, "label": label, "grade": grade, "score": expit(grade + rng.normal(size=3000))})


@pytest.fixture
def explain(command, tmp_path, capsys):
    """Returns the line that opens the explanation of a table."""

    def run(rows, *flags):
        rows.to_csv(tmp_path / "p.csv", index=False)
        command("explain", tmp_path / "p.csv", "--out", tmp_path / "out", *FLAGS, *flags)
        return capsys.readouterr().out.split("\n\n")[1]

    return run


def test_an_adjusted_auc_is_scikit_learns_with_weights_to_everyones_mix(milder, explain, tmp_path):
    assert "likeliest cause is case mix (grade)" in explain(milder, "--groups", "group", "--by", "grade")
    found, cause = (
        pd.read_csv(tmp_path / "out" / "explanation.csv"),
        pd.read_csv(tmp_path / "out" / "causes.csv").iloc[0],
    )
    assert f"differ in grade. It explains {min(cause['closed'] / cause['gap'], 1):.0%} of the gap" in page_text(
        tmp_path
    )
    assert list(found)[:7] == ["attribute", "group", "factor", "auc", "adjusted_auc", "ci_low", "ci_high"]
    for row, (_, own) in zip(found.itertuples(), milder.groupby("group"), strict=True):
        weights = own["grade"].map(milder["grade"].value_counts() / own["grade"].value_counts())
        assert row.auc == pytest.approx(roc_auc_score(own["label"], own["score"]))
        assert row.adjusted_auc == pytest.approx(roc_auc_score(own["label"], own["score"], sample_weight=weights))
        assert row.ci_low < 0.872 < row.ci_high  # The mean of the true AUCs of the two grades.


def test_intervals_count_patients_and_ignore_the_order_of_rows(milder, explain, tmp_path):
    def widths(rows):
        explain(rows, "--groups", "group", "--by", "grade")
        found = pd.read_csv(tmp_path / "out" / "explanation.csv")
        return (found["ci_high"] - found["ci_low"]).tolist()

    rows = milder.assign(patient=milder.index)
    assert widths(pd.concat([rows] * 4).sample(frac=1, random_state=0)) == pytest.approx(widths(pd.concat([rows] * 2)))


def test_without_the_column_that_explains_it_a_gap_is_unexplained(milder, explain, tmp_path):
    rows = milder.assign(eye=["left", "right"] * 1500)
    assert explain(rows, "--groups", "group", "--by", "eye").startswith("By group: unexplained.")
    causes = pd.read_csv(tmp_path / "out" / "causes.csv").set_index("cause")["result"]
    assert causes["case mix"] == "does not fit" and causes["shortcut"] == causes["wrong labels"] == "not tested"


def test_a_group_that_lacks_a_level_gets_no_adjusted_auc(milder, explain, tmp_path):
    explain(milder.query("group == 'a' or grade < 3"), "--groups", "group", "--by", "grade")
    row = pd.read_csv(tmp_path / "out" / "explanation.csv").iloc[1]
    assert np.isnan(row["adjusted_auc"]) and row["note"].startswith("undefined: it has the levels of only")


def test_shifted_logits_name_adapt(milder, explain):
    score = np.random.default_rng(1).normal(size=3000) + 2 * milder["label"] - (milder["group"] == "b")
    line = explain(milder.assign(score=score), "--groups", "group")
    assert "likeliest cause is shifted scores" in line and "fas-monai adapt" in line


def test_a_lower_auc_does_not_hide_the_shifted_scores_of_another_group(milder, explain, tmp_path):
    """The clearest gap in the decisions is b's missed cases, which its AUC accounts for."""
    rng = np.random.default_rng(1)
    group = rng.choice(["a", "b", "c"], 3000)
    means = {"a": (0, 2.5), "b": (-0.2, 0.5), "c": (0.6, 2.2)}
    score = rng.normal([means[name][label] for name, label in zip(group, milder["label"], strict=True)])
    explain(milder.assign(group=group, score=score), "--groups", "group", "--threshold", 1)
    causes = pd.read_csv(tmp_path / "out" / "causes.csv").query("cause == 'shifted scores' and metric != 'auc'")
    assert causes[["group", "metric", "result"]].to_numpy().tolist() == [["c", "specificity", "fits"]]
    assert "narrows the gap by 0." in causes["evidence"].item() and "--threshold_by group" in page_text(tmp_path)


@pytest.fixture
def advice(command, tmp_path, capsys):
    """Returns the line that opens the explanation of a run with these predictions and settings."""

    def run(rows, *flags, **settings):
        settings = {"method": "plain", "task": "binary", "attribute": ["age:50"], "image_column": "id"} | settings
        record = {"format_version": 5, "settings": settings, "finished": True, "threshold": 0.7, "preprocessing": None}
        (folder := tmp_path / "my run").mkdir(exist_ok=True)
        (folder / "run.json").write_text(json.dumps(record | {"balances_classes": settings["method"] == "fas"}))
        rows = rows.assign(id=rows.index, patient=rows.index, age=np.where(rows["group"] == "a", 70, 30))
        rows.rename(columns={"score": "probability"}).to_csv(folder / "predictions.csv", index=False)
        command("explain", folder, "--out", tmp_path / "out", "--unit", "patient", "--replicates", 100, *flags)
        return capsys.readouterr().out.split("\n\n")[1]

    return run


def test_shifted_scores_name_a_threshold_for_each_group_and_no_remedy_that_the_run_has(milder, advice, tmp_path):
    score = np.random.default_rng(1).normal(size=3000) + 2 * milder["label"] - (milder["group"] == "b")
    rows = milder.assign(score=expit(score), pigment_third=milder["group"])
    line = advice(rows, "--unknown", "0,-9")
    assert "`--method fas --attribute age:50" in line and "`--threshold_by age:50 --unknown" in line
    words = shlex.split(re.search(r"`fas-monai adapt ([^`]*--threshold_by[^`]*)`", line)[1])
    flags = parse("adapt", load_command("adapt"), words)
    assert (flags["threshold_by"], flags["unknown"]) == ("age:50", "0,-9") and words[0] == str(tmp_path / "my run")
    assert omits(line, "An ensemble tends")
    line = advice(rows, method="fas")
    assert omits(line, "To narrow the gap") and "--threshold_by" in line
    line = advice(rows, "--groups", "pigment_third")
    assert "split.csv as --manifest" in line and omits(line, "--threshold_by")
    with pytest.raises(SystemExit, match="`--groups pigment_third`"):
        advice(rows, attribute=[])


def test_an_unexplained_gap_in_auc_names_an_ensemble_where_one_can_help(milder, advice):
    assert "new `--output_dir` and `--members 3`" in advice(milder)
    for settings in ({"members": 3}, {"frozen": True, "hidden": 0}):
        line = advice(milder, **settings)
        assert "unexplained" in line and omits(line, "An ensemble tends")


def test_ungradable_images_explain_a_groups_false_alarms(milder, explain, tmp_path):
    rng = np.random.default_rng(1)
    poor = rng.random(3000) < np.where(milder["group"] == "b", 0.3, 0.02)
    score = np.where(poor, np.nan, rng.normal(size=3000) + 2 * milder["label"])
    line = explain(milder.assign(score=score, status=np.where(poor, "ungradable", "ok")), "--groups", "group")
    assert "likeliest cause is image quality. The specificity" in line and "Retake the poor images of b" in line
    explanation = explanation_of(
        tmp_path / "p.csv", tmp_path / "out", {"score": "score", "label": "label", "groups": "group", "replicates": 50}
    )
    (exhibit,) = Curator(explanation.evidence, "disease", 2).of_causes(explanation.diagnoses[-1])
    withheld, _ = exhibit.rows["b"]
    assert np.isnan(explanation.evidence.score[withheld.cases]).tolist() == [True, True]
    assert f"Without a result: {(poor & (milder['group'] == 'b')).sum()} of" in withheld.caption


def test_no_gap_leaves_chance_open_and_says_how_many_cases_would_tell(predictions, explain):
    line = explain(predictions, "--groups", "eye")
    assert "chance is not ruled out" in line and "positive cases to see" in line and "--folds" in line


def page_text(tmp_path):
    return BeautifulSoup((tmp_path / "out" / "report.html").read_text(encoding="utf-8"), "html.parser").text


def suggested_groups(line, rows):
    """The groups that training would make of the flags in this line."""
    words = shlex.split(re.search(r"`(--method [^`]*)`", line)[1])
    flags = {flag: split_option(DefaultParseValue(value)) for flag, value in zip(words[::2], words[1::2], strict=True)}
    table = Table.from_frame(rows, "rows")
    return read_crossed(table, flags["--attribute"], flags.get("--unknown", []), Problems("rows")).names


@pytest.fixture
def shortcut(milder):
    """The scores follow the camera, which tells the label in group a alone."""
    rng = np.random.default_rng(1)
    camera = rng.random(3000) < np.where(milder["group"] == "a", 0.1 + 0.8 * milder["label"], 0.5)
    return milder.assign(camera=camera * 1, score=expit(milder["label"] + 1.5 * camera + rng.normal(size=3000) - 1))


def test_a_table_cannot_clear_a_column_that_may_be_a_shortcut(shortcut, explain, tmp_path):
    line = explain(shortcut, "--groups", "group", "--by", "camera:0.5")
    assert "likeliest cause is case mix or a shortcut (camera)" in line and omits(page_text(tmp_path), "no remedy")
    assert suggested_groups(line, shortcut) == ["under 0.5", "0.5 and over"]


def test_a_noisy_record_of_severity_is_not_taken_for_a_shortcut():
    evidence = planted("case mix", seed=0, replicates=200)
    cohort, rng = evidence.cohort, np.random.default_rng([0, 99])
    noted = rng.random(2500)[cohort.patient] < np.where(cohort.columns["grade"].codes == 2, 0.9, 0.1)
    cohort.columns["noted"] = Attribute(noted * 1, ["no", "yes"], "noted")
    (test,) = (test for test in diagnoses(evidence)[0].tests if test.factor == "noted")
    assert test.closed.low > 0 and test.weight > 0.15 and test.result == "does not fit"


def test_a_run_clears_a_column_only_if_it_could_test_it_as_a_shortcut():
    evidence = planted("shortcut", seed=0, replicates=50)
    adapted = replace(evidence, cohort=replace(evidence.cohort, trained=evidence.cohort.trained & False))
    assert diagnoses(adapted)[0].causes[0].title == "case mix or a shortcut (camera)"


@pytest.mark.parametrize(("name", "noise"), [("band", 0), ("predicted_grade", 0.5)])
def test_a_column_that_comes_from_the_score_is_left_out(name, noise, shortcut, explain, tmp_path):
    grade = np.digitize(logit(shortcut["score"]) + np.random.default_rng(2).normal(0, noise, 3000), [-1, 0, 1])
    assert "unexplained" in explain(shortcut.assign(**{name: grade}), "--groups", "group", "--by", name)
    assert f"--by {name} was left out, since the scores all but give it" in page_text(tmp_path)
    assert pd.read_csv(tmp_path / "out" / "explanation.csv").empty


@pytest.mark.parametrize(("name", "cause"), [("inequality_index", "case mix"), ("Clarity", "image quality")])
def test_a_column_is_of_quality_by_its_whole_name(name, cause, milder, explain):
    line = explain(milder.rename(columns={"grade": name}), "--groups", "group", "--by", name)
    assert f"likeliest cause is {cause} ({name})" in line


@pytest.mark.parametrize(
    ("names", "by", "unit"),
    [
        ([0, 1, 3], "grade", ["--unit", "patient"]),
        ([0, 0.25, 0.5], "grade", ["--worse_eye"]),
        ([0, 1, 3], "grade:1:2", ["--worse_eye"]),
        (["none", "slight", "grave"], "grade", ["--unit", "patient"]),
    ],
)
def test_a_patient_has_the_grade_of_their_worse_eye(names, by, unit, milder, explain, tmp_path):
    def adjusted(rows, *flags):
        explain(rows.assign(grade=rows["grade"].map(dict(zip([0, 1, 3], names, strict=True)))), *flags)
        return pd.read_csv(tmp_path / "out" / "explanation.csv")["adjusted_auc"].tolist()

    worse = milder.assign(patient=milder.index)[:1200]
    grade = np.where(worse["grade"] == 3, worse.index % 2 * (names[0] == 0), 0)
    both = pd.concat([worse, worse.assign(grade=grade, label=np.sign(grade), score=0)])
    flags = ("--groups", "group", "--by", by)
    assert adjusted(both, *flags, *unit) == pytest.approx(adjusted(worse, *flags))


@pytest.mark.parametrize(("spec", "flags"), [("age:40:60", []), ("site #+age:60", ["--unknown", "lost,9"])])
def test_a_suggested_command_names_the_groups_that_were_tested(spec, flags, milder, explain, tmp_path):
    rng = np.random.default_rng(1)
    rows = milder.assign(age=rng.integers(20, 80, 3000))
    rows["site #"] = rng.choice(["x", "y", "lost"], 3000)
    rows["score"] = rng.normal(size=3000) + 2 * rows["label"] - (rows["age"] >= 60)
    line = explain(rows, "--groups", spec, *flags)
    tested = read_crossed(Table.from_frame(rows, "rows"), [spec], ["lost"], Problems("rows")).names
    assert suggested_groups(line, rows) == tested and len(tested) == 3 + bool(flags)


def test_a_number_is_tried_as_a_shortcut_under_the_spec_of_its_thirds(tmp_path):
    rows = pd.DataFrame({"image": [f"{i}.png" for i in range(30)], "label": [0, 1] * 15, "bytes": np.arange(30) * 1e6})
    manifest = Manifest(Table.from_frame(rows, "rows"), Layout(patient_column="none"), tmp_path)
    found = dict(_other_columns(manifest, ExplainOptions(score="p", label="label", groups="g")))
    assert np.bincount(found["bytes:9000000:19000000"].codes).tolist() == [9, 10, 11]


def test_a_threshold_beyond_every_score_gives_no_all_clear(milder, explain, tmp_path):
    rows = pd.concat([milder.assign(group=group) for group in "ab"])
    assert "no gap to explain" in explain(rows, "--groups", "group", "--margin", 0.1)
    assert "cannot be compared" in explain(rows, "--groups", "group", "--margin", 0.1, "--threshold", 50)
    assert "so threshold 50 gives all one decision" in page_text(tmp_path)


def test_decisions_in_place_of_scores_are_remarked_and_not_taken_for_a_shift(milder, explain, tmp_path):
    explain(milder.assign(score=(milder["score"] > 0.7) * 1), "--groups", "group")
    assert "scores take at most two values" in page_text(tmp_path) and omits(page_text(tmp_path), "one decision")
    assert "fits" not in set(pd.read_csv(tmp_path / "out" / "causes.csv")["result"])


def test_reversed_scores_are_named(milder, explain):
    assert "the scores seem reversed" in explain(milder.assign(score=1 - milder["score"]), "--groups", "group")
    one = milder["score"].where(milder["group"] == "a", 1 - milder["score"])
    assert "The AUC of b is surely below 0.5" in explain(milder.assign(score=one), "--groups", "group")


def test_a_group_without_positives_is_not_put_down_to_chance(milder, explain, tmp_path):
    line = explain(milder.query("group == 'a' or label == 0"), "--groups", "group")
    assert "b has no positive cases" in line and omits(page_text(tmp_path), "chance is not ruled out")


def test_a_sure_gap_that_remains_is_in_the_verdict(milder, explain, tmp_path):
    assert omits(explain(milder, "--groups", "group", "--by", "grade"), "a gap remains")
    score = logit(milder["score"]) - 0.35 * milder["label"] * (milder["group"] == "b")
    line = explain(milder.assign(score=score), "--groups", "group", "--by", "grade")
    first = pd.read_csv(tmp_path / "out" / "causes.csv").iloc[0]
    assert first["closed"] > first["gap"] / 2 and "case mix (grade), and a gap remains." in line
    assert "The rest has other causes" in page_text(tmp_path) and "To test more causes" in page_text(tmp_path)
    assert "More cases are missed too" in page_text(tmp_path)
    assert f"does not explain the other {first['gap'] - first['closed']:.3f} (95% CI 0.0" in line


def test_a_run_of_findings_is_explained_and_compared_on_its_labelled_rows(predictions, command, tmp_path, capsys):
    settings = {"method": "plain", "task": "findings", "label_column": "dr,amd", "attribute": ["race"]}
    record = {"settings": settings | {"image_column": "id"}, "finished": True, "synthetic": True, "threshold": 0.5}
    (run := tmp_path / "run").mkdir()
    (run / "run.json").write_text(json.dumps(record | {"format_version": 4, "preprocessing": None}))
    rows = predictions.rename(columns={"label": "amd", "score": "probability_dr"})
    rows.assign(dr=rows["amd"].where(rows.index >= 100)).to_csv(run / "predictions.csv", index=False)
    for words in (("explain", run), ("compare", run, run)):
        command(*words, "--out", tmp_path / words[0], "--worse_eye", "--replicates", 50)
        assert "100 rows without a label" in (tmp_path / words[0] / "report.html").read_text(encoding="utf-8")
    assert omits(capsys.readouterr().out, "folder in place")


def test_names_stay_text(milder, explain, tmp_path):
    rows = milder.replace({"group": {"b": "<img src=x>"}}).rename(columns={"grade": "<b>grade"})
    explain(rows, "--groups", "group", "--by", "<b>grade")
    page = BeautifulSoup((tmp_path / "out" / "report.html").read_text(encoding="utf-8"), "html.parser")
    assert (
        not page.select("img, b:not(.tile b)")
        and "where group is <img src=x>:" in page.text
        and omits(page.text, "patient images")
    )


def test_a_table_is_explained_without_torch(milder, tmp_path):
    milder.to_csv(tmp_path / "p.csv")
    script = "import sys; from fas_monai.cli import main; main(); assert 'torch' not in sys.modules"
    words = ["explain", tmp_path / "p.csv", "--out", tmp_path / "out", *FLAGS, "--groups", "group", "--by", "grade"]
    subprocess.run([sys.executable, "-c", script, *map(str, words)], check=True, capture_output=True)
    assert (tmp_path / "out" / "report.html").exists()


@pytest.mark.parametrize("place", [(9, 40), (5, 20, 11)])
def test_a_map_peaks_on_the_spot_that_raises_the_logit_and_not_on_one_that_lowers_it(place):
    image = torch.zeros(1, *[48 if len(place) == 2 else 24] * len(place))
    image[0][place], image[0][place[::-1]] = 1, -3
    image = torch.from_numpy(gaussian_filter(image.numpy(), 1))
    predictor = Predictor(lambda x: x.pow(3).flatten(1).sum(dim=1, keepdim=True), None, "cpu")
    found = evidence_map(predictor, Reading(None, image))
    assert np.unravel_index(found.argmax(), found.shape) == place
    assert next(iter(views_of(image.numpy(), found))) == (
        "The map" if len(place) == 2 else "B-scan 6 of 24, as resized"
    )


@pytest.fixture(scope="module")
def clinics(pictures, tiny, tmp_path_factory):
    """An explained run of two clinics, and the images to which one of them gave a wrong label."""
    folder, rng = tmp_path_factory.mktemp("clinics"), np.random.default_rng(0)
    rows = pd.read_csv(pictures.with_name("manifest.csv")).query("group == 'majority'").drop(columns="group")
    rows = pd.concat([rows.query("split == 'train'")[:240], rows.query("split == 'val'")[:30], rows[-240:]])
    rows["clinic"] = rng.choice(["careful", "careless"], len(rows), p=[0.7, 0.3])
    wrong = (rows["clinic"] == "careless") & (rng.random(len(rows)) < 0.25)
    rows.assign(label=rows["label"] ^ wrong).to_csv(folder / "data.csv", index=False)
    flags = {
        "manifest": folder / "data.csv",
        "dataset_dir": pictures.parent,
        "attribute": "clinic",
        "method": "plain",
        "image_size": 64,
    }
    run_config("train", output_dir=folder / "run", **tiny | flags)
    main(["explain", str(folder / "run"), "--out", str(folder / "run" / "why"), "--replicates", "200"])
    return folder / "run", set(rows["image"][wrong])


def test_a_runs_wrong_labels_are_named_and_listed(clinics):
    run, wrong = clinics
    assert pd.read_csv(run / "why" / "causes.csv").iloc[0][["group", "cause"]].tolist() == ["careless", "wrong labels"]
    listed = pd.read_csv(run / "why" / "regrade.csv")
    assert len(listed) > 15 and listed["image"].isin(wrong).mean() > 0.8


def test_the_page_shows_each_groups_worst_errors_and_says_that_it_holds_images(clinics, tiny):
    (run, _), pictures_folder = clinics, tiny["manifest"].parent
    page = BeautifulSoup((run / "why" / "report.html").read_text(encoding="utf-8"), "html.parser")
    rows = pd.read_csv(run / "predictions.csv").query("clinic == 'careless'").sort_values("probability")
    worst = [*rows.query("label == 1")["image"][:2], *rows.query("label == 0")["image"][::-1][:2]]
    for exhibit, pictures in ((".first-screen .exhibit", 1), (".mapped", 2)):  # The later one adds each image's map.
        worse, better = page.select(f"{exhibit} .group")
        assert (worse.strong.text, better.strong.text) == ("careless", "careful")
        assert [case.small["title"] for case in worse.select(".case")] == worst
        assert all(len(case.select("img[src^='data:image']")) == pictures for case in worse.select(".case"))
    shown = Image.open(io.BytesIO(base64.b64decode(worse.img["src"].partition(",")[2])))
    assert np.corrcoef(np.ravel(shown), np.load(pictures_folder / worst[0]).ravel())[0, 1] > 0.98
    assert "patient images" in page.select_one(".caution").text


def test_an_export_takes_nothing_of_an_explanation_and_none_is_written_into_it(clinics, command, tmp_path):
    command("export", clinics[0], "--out", tmp_path / "bundle")
    files = [path for path in (tmp_path / "bundle").rglob("*") if path.is_file()]
    assert not any(word in path.read_bytes() for path in files for word in (b"base64,/9j/", b"synthetic_0"))
    with pytest.raises(SystemExit, match="must hold no patient data"):
        command("explain", clinics[0], "--out", tmp_path / "bundle" / "docs" / "why")


@pytest.mark.parametrize("flags", [{"method": "transfer"}, slow({"folds": 2, "epochs": 1})], ids=["transfer", "folds"])
def test_a_run_whose_images_have_moved_is_told_where_and_can_leave_them_off_the_page(flags, tiny, command, tmp_path):
    rows = pd.read_csv(tiny["manifest"])
    (tmp_path / "here").mkdir()
    for name in rows["image"]:
        shutil.copy(tiny["manifest"].parent / name, tmp_path / "here")
    run_config("train", output_dir=tmp_path / "run", dataset_dir=tmp_path / "here", **tiny | flags)
    (tmp_path / "here").rename(tmp_path / "there")
    words = ("explain", tmp_path / "run", "--out", tmp_path / "why", "--replicates", 50)
    with pytest.raises(SystemExit, match="--dataset_dir"):
        command(*words)
    for examples in (1, 0):
        command(*words, "--dataset_dir", tmp_path / "there", "--examples", examples)
        assert ("data:image" in (tmp_path / "why" / "report.html").read_text(encoding="utf-8")) == bool(examples)
