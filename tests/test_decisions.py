"""The one rule from probabilities to the answer for an image, an eye and a patient."""

import numpy as np
import pandas as pd
import pytest
from conftest import omits
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.metrics import cohen_kappa_score, recall_score

from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.decisions.choosing import RuleChooser
from fas_monai.runs.decisions.visits import answer_of, judge
from fas_monai.runs.outcome import Outcome
from fas_monai.runs.record import RunRecord
from fas_monai.stats.groups import Groups
from fas_monai.tables.manifest import Layout
from fas_monai.tables.units import Units

GRADES = {"task": "grades", "label_column": "grade", "positive": ["2", "3", "4"], "levels": list("01234")}
RETINOPATHY = {"name": "DR", "code": "4855003", "scheme": "SCT"}
NAN = np.nan


def task_of(**settings):
    return Layout.of(GRADES | settings).make_task()


def cohort(seed=0, images=4000):
    """Synthetic calibrated logits for the grades and for oedema, and the targets. Grade 4 is rare."""
    rng = np.random.default_rng(seed)
    severity, swelling = rng.normal(size=(2, images))
    logits = np.c_[2 * severity[:, None] - [1.5, 2.2, 4.5, 6], 2 * swelling - 4]
    draws = np.c_[rng.random(images)[:, None].repeat(4, axis=1), rng.random(images)]
    return logits, (draws < expit(logits)).astype(float)


