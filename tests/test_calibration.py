"""The calibration slope, intercept and curve against statsmodels, and the decision curve against scikit-learn."""

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
from bs4 import BeautifulSoup
from scipy.special import expit, logit
from sklearn.metrics import confusion_matrix

from fas_monai import audit_predictions
from fas_monai.stats.recalibration import calibration_curve, calibration_intercept, calibration_slope, finite_logits

OPTIONS = {"score": "score", "label": "label", "groups": "race", "replicates": 20}


def glm(rows, design, **keywords):
    model = sm.GLM(rows.label.to_numpy(), np.asarray(design), sm.families.Binomial(), **keywords)
    return model.fit(cov_type="cluster", cov_kwds={"groups": rows.patient.factorize()[0]}, use_t=True)


def test_slope_and_intercept_match_statsmodels_with_errors_clustered_by_patient(predictions):
    table = audit_predictions(predictions, **OPTIONS).metrics.set_index(["group", "metric"]).sort_index()
    for group, rows in (("", predictions), *predictions.groupby("race")):
        logits = logit(rows.score.to_numpy())
        fits = {"slope": glm(rows, sm.add_constant(logits)), "intercept": glm(rows, np.ones(len(rows)), offset=logits)}
        for name, fit in fits.items():
            found = table.loc[group, f"calibration_{name}"].squeeze()
            assert found.value == pytest.approx(fit.params[-1], abs=1e-6)
            assert found.se == pytest.approx(fit.bse[-1], rel=0.003)
            assert [found.ci_low, found.ci_high] == pytest.approx(fit.conf_int()[-1], abs=0.002)


def test_the_curve_matches_a_natural_spline_in_statsmodels(predictions):
    logits = logit(predictions.score.to_numpy())
    curve = calibration_curve(logits, predictions.label.to_numpy(), predictions.patient.to_numpy())
    first, *inner, last = np.quantile(logits, [0.05, 0.35, 0.65, 0.95])

    def basis(x):
        return patsy.cr(x, knots=inner, lower_bound=first, upper_bound=last)

    expected = glm(predictions, basis(logits)).get_prediction(basis(logit(curve.predicted)))
    assert curve.observed == pytest.approx(expected.predicted_mean, abs=1e-6)
    assert np.c_[curve.low, curve.high] == pytest.approx(expected.conf_int(), abs=0.002)


def test_the_intervals_cover_the_truth_though_a_patients_images_are_alike():
    rng, patient, covered = np.random.default_rng(0), np.arange(200).repeat(3), []
    for _ in range(300):
        logits = rng.normal(-1.5, 1.5, 200)
        data = logits[patient], (rng.random(200) < expit(logits))[patient] * 1, patient
        slope, intercept = calibration_slope(*data), calibration_intercept(*data)
        covered.append([slope.low < 1 < slope.high, intercept.low < 0 < intercept.high])
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.032)  # 2.5 binomial standard errors.


def test_overconfident_probabilities_are_fitted_and_called_so(predictions, tmp_path):
    rows = predictions.assign(score=expit(5 * logit(predictions.score) + 6))
    plain, sharp = (audit_predictions(data, **OPTIONS) for data in (predictions, rows))
    slopes = [one.metrics.query("metric == 'calibration_slope'").value.to_numpy() for one in (plain, sharp)]
    assert slopes[1] == pytest.approx(slopes[0] / 5, rel=1e-4)
    assert f"probabilities are too high: they average {rows.score.mean():.1%}" in str(sharp)
    assert "too high and too extreme" in sharp.save(tmp_path).read_text(encoding="utf-8")


def test_separated_classes_and_small_groups_get_a_reason_and_no_slope(predictions):
    rows = predictions.assign(score=predictions.eval("(label + score) / 2"))
    rows.loc[:19, "race"] = "few"
    slopes = audit_predictions(rows, **OPTIONS).metrics.query("metric == 'calibration_slope'").set_index("group")
    assert slopes.value.isna().all()
    assert "separate the classes" in slopes.note["a"] and "fewer than 20" in slopes.note["few"]


def test_a_probability_rounded_to_0_or_1_is_no_outlier():
    logits = finite_logits(np.array([0, 0.01, np.nan, 0.98, 1]))
    assert expit(logits) == pytest.approx([0.005, 0.01, np.nan, 0.98, 0.99], nan_ok=True)


def test_net_benefit_matches_scikit_learns_confusion_matrix_and_refers_a_retake(predictions, tmp_path):
    rows = predictions.assign(status=np.where(predictions.index % 11, "ok", "ungradable"))
    rows["score"] = rows.score.where(rows.status == "ok")
    page = audit_predictions(rows, threshold=0.4, **OPTIONS | {"groups": []}).save(tmp_path).read_text("utf-8")
    head, *lines = ([cell.text for cell in row] for row in BeautifulSoup(page, "html.parser").select("#benefit tr"))
    table, score = pd.DataFrame(lines, columns=head).set_index(head[0]).astype(float), rows.score.fillna(1)
    for column in table:
        risk = float(column.rstrip("%")) / 100
        for found, threshold in zip(table[column], (risk, 0.4, 0, 2), strict=True):
            _, false_alarms, _, hits = confusion_matrix(rows.label, score >= threshold).ravel()
            assert found == pytest.approx(100 * (hits - false_alarms * risk / (1 - risk)) / len(rows), abs=0.051)
    assert "Refer none" in (tmp_path / "decision_curve.svg").read_text("utf-8")
