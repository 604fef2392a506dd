"""The threshold at which every group meets a floor on its sensitivity."""

import re

import numpy as np
import pandas as pd
import pytest
from conftest import omits, slow
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import recall_score

from benchmarks.floor_simulations import simulate
from fas_monai import InputError, audit_predictions
from fas_monai.stats.floor import sensitivity_floor

OPTIONS = {"score": "score", "label": "label", "groups": "race,sex", "sensitivity": 0.85, "replicates": 200}


def threshold(score, patient=None, sensitivity=0.85):
    patient = np.arange(len(score)) if patient is None else patient
    return sensitivity_floor(score, np.ones(len(score)), patient, sensitivity=sensitivity).threshold


@given(st.integers(1, 400), st.sampled_from([0.5, 0.8, 0.85, 0.95]))
def test_it_is_the_highest_threshold_that_passes_scipys_exact_test(cases, floor):
    def passes(misses):
        return binomtest(cases - misses, cases, floor, "greater").pvalue <= 0.05

    misses = threshold(np.arange(cases), sensitivity=floor)
    assert not passes(0) if misses is None else passes(int(misses)) and not passes(int(misses) + 1)


@pytest.mark.parametrize("patients", [10, 18, 19, 60, 300])
def test_a_copied_eye_adds_no_certainty(patients):
    score = np.random.default_rng(0).random(patients)
    assert threshold(score.repeat(2), np.arange(patients).repeat(2)) == threshold(score)


def test_an_ungradable_case_counts_as_referred():
    assert threshold(np.r_[0.2, 0.9, np.full(17, np.nan)]) == 0.2
    assert threshold(np.r_[0.2, np.full(99, np.nan)]) == 0.2


@pytest.mark.parametrize("eyes", [slow("one"), "two, correlated 0.9"])
def test_every_group_truly_meets_the_floor(eyes):
    """0.92 is 3 binomial standard errors of 500 runs below 0.95."""
    result = simulate("a large worse group", eyes, runs=500)
    assert 0.92 <= result["the floor's threshold"] <= 0.99
    assert result["observed sensitivity"] < 0.6


def test_the_command_gives_the_cost_of_each_rule(predictions, command, tmp_path, capsys):
    rows = predictions.assign(score=predictions.score + np.arange(1200) / 1e7)
    rows.loc[rows.index[rows.label == 1][:8], "race"] = "<i>few"
    rows.to_csv(tmp_path / "p.csv", index=False)
    command("audit", tmp_path / "p.csv", *(f"--{name}={value}" for name, value in OPTIONS.items()), "--out", tmp_path)
    table = pd.read_csv(tmp_path / "metrics.csv", float_precision="round_trip").fillna({"attribute": "", "group": ""})
    table = table.set_index(["attribute", "group", "metric"]).sort_index()
    value, common = table.value, table.value["", "", "floor_threshold"]
    own = {group: value["race", group, "own_threshold"] for group in rows.race.unique()}
    assert common == own["b"] == own["<i>few"] < value["", "", "pooled_threshold"] < own["a"]
    assert value["race", "b", "pooled_sensitivity"] < 0.85 < value["race", "b", "floor_sensitivity"]
    for key, limit, counted in (
        (("", "", "floor"), common, rows),
        (("sex", "F", "pooled"), value["", "", "pooled_threshold"], rows.query("sex == 'F'")),
        (("race", "", "own"), rows.race.map(own), rows),
    ):
        referred = counted.score >= limit
        expected = {
            "sensitivity": recall_score(counted.label, referred),
            "specificity": recall_score(counted.label, referred, pos_label=0),
            "referrals_per_1000": 1000 * referred.groupby(counted.patient).any().mean(),
        }
        for name, truth in expected.items():
            row = table.loc[*key[:2], f"{key[2]}_{name}"]
            assert row.ci_low < row.value == pytest.approx(truth) and row.value < row.ci_high
    shown, page = capsys.readouterr().out, (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Nothing is promised for <i>few (race), with 4 positive patients of the 19 needed" in shown
    assert common - 1e-4 < float(re.search(r"confidence, at threshold ([\d.]+),", shown)[1]) <= common
    assert page.count('<table class="operating">') == 3 and "<i>" not in page


def test_the_command_says_why_patients_with_unequal_numbers_of_images_count_as_fewer(command, tmp_path, capsys):
    sizes = np.array([1] * 18 + [6] * 3)
    patient = np.r_[np.arange(21).repeat(sizes), 21:41]
    rows = pd.DataFrame({"patient": patient, "label": (patient < 21) * 1, "score": -patient, "site": "a"})
    rows.to_csv(tmp_path / "p.csv", index=False)
    flags = ["--score", "score", "--label", "label", "--groups", "site", "--sensitivity", 0.85, "--replicates", 20]
    command("audit", tmp_path / "p.csv", *flags, "--out", tmp_path)
    assert sizes.sum() ** 2 // (sizes**2).sum() == 10
    assert (
        "21 positive patients of the 38 needed (more than the usual 19, because they have from 1 to 6 positive images "
        "each, for an effective sample size of 10)"
    ) in capsys.readouterr().out


def test_too_few_cases_get_no_threshold(predictions, tmp_path):
    audit = audit_predictions(predictions[:40], **OPTIONS)
    assert re.fullmatch(r"Sensitivity 0.85: no threshold can promise it, .* of the 19 needed.", audit.verdict[-1])
    assert not audit.metrics.metric.str.startswith("floor").any()
    assert omits(audit.save(tmp_path).read_text(encoding="utf-8"), "Operating points")
    with pytest.raises(InputError, match="--sensitivity is 85"):
        audit_predictions(predictions, **OPTIONS | {"sensitivity": 85})