def chosen(task, logits, targets, unit="image", specificity=None, sensitivity=None, floor=None):
    rows = np.arange(len(logits))
    units = Units(unit, rows // 2, np.where(rows % 2, "left", "right"), "eye")
    outputs = slice(task.outputs)
    chooser = RuleChooser(task, targets[:, outputs], units, Groups(rows * 0, ["all"]), specificity, sensitivity, floor)
    return chooser.choose(expit(logits[:, outputs]))[0]


def test_a_rare_grade_is_named_as_often_as_it_occurs_and_kappa_gains():
    rule, (logits, targets) = chosen(task_of(), *cohort(), sensitivity=0.85), cohort()
    named = np.asarray(rule.columns(logits[:, :4])["predicted_grade"], int)
    assert np.bincount(named).tolist() == np.bincount(targets[:, :4].sum(axis=1).astype(int)).tolist()
    logits, targets = cohort(seed=1)
    true, named = targets[:, :4].sum(axis=1), np.asarray(rule.columns(logits[:, :4])["predicted_grade"], int)
    at_one_half = (logits[:, :4] >= 0).sum(axis=1)
    assert (named[true == 4] == 4).mean() > 0.25 > (at_one_half[true == 4] == 4).mean()
    kappas = [cohen_kappa_score(true, grades, weights="quadratic") for grades in (named, at_one_half)]
    assert kappas[0] > kappas[1]


@pytest.mark.parametrize("unit", ["image", "patient"])
@pytest.mark.parametrize("refer", [[], ["oedema"]])
@pytest.mark.parametrize(("aim", "value"), [("sensitivity", 0.85), ("specificity", 0.8), ("specificity", 0.99)])
def test_the_whole_rule_meets_the_aim(unit, refer, aim, value):
    task, (logits, targets) = task_of(refer=refer), cohort()
    logits[:, 2] = np.minimum(logits[:, 1], logits[:, 2] + np.random.default_rng(2).normal(size=len(logits)))
    logits[:, 3] = np.minimum(logits[:, 2], logits[:, 3])
    rule = chosen(task, logits, targets, unit, **{aim: value})
    label = targets[:, [1, 4]].max(axis=1) if refer else targets[:, 1]
    rows = pd.DataFrame({"label": label, "decision": rule.refers(logits[:, : task.outputs])})
    rows = rows.groupby(rows.index // 2).max() if unit == "patient" else rows
    found = recall_score(rows["label"], rows["decision"], pos_label=int(aim == "sensitivity"))
    assert found >= value
    if not (refer and aim == "sensitivity"):  # There each finding meets the aim alone, and so the two exceed it.
        assert found < value + 0.005


def test_a_common_second_finding_never_switches_the_main_one_off():
    logits, targets = cohort()
    logits, targets = np.c_[logits[:, 3], logits[:, 4] + 5], np.c_[targets[:, 3], logits[:, 4] > -5]
    task = task_of(task="binary", positive=[], levels=[], refer=["oedema"])
    decided = chosen(task, logits, targets, sensitivity=0.85).columns(logits)
    assert recall_score(targets[:, 0], decided["decision_label"].astype(int)) >= 0.85


@given(st.integers(0, 1000), st.none() | st.floats(0, 1))
def test_no_row_contradicts_itself(seed, threshold):
    rng = np.random.default_rng(seed)
    rule = DecisionRule(task_of(refer=["oedema"]), tuple(rng.random(5)), tuple(rng.random(4))).with_threshold(threshold)
    logits = logit(np.c_[-np.sort(-(rng.random((200, 4)) ** 2)), rng.random(200) ** 4])
    rows = pd.DataFrame(rule.columns(logits))
    reasons = rows[["decision_2", "decision_3", "decision_oedema"]].any(axis=1) | (rows["predicted_grade"] >= 2)
    assert rows["decision"].tolist() == reasons.astype(int).tolist()


def test_a_stored_model_keeps_its_thresholds_and_its_grades():
    rule = DecisionRule.of(RunRecord(settings=GRADES, threshold=0.6, thresholds=[0.3, 0.6, 0.1, 0.01]))
    probabilities = [[0.9, 0.55, 0.05, 0.02], [0.4, 0.3, 0.2, 0.02], [0.9, 0.4, 0.05, 0.02], [0.9, 0.8, 0.7, 0.4]]
    rows = pd.DataFrame(rule.columns(logit(probabilities)))
    assert rows["predicted_grade"].tolist() == [2, 0, 1, 3] and rows["decision"].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("left", "right", "unknown", "fields", "answer"),
    [
        ([1, 0], [0], [], None, "refer"),
        ([0], [0], [], None, "no referral"),
        ([0], [], [], None, "retake"),
        ([0], [], [0], None, "retake"),
        ([], [], [1], None, "refer"),
        ([1], [NAN], [], None, "refer"),
        ([0], [NAN], [], None, "retake"),
        ([0], [NAN, 0], [], None, "retake"),
        ([0], [NAN, 0, 0], [], None, "no referral"),
        ([0], [NAN, 0], [], 1, "no referral"),
        ([0], [0, 0], [], 2, "retake"),
        ([0, 0], [0, 0, NAN], [], 2, "no referral"),
    ],
)
def test_the_answer_for_a_patient(left, right, unknown, fields, answer):
    side = np.repeat(["left", "right", ""], [len(left), len(right), len(unknown)])
    judged = judge(np.zeros(len(side), int), side, np.array([*left, *right, *unknown], float), fields)
    assert answer_of(judged.patient.item()) == answer


def test_only_diabetic_retinopathy_has_referable_and_vision_threatening_grades():
    cataract = task_of(finding={"name": "diabetic retinopathy or cataract", "code": "193570009", "scheme": "SCT"})
    assert [view.name for view in cataract.views] == ["grade 2 or more", "grade 3 or more"] and not cataract.notes
    task = task_of(finding=RETINOPATHY)
    assert [view.name for view in task.views] == ["grade 2 or more (referable)", "grade 3 or more (vision-threatening)"]
    assert "does not detect" in task.notes[0]
    assert omits(task_of(finding=RETINOPATHY, refer=["oedema"]).notes[0], "does not detect")


@pytest.mark.parametrize("name", ["nonproliferative diabetic retinopathy", "diabetic retinopathy of any grade"])
def test_no_name_makes_a_mild_case_absent(name):
    label = {"column": "grade", "positive": ["2", "3", "4"], "negative": ["0", "1"]}
    outcome = Outcome.of(RunRecord(settings=GRADES | {"finding": RETINOPATHY | {"name": name}}, label=label))
    assert not outcome.rules_out_finding and outcome.title == f"{name} of grade 2, 3 or 4"
