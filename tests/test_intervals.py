"""The intervals of a metric and of a difference, above all for good models."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, ndtri
from scipy.stats import binomtest

from benchmarks.interval_simulations import equal_groups, simulate, sites
from fas_monai import audit_predictions
from fas_monai.stats.difference import difference_with_p
from fas_monai.stats.intervals import make_draws
from fas_monai.stats.power import share_variance

COLUMNS = {"score": "score", "label": "label", "patient": "patient", "groups": []}


def site(name, auc, patients, images, rng):
    """Scores that correlate within a patient. A patient's images may be of both classes."""
    patient = np.arange(patients).repeat(images)
    label = (rng.normal(size=patients)[patient] + rng.normal(0, 0.3, len(patient)) > 0.3).astype(int)
    noise = 0.8 * rng.normal(size=patients)[patient] + 0.6 * rng.normal(size=len(patient))
    score = noise + 2**0.5 * ndtri(auc) * label
    return pd.DataFrame({"site": name, "patient": [f"{name}{i}" for i in patient], "label": label, "score": score})


def obuchowski(rows):
    """The AUC and its clustered DeLong standard error (Obuchowski 1997), from the table of all pairs."""
    positive, negative = (rows[rows.label == label] for label in (1, 0))
    wins = (np.sign(np.subtract.outer(positive.score.to_numpy(), negative.score.to_numpy())) + 1) / 2
    auc = wins.mean()
    x = pd.Series(wins.mean(axis=1) - auc).groupby(positive.patient.to_numpy()).sum() / len(positive)
    y = pd.Series(wins.mean(axis=0) - auc).groupby(negative.patient.to_numpy()).sum() / len(negative)
    terms = ((x * x, len(x)), (y * y, len(y)), (2 * x * y, rows.patient.nunique()))
    return auc, np.sqrt(sum(products.sum() * count / (count - 1) for products, count in terms))


@pytest.mark.parametrize(("auc", "patients", "images"), [(0.8, 150, 1), (0.96, 150, 4), (0.99, 800, 2)])
def test_an_auc_gets_the_logit_interval_of_obuchowskis_variance(auc, patients, images):
    rows = site("a", auc, patients, images, np.random.default_rng(0))
    found = audit_predictions(rows, **COLUMNS, replicates=4000).metrics.query("metric == 'auc'").iloc[0]
    value, se = obuchowski(rows)
    ends = expit(logit(value) + np.array([-1.96, 1.96]) * se / (value * (1 - value)))
    assert found.se == pytest.approx(se, rel=0.04)
    assert [found.ci_low - value, found.ci_high - value] == pytest.approx(ends - value, rel=0.05)


def test_the_command_finds_a_gap_below_a_small_site_with_a_high_auc(command, tmp_path, capsys):
    rng = np.random.default_rng(0)
    good, poor = site("good", 0.965, 110, 4, rng), site("poor", 0.88, 400, 2, rng)
    (high, high_se), (low, low_se) = obuchowski(good), obuchowski(poor)
    assert 3 < (high - low) / np.hypot(high_se, low_se) < 6
    pd.concat([good, poor]).to_csv(tmp_path / "p.csv", index=False)
    command("audit", tmp_path / "p.csv", "--score", "score", "--label", "label", "--groups", "site", "--out", tmp_path)
    assert f"Lower AUC where site is poor: AUC {low:.2f} against {high:.2f} for good" in capsys.readouterr().out


def test_the_gap_between_two_real_sites(real_data):
    if not (path := real_data.parent / "cases" / "tables" / "three_sites.csv").exists():
        pytest.skip("The predictions of the three-site run are not here.")
    audit = audit_predictions(path, score="probability", label="grade", positive="2,3,4", groups="site")
    assert "Lower AUC where site is odir: AUC 0.88 against 0.97 for deepdrid" in str(audit)


