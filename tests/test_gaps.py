"""The verdict on gaps between groups."""

import numpy as np
import pandas as pd
import pytest
from conftest import slow
from scipy.stats import binomtest, norm, studentized_range

from benchmarks.gap_simulations import simulate
from fas_monai import audit_predictions, compare_predictions


def with_errors(false_alarms, missed=(20, 100)):
    """A table with these (errors, cases) among each group's negative cases, and among the positive ones of each."""
    rows = []
    for group, counts in false_alarms.items():
        for label, (errors, cases) in enumerate((counts, missed)):
            rows += [(group, label, 0.2 + 0.6 * (label ^ (i < errors)) + i / 1e6) for i in range(cases)]
    return pd.DataFrame(rows, columns=["group", "label", "score"])


def audit(rows, **options):
    return audit_predictions(
        rows, **{"score": "score", "label": "label", "groups": "group", "threshold": 0.5} | options
    )


def says(result, start):
    return any(finding.startswith(start) for finding in result.findings)


@pytest.mark.parametrize("groups", [2, 5])
def test_the_interval_is_newcombes_at_tukeys_critical_value(groups):
    rows = with_errors({"worst": (100, 400)} | {f"other {i}": (52, 400) for i in range(1, groups)})
    row = audit(rows, replicates=4000).metrics.query("metric == 'specificity_range'").iloc[0]
    level = 2 * norm.cdf(studentized_range.ppf(0.975, groups, np.inf) / 2**0.5) - 1
    worst, other = (binomtest(errors, 400).proportion_ci(level, "wilson") for errors in (100, 52))
    assert row.value == pytest.approx(0.12)
    assert row.ci_low == pytest.approx(0.12 - np.hypot(0.25 - worst.low, other.high - 0.13), abs=0.004)
    assert row.ci_high == pytest.approx(0.12 + np.hypot(worst.high - 0.25, 0.13 - other.low), abs=0.004)


def test_a_small_group_hides_no_gap_between_large_ones():
    result = audit(with_errors({"a": (57, 230), "b": (146, 1202), "small": (2, 12)}), replicates=500)
    assert says(result, "Specificity by group: a gap. It is 0.752 for a and 0.879 for b")


def test_a_gap_that_only_a_cross_shows_is_in_the_verdict():
    rows = with_errors({"a F": (80, 400), "a M": (20, 400), "b F": (20, 400), "b M": (70, 400)})
    rows[["race", "sex"]] = rows.group.str.split(expand=True)
    said = str(audit(rows, groups="race,sex", replicates=200))
    assert "More false alarms where race is a and sex is F: specificity 80% against 95%" in said


def test_fairvisions_gap_in_false_positives(real_data, command, tmp_path, capsys):
    flags = ["--score", "prob", "--label", "y_true", "--groups", "race,gender", "--threshold", 0.5]
    command("audit", real_data / "fairvision" / "dr_test_predictions.csv", *flags, "--out", tmp_path)
    assert "More false alarms where race is black: specificity 79% against 88% for white" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{1 - 57 / 230:.3f} for black \N{MULTIPLICATION SIGN} female and {1 - 146 / 1202:.3f} for white" in page
    assert '"shown"><strong>Specificity by race \N{MULTIPLICATION SIGN} gender: a gap.' in page


def test_an_all_clear_needs_an_interval_within_the_margin():
    few, many = (with_errors(dict.fromkeys("ab", (cases // 10, cases))) for cases in (100, 1000))
    assert says(audit(few, replicates=200), "Specificity by group: too few cases to tell.")
    assert says(audit(few, replicates=200, margin=0.15), "Specificity by group: no gap larger than")
    assert "No gap over 0.05: specificity by group." in audit(many, replicates=200).verdict
    many.loc[len(many)] = ["never healthy", 1, 0.9]
    assert says(audit(many, replicates=200), "Specificity by group: too few cases to tell.")


def test_a_comparison_gives_no_all_clear_beyond_the_margin(predictions):
    b = predictions.assign(score=predictions.score + np.random.default_rng(0).normal(size=1200) / 50)
    options = {"id": "id", "score": "score", "label": "label", "groups": "race", "replicates": 200}
    assert "about equally well" in compare_predictions(predictions, b, **options).verdict[0]
    assert "too few patients" in compare_predictions(predictions, b, margin=0.001, **options).verdict[0]


def test_a_model_that_fails_on_rows_of_unknown_group_gets_a_caution(predictions):
    for unknown in "ab":
        result = audit(predictions, groups="race", unknown=unknown, replicates=200)
        assert ("images of unknown race, which no gap covers" in str(result)) == (unknown == "b")


@pytest.mark.parametrize(("fair", "most", "unfair", "least"), [(12, 0.2, 8, 0.64), slow(80, 0.11, 50, 0.79)])
def test_simulations_of_six_crossed_groups(fair, most, unfair, least):
    """The margins are 2.5 binomial standard errors from 5% and from 90%."""
    assert simulate("fair", 2, runs=fair, replicates=200)["any of the three"] <= most
    assert simulate("unfair", 1, runs=unfair, replicates=200)["specificity"] >= least
