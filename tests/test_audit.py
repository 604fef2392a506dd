import subprocess
import sys

import fairlearn.metrics as fairlearn
import numpy as np
import pandas as pd
import pytest
from conftest import slow
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn import metrics as sklearn
from sklearn.calibration import calibration_curve

from benchmarks.simulations import simulate
from fas_monai import audit_predictions, compute_es_auc
from fas_monai.stats.power import positives_needed
from fas_monai.stats.resampling import bootstrap_weights, permuted_groups
from fas_monai.stats.roc import Curves, Ranking

FLAGS = ["--score", "score", "--label", "label", "--groups", "race", "--replicates", "50"]


def audit(rows, **options):
    return audit_predictions(
        rows, **{"score": "score", "label": "label", "groups": "race", "replicates": 500} | options
    )


def figures(rows, **options):
    return audit(rows, **options).metrics.set_index(["attribute", "group", "metric"]).sort_index()


def test_every_figure_matches_scikit_learn_and_fairlearn(predictions):
    value = figures(predictions, groups="race,sex", threshold=0.4)["value"]
    decided = predictions.assign(decision=predictions.score >= 0.4)
    crossed = ("race \N{MULTIPLICATION SIGN} sex", "b \N{MULTIPLICATION SIGN} F")
    for key, rows in {
        ("", ""): decided,
        ("race", "b"): decided.query("race == 'b'"),
        crossed: decided.query("race == 'b' and sex == 'F'"),
    }.items():
        observed, predicted = calibration_curve(rows.label, rows.score, n_bins=10)
        counts = pd.cut(rows.score, np.linspace(0, 1, 11), include_lowest=True).value_counts(sort=False)
        expected = {
            "auc": sklearn.roc_auc_score(rows.label, rows.score),
            "sensitivity": sklearn.recall_score(rows.label, rows.decision),
            "specificity": sklearn.recall_score(rows.label, rows.decision, pos_label=0),
            "ppv": sklearn.precision_score(rows.label, rows.decision),
            "npv": sklearn.precision_score(rows.label, rows.decision, pos_label=0),
            "accuracy": sklearn.accuracy_score(rows.label, rows.decision),
            "brier": sklearn.brier_score_loss(rows.label, rows.score),
            "calibration_error": np.average(np.abs(observed - predicted), weights=counts[counts > 0]),
        }
        assert {name: value[*key, name] for name in expected} == pytest.approx(expected, abs=1e-9)
    data = {"y_true": decided.label, "y_pred": decided.decision * 1, "sensitive_features": decided.race}
    accuracy = fairlearn.MetricFrame(metrics=sklearn.accuracy_score, **data)
    expected = {
        "demographic_parity": fairlearn.demographic_parity_difference(**data),
        "equal_opportunity": fairlearn.equal_opportunity_difference(**data),
        "equalised_odds": fairlearn.equalized_odds_difference(**data),
        "es_accuracy": accuracy.overall / (1 + (accuracy.by_group - accuracy.overall).abs().sum()),
        "es_auc": compute_es_auc(decided.score, decided.label, decided.race),
        "worst_group_auc": value["race", "b", "auc"],
    }
    assert {name: value["race", "", name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert value["race", "b", "auc_gap"] == pytest.approx(value["race", "b", "auc"] - value["", "", "auc"])


def test_fairvisions_published_values_through_the_command(real_data, tmp_path, command):
    flags = ["--score", "prob", "--label", "y_true", "--groups", "race,gender", "--out", tmp_path]
    command("audit", real_data / "fairvision" / "dr_test_predictions.csv", *flags)
    table = pd.read_csv(tmp_path / "metrics.csv").fillna({"attribute": "", "group": ""})
    assert ",".join(table) == "attribute,group,metric,value,se,ci_low,ci_high,p,n,positives,note"
    table = table.set_index(["attribute", "group", "metric"])
    assert table.value["", "", "auc"] == pytest.approx(0.80372, abs=1e-4)
    assert [table.value[name, "", "es_auc"] for name in ("race", "gender")] == pytest.approx(
        [0.687706, 0.787134], abs=1e-4
    )
    published = {"white": (0.823, 0.792, 0.852), "black": (0.730, 0.661, 0.797), "asian": (0.728, 0.592, 0.849)}
    for group, (auc, *interval) in published.items():
        row = table.loc["race", group, "auc"]
        assert round(row.value, 3) == auc
        assert [row.ci_low, row.ci_high] == pytest.approx(interval, abs=0.015)


@pytest.mark.parametrize(
    ("model", "eyes", "runs", "most"),
    [("fair", 2, 20, 0.17), slow("fair", 1, 120, 0.1), slow("fair", 2, 120, 0.1), slow("unfair", 2, 120, 0.1)],
)
def test_simulations(model, eyes, runs, most):
    """`most` is 2.5 binomial standard errors above the nominal 5%."""
    result = simulate(model, eyes, runs=runs, replicates=200, with_power=20)
    assert result.filter(like="coverage").min() >= 1 - most
    assert result.filter(like="false alarms").max() <= most
    assert result["chance test rejects"] <= most if model == "fair" else result["chance test rejects"] >= 0.4
    assert result["compare auc power"] >= 0.5


@given(st.integers(0, 10_000))
def test_a_replicate_equals_scikit_learn_on_the_drawn_rows(seed):
    rng = np.random.default_rng(seed)
    score, label, patient = rng.normal(size=80).round(1), np.arange(80) % 2, np.arange(80) // 2
    (weights,) = bootstrap_weights(patient, 3, rng)
    assert (weights[:, ::2] == weights[:, 1::2]).all()
    expected = [sklearn.roc_auc_score(label.repeat(w), score.repeat(w)) for w in weights]
    assert Curves(Ranking(score, label, np.arange(80)), weights).auc() == pytest.approx(expected, abs=1e-12)


def test_permutations_swap_whole_patients_with_the_same_counts():
    rng = np.random.default_rng(0)
    patient = np.arange(60).repeat(rng.integers(1, 4, 60))
    group, label = rng.integers(3, size=60)[patient], rng.integers(2, size=len(patient))
    for shuffled in next(permuted_groups(group, label, patient, 20, rng)):
        assert pd.Series(shuffled).groupby(patient).nunique().max() == 1
        assert (pd.crosstab(shuffled, label).to_numpy() == pd.crosstab(group, label).to_numpy()).all()
        assert (shuffled != group).any()


def test_a_copied_eye_adds_no_certainty_unless_it_is_called_another_patient(predictions):
    once = predictions.query("eye == 'left'")
    twice = pd.concat([once, once])
    alone, by_patient, by_row = (
        figures(*a, **k).se["", "", "auc"] for a, k in [([once], {}), ([twice], {}), ([twice], {"patient": "none"})]
    )
    assert by_patient == pytest.approx(alone, rel=0.12)
    assert by_row == pytest.approx(alone / 2**0.5, rel=0.12)


def test_the_seed_fixes_the_result_whatever_the_row_order(predictions):
    expected = figures(predictions, patient="patient")
    pd.testing.assert_frame_equal(figures(predictions.sample(frac=1, random_state=0), patient="patient"), expected)
    assert not figures(predictions, patient="patient", seed=1).se.equals(expected.se)


def test_findings_keep_the_three_verdicts_apart(predictions):
    rows = predictions.assign(site=np.where(predictions.index < 24, "small", "large"))
    result = audit(rows, groups="race,sex,site", patient="patient", cross=False, margin=0.15)
    text = "\n".join(result.findings)
    for part in ("AUC by race: a gap.", "AUC by sex: no gap larger than 0.", "AUC by site: too few cases to tell."):
        assert part in text
    note = result.metrics.query("group == 'small' and metric == 'auc'").note.item()
    assert note.startswith("too small to judge; a gap of 0.15 would take about")


def test_the_cases_needed_give_about_the_stated_power():
    rng, positives = np.random.default_rng(0), positives_needed(0.8, prevalence=0.2)
    label = np.arange(5 * positives) < positives
    aucs = [sklearn.roc_auc_score(label, rng.normal(label * 2**0.5 * norm.ppf(0.75))) for _ in range(300)]
    assert norm.cdf(0.05 / np.std(aucs) - 1.96) == pytest.approx(0.85, abs=0.08)


def test_groups_without_both_classes_and_unknown_rows(predictions):
    rows = predictions.copy()
    rows.loc[rows.index[rows.label == 1][:6], "race"] = "sick"
    rows.loc[1199, "race"] = "single"
    rows.loc[1000:1100, "race"] = None
    table = figures(rows, threshold=0.4)
    for group in ("sick", "single"):
        assert table.loc["race", group, "auc"][["value", "se", "ci_low", "ci_high"]].isna().all()
        assert table.note["race", group, "auc"].startswith("undefined: no ")
    assert table.n["race", "unknown", "auc"] == 101
    known = rows.race.where(rows.race.isin(["a", "b", "c"]))
    assert table.value["race", "", "es_auc"] == pytest.approx(compute_es_auc(rows.score, rows.label, known))
    assert "sick, single" in table.note["race", "", "es_auc"]
    assert (table.dropna(subset="value").eval("ci_high - ci_low") > 0).all()


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.3, 0.5, 1]), st.integers(0, 1), st.sampled_from(["a", "b", "c", ""])),
        max_size=25,
    )
)
def test_any_small_table_gets_intervals_around_its_figures_or_a_reason(rows):
    rows = pd.DataFrame([(0.3, 0, "a"), (0.5, 1, "b"), *rows], columns=["score", "label", "race"])
    table = figures(rows, threshold=0.5, replicates=50).drop(("race", "", "es_auc_chance"))
    assert (table.note[table.value.isna() | table.ci_high.isna()] != "").all()
    assert not table.eval("ci_low > value or ci_high < value or ci_low == ci_high").any()