@pytest.mark.parametrize("cases", [3, 40, 500])
def test_no_miss_gets_wilsons_interval_by_patients(cases):
    label = np.repeat([0, 1], 2 * cases)
    rows = pd.DataFrame({"score": label * 0.8, "label": label, "patient": np.arange(4 * cases) // 2})
    found = audit_predictions(rows, **COLUMNS, threshold=0.5, replicates=50).metrics.set_index("metric")
    wilson = binomtest(cases, cases).proportion_ci(method="wilson")
    assert found.loc["sensitivity", ["ci_low", "ci_high"]].tolist() == pytest.approx([wilson.low, 1], abs=1e-5)
    assert wilson.low < found.ci_low["auc"] < found.ci_high["auc"] == 1


def test_an_uncertain_threshold_widens_a_perfect_sensitivity_at_a_fixed_specificity():
    """One of 20 negative cases outscores half of the positive ones. A quarter of the replicates draw it twice."""
    score = np.r_[np.linspace(0, 0.1, 19), 0.6, np.linspace(0.2, 1, 100)]
    rows = pd.DataFrame({"score": score, "label": np.repeat([0, 1], [20, 100]), "patient": range(120)})
    found = audit_predictions(rows, **COLUMNS).metrics.set_index("metric").loc["sensitivity_at_spec95"]
    assert found.value == 1 and 0.35 < found.ci_low < 0.5


@given(st.integers(0, 10_000))
def test_a_difference_excludes_zero_exactly_when_its_p_value_is_small(seed):
    rng = np.random.default_rng(seed)
    cases = int(rng.integers(2, 80))
    weights = np.r_[np.ones((1, cases)), rng.multinomial(cases, np.full(cases, 1 / cases), 200)]
    difficulty = rng.random(cases)
    hits = [difficulty + rng.normal(0, 0.1, cases) < rng.uniform(0.6, 1.2) for _ in "ab"]
    a, b = (make_draws(weights @ hit / cases, cases, share_variance(cases), rng) for hit in hits)
    found, mirrored = difference_with_p(a, b, cases**-2), difference_with_p(b, a, cases**-2)
    assert -1 <= found.low <= found.value <= found.high <= 1 and found.low < found.high
    assert (found.p < 0.05) == (not found.low <= 0 <= found.high)
    assert (found.low, found.high) == pytest.approx((-mirrored.high, -mirrored.low), abs=1e-3)


def test_a_possible_gap_stands_with_the_pair_that_allows_it():
    counts = {"lowest": (70, 100), "highest": (80, 100), "small": (3, 4)}
    rows = [(group, 1, float(i < hits)) for group, (hits, cases) in counts.items() for i in range(cases)]
    rows = pd.DataFrame(rows + [(group, 0, 0.0) for group in counts], columns=["group", "label", "score"])
    audit = audit_predictions(rows, score="score", label="label", groups="group", threshold=0.5, replicates=500)
    (text,) = (finding for finding in audit.findings if finding.startswith("Sensitivity by group: too few"))
    assert "It is 0.700 for lowest and 0.800 for highest" in text
    found = re.search(
        r"0.750 for small and 0.800 for highest, a difference of 0.050 \(95% CI \S+ to (\S+)\)\. "
        r"A gap of up to (\S+) is possible between small and highest\.$",
        text,
    )
    assert found[1] == found[2]


def test_simulations_of_good_models():
    """The margins are about 2.5 binomial standard errors from 95%, 5% and 90%."""
    equal = simulate(equal_groups(50, [0.99], eyes=2, spread=2.0), runs=60, replicates=200)
    assert min(equal[metric, "covered"] for metric in ("auc", "sensitivity", "specificity")) >= 0.9
    assert equal["auc", "gap found"] <= 0.12
    assert simulate(sites("images", (0.97, 0.90), eyes=2), runs=40, replicates=200)["auc", "gap found"] >= 0.78
    compared = simulate(equal_groups(20, (0.95, 0.99), eyes=1), runs=60, replicates=200)
    assert min(compared[metric, "covered"] for metric in ("auc", "sensitivity", "specificity")) >= 0.9
