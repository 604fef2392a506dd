"""What an audit's first screen says, and its account of who was counted."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from fas_monai import audit_predictions
from fas_monai.audit.advice import next_steps
from fas_monai.audit.classes import ClassColumns
from fas_monai.audit.cohort import Origin
from fas_monai.audit.views import View, audit_views

OPTIONS = {"score": "score", "label": "label", "threshold": 0.4, "replicates": 100}


def page_of(report):
    return BeautifulSoup(report.read_text(encoding="utf-8"), "html.parser")


def texts(page, selector):
    return [" ".join(element.get_text(" ").split()) for element in page.select(selector)]


def test_it_says_how_good_for_whom_worse_and_what_next(predictions, tmp_path):
    audit = audit_predictions(predictions, groups="age:50,race,sex", finding="glaucoma", **OPTIONS)
    page = page_of(audit.with_notes(["<A note>"], ["<A doubt>"]).save(tmp_path))
    (screen,) = texts(page, ".first-screen")
    assert texts(page, ".first-screen h2") == ["How good is it?", "For whom is it worse?", "What to do next"]
    sick = predictions.query("label == 1").eval("found = score >= 0.4")
    sensitivity = audit.metrics.query("attribute == '' and metric == 'sensitivity'").squeeze()
    interval = f"95% CI {sensitivity.ci_low:.0%} to {sensitivity.ci_high:.0%}"
    assert texts(page, ".tile")[1] == f"Sensitivity {sick.found.mean():.0%} of cases are flagged {interval}"
    assert f"misses {(~sick.found).sum()} of {len(sick)} images with glaucoma" in screen
    found = sick.groupby("race").found.mean()
    assert f"More missed cases where race is b: sensitivity {found['b']:.0%} against" in screen
    assert "Review the errors where race is b" in screen and not re.search(r"\b(rows?|views?|ES-AUC)\b", screen)
    (plot,) = page.select(".first-screen svg")
    assert [text for text in texts(plot, "text") if text.startswith("By ")][::2] == ["By race", "By age"]
    assert {f"{value:.0%}" for value in found} <= set(texts(plot, "text"))
    assert "Caution: <A doubt>" in texts(page, "header ~ .caution") and "<A note>" in texts(page, ".notes li")
    assert (tmp_path / "roc.svg").read_text(encoding="utf-8").count('id="operating_point') == 7


def test_the_command_needs_no_groups_and_claims_no_fairness(predictions, command, tmp_path):
    predictions.rename(columns={"label": "DME"}).to_csv(tmp_path / "p.csv")
    flags = ["--score", "score", "--label", "DME", "--threshold", 0.4, "--replicates", 20]
    command("audit", tmp_path / "p.csv", *flags, "--out", tmp_path)
    (screen,) = texts(page_of(tmp_path / "report.html"), ".first-screen")
    assert "images with DME" in screen and "no groups of patients were compared" in screen and "--groups" in screen
    assert "No gap" not in screen and pd.read_csv(tmp_path / "metrics.csv").attribute.isna().all()


def test_no_gap_in_few_cases_is_no_all_clear(predictions):
    said = str(audit_predictions(predictions[:300], groups="sex", **OPTIONS))
    assert "no proof that there is none" in said and "is not ruled out" in said and "Test on more patients" in said


def test_a_small_group_that_looks_far_worse_is_named_though_no_gap_is_claimed():
    found = {"young": (1, 10), "a": (47, 80), "b": (45, 80), "c": (44, 80), "d": (44, 80), "e": (44, 80)}
    rows = [
        (age, label, 0.2 + 0.4 * (label and index < hits) + index / 1000, "ok")
        for age, (hits, cases) in found.items()
        for label in (0, 1)
        for index in range(cases)
    ]
    table = pd.DataFrame(rows, columns=["age", "label", "score", "status"])
    audit = audit_predictions(table, groups="age", **OPTIONS)
    own = audit.metrics.query("group == 'young' and metric == 'sensitivity'").squeeze()
    said = f"where age is young: sensitivity 10% (95% CI {own.ci_low:.0%} to {own.ci_high:.0%}) against 59% for a."
    assert audit.gaps[0][1].kind == "open" and f"Possibly more missed cases {said}" in str(audit)
    assert "gradable" not in " ".join(audit.verdict)  # Every image was.
    assert "Possibly" not in str(audit_predictions(table.query("age != 'young'"), groups="age", **OPTIONS))


def test_a_threshold_that_flags_nearly_everyone_is_to_be_moved(predictions):
    audit = audit_predictions(predictions.assign(score=100 * predictions.score), **OPTIONS)
    assert any(line.startswith("If it raises too many false alarms") for line in audit.verdict)


def test_a_model_at_chance_is_not_to_be_used(predictions):
    rows = predictions.assign(score=np.tile([0.2, 0.3, 0.5, 0.7], 300))
    audit = audit_predictions(rows, groups="sex", **OPTIONS)
    assert "not shown to be better than chance" in audit.findings[0] and audit.verdict[-1].startswith("Do not use")


def test_the_flow_accounts_for_every_row(predictions, tmp_path):
    rows = predictions.assign(split=np.repeat(["train", "test"], [400, 800]), status="ok").astype({"label": object})
    rows.loc[400:409, "label"], rows.loc[410:415, "label"] = "", "ungradable"
    rows.loc[416:419, ["score", "status"]] = np.nan, "refused: the model was trained or tuned on this image"
    rows.loc[420:425, ["score", "status"]] = np.nan, "ungradable"
    page = page_of(audit_predictions(rows, unit="patient", finding="DME", **OPTIONS).save(tmp_path))
    positives = [predictions.label[start:].sum() // 2 for start in (420, 426)]
    assert texts(page, "#flow li") == [
        "1,200 images in the table",
        "400 in the other splits",
        "800 images of 400 patients in the split that is reported",
        "10 images without a label 6 images whose label is ungradable "
        "4 images that the model was trained or tuned on, or that are copies",
        "780 images of 390 patients remain",
        "",
        "390 patients judged by their worst image and analysed for sensitivity and specificity: "
        f"{positives[0]} with DME",
        "3 with ungradable images and no score",
        f"387 patients analysed for AUC and calibration: {positives[1]} with DME",
    ]


@pytest.mark.parametrize("again", [False, True])
def test_a_run_gives_its_cohort_by_split(trained, command, tmp_path, again):
    if again:
        command("audit", trained, "--out", tmp_path, "--replicates", 20)
    page, rows = page_of((tmp_path if again else trained) / "report.html"), pd.read_csv(trained / "split.csv")
    attribute = texts(page, "#cohort [scope=rowgroup]")[0]
    for name, members in (("Everyone", rows), *rows.groupby(attribute)):
        parts = (members[members.split == split] for split in ("train", "val", "test"))
        cells = (f"{part.patient.nunique()} {len(part)} {part.label.sum()} ({part.label.mean():.0%})" for part in parts)
        assert " ".join([name, *cells]) in texts(page, "#cohort tr")
    amounts, (first, left_out, tested, *_) = rows.split.value_counts(), texts(page, "#flow li")
    assert first.startswith(f"{len(rows)} images") and tested.startswith(f"{amounts['test']} images")
    assert left_out == f"{amounts['train']} in the training split {amounts['val']} in the validation split"


def test_the_command_that_a_runs_report_advises_runs(trained, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = {"threshold": 1, "worse_eye": True, "cross": False, "finding": "the patient's disease"}
    short = audit_predictions(trained, replicates=20, **overrides).account.verdict
    assert "needs 19 positive patients or more. The test has 6." in " ".join(line.text for line in short)
    assert not any("--sensitivity" in line.command for line in short)  # It could only say that it has too few.

    monkeypatch.setattr("fas_monai.audit.advice.patients_needed", lambda sensitivity: 6)
    advice = audit_predictions(trained, replicates=20, **overrides).account.verdict
    (words,) = (shlex.split(line.command) for line in advice if "--sensitivity" in line.command)
    command(*words[1:], "--replicates", 20)
    (screen,) = texts(page_of(tmp_path / "floor" / "report.html"), ".first-screen")
    assert "Sensitivity 0.85" in screen and "patients with the patient's disease" in screen


def test_the_advised_explanation_looks_at_the_images_of_the_same_finding(predictions, tmp_path):
    audit = audit_predictions(predictions, groups="race", unit="patient", **OPTIONS)
    origin = Origin(run=tmp_path, overrides={"unit": "patient", "fields": 2, "threshold": -0.5, "cross": False})
    step, _ = next_steps(audit.measured, audit.gaps[0][:1], False, audit._options, origin)
    assert step.command.endswith(f"{tmp_path} --threshold=-0.5 --groups race --unit image --out explanation")


def test_several_classes_plot_each_class_and_the_groups_of_one_with_a_gap(predictions, tmp_path):
    rng = np.random.default_rng(0)
    kind = np.where(predictions.label, "melanoma", rng.choice(["naevus", "keratosis"], 1200))
    rows = predictions.assign(kind=kind, other=(kind == "naevus") * 0.5 + rng.random(1200) / 1.5)
    views = [
        View("n", "naevus", "other", "kind", ["naevus"], ["melanoma", "keratosis"], 0.5),
        View("m", "melanoma", "score", "kind", ["melanoma"], ["naevus", "keratosis"], 0.4),
    ]
    classes = ClassColumns("kind", "kind", ["naevus", "melanoma", "keratosis"], ordered=False)
    page = page_of(audit_views(rows, views, classes, groups="race", replicates=100).save(tmp_path))
    screen = page.select_one(".first-screen")
    assert {"naevus", "melanoma", "melanoma, by race"} <= set(texts(screen, "svg text"))
    assert re.match("Lowest AUC .* for melanoma", texts(screen, ".tile")[0])
    assert "For melanoma, more missed cases where race is b" in texts(screen, ".shown")[0]
    assert not re.search(r"\b(rows?|views?)\b", screen.text)