def test_the_eye_gets_no_chance_range(predictions):
    row = figures(predictions, groups="eye", patient="patient").loc["eye", "", "es_auc_chance"]
    assert np.isnan([row.value, row.p]).all()
    assert "varies within patients" in row.note


def test_the_worse_eye(predictions):
    predictions.loc[::14, "label"] = 0
    people = predictions.groupby("patient").max()
    row = figures(predictions, patient="patient", worse_eye=True).loc["", "", "auc"]
    assert (row.value, row.n) == (pytest.approx(sklearn.roc_auc_score(people.label, people.score)), 600)
    spelt_out = figures(predictions, patient="patient", unit="patient", eye="none")
    pd.testing.assert_frame_equal(figures(predictions, patient="patient", worse_eye=True), spelt_out)


def test_logits_get_no_calibration_and_suspect_scores_a_caution(predictions):
    row = figures(predictions.eval("score = 9 * score - 4")).loc["", "", "brier"]
    assert np.isnan(row.value)
    assert "0 to 1" in row.note
    assert "below 0.5" in str(audit(predictions.eval("score = -score")))
    assert "not its decisions" in str(audit(predictions.assign(score=predictions.score.round())))
    assert "gives all one decision" in str(audit(predictions, threshold=50))


def test_a_file_as_a_spreadsheet_saves_it(predictions, tmp_path):
    typed = predictions.assign(label=predictions.label.map({0: "No", 1: "YES"})).rename(columns=str.title)
    (tmp_path / "p.csv").write_text("\ufeffResults\n\n" + typed.to_csv(sep=";", decimal=",", index=False), "utf-8")
    typed.to_excel(tmp_path / "p.xlsx", index=False)
    for name in ("p.csv", "p.xlsx"):
        pd.testing.assert_frame_equal(figures(tmp_path / name, groups="age:50"), figures(predictions, groups="age:50"))


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda rows: rows.drop(columns="race"), [], "no column 'race'.*Its columns are 'id', 'patient', 'eye'"),
        (lambda rows: rows.assign(score=rows.score.mask(rows.index == 3, np.inf)), [], "row 5: score is 'inf'"),
        (lambda rows: rows.assign(label=rows.label.mask(rows.index == 0, 2)), [], "row 2: label is '2'"),
        (lambda rows: rows.assign(label=0), [], "needs both classes"),
        (lambda rows: rows.assign(race=rows.patient), [], "600 groups and the limit is 50"),
        (lambda rows: rows, ["--threshold", "high"], "--threshold is 'high'"),
        (lambda rows: rows, ["--groups", "sex"], "given twice"),
        (lambda rows: rows, ["--patinet", "patient"], "no flag --patinet. Did you mean 'patient'"),
    ],
)
def test_the_command_refuses_bad_input_and_writes_nothing(predictions, tmp_path, command, change, flags, message):
    change(predictions).to_csv(tmp_path / "p.csv", index=False)
    with pytest.raises(SystemExit, match=message):
        command("audit", tmp_path / "p.csv", *FLAGS, *flags, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_input_is_never_replaced(predictions, tmp_path, command):
    predictions.to_csv(tmp_path / "metrics.csv")
    with pytest.raises(SystemExit, match="its own input"):
        command("audit", tmp_path / "metrics.csv", *FLAGS, "--out", tmp_path)


def test_the_command_never_imports_torch_and_takes_values_as_typed(predictions, tmp_path):
    predictions.rename(columns={"patient": "1e3"}).to_csv(tmp_path / "p.csv")
    arguments = [sys.executable, "-X", "importtime", "-m", "fas_monai", "audit", "p.csv", *FLAGS]
    done = subprocess.run(
        [*arguments, "--patient", "1e3", "--out", "007"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (tmp_path / "007" / "report.html").exists()
    imported = " ".join(done.stderr.split())
    assert "| pandas" in imported and "| torch" not in imported
    assert "Resampling" in done.stderr


def test_labels_as_numpy_saves_them_and_a_stray_full_stop_change_nothing(predictions, tmp_path):
    typed = predictions.assign(label=predictions["label"].map("{:.18e}".format))
    typed.loc[0, "race"] += "."
    typed.to_csv(tmp_path / "typed.csv", index=False)
    options = {"score": "score", "label": "label", "groups": "race", "replicates": 20}
    clean, read = (audit_predictions(data, **options).metrics for data in (predictions, tmp_path / "typed.csv"))
    pd.testing.assert_frame_equal(read, clean)
