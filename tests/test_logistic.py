"""The ridge fits of `explain` and `adapt`, and the shrunk refit of a last layer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fas_monai.stats.logistic import Components, fit_logistic, patient_folds
from fas_monai.workflows.adapt.refit import refit


def test_each_of_many_fits_is_scikit_learns():
    rng = np.random.default_rng(0)
    x = Components.of(rng.normal(size=(80, 120)) * rng.uniform(0.1, 9, 120)).values
    y, weights, priors = x[:, 0] + 0.2 * rng.normal(size=80) > 0, rng.integers(0, 3, (3, 80)) / 2, [0.5, 2, 8]
    fits = fit_logistic(x, y * 1.0, weights, np.array(priors)[:, None])
    for fit, weight, prior in zip(fits, weights, priors, strict=True):
        reference = LogisticRegression(C=prior**2, fit_intercept=False, tol=1e-9).fit(x, y, weight)
        assert x @ fit == pytest.approx(reference.decision_function(x), abs=0.01)


def test_an_offset_is_a_coefficient_that_is_fixed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    y = rng.random(300) < expit(x @ [1, -1, 2])
    whole = LogisticRegression(C=1, fit_intercept=False, tol=1e-9).fit(x, y).coef_[0]
    (rest,) = fit_logistic(x, y * 1.0, np.ones((1, 300)), np.array([1.0, 1, 0]), offset=whole[2] * x[:, 2])
    assert rest == pytest.approx([*whole[:2], 0], abs=1e-3)


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1, max_size=80), st.integers(2, 10))
def test_folds_keep_a_patient_whole_and_share_out_the_positive_ones(rows, folds):
    patient, label = np.array(rows).T
    fold = patient_folds(patient, label, folds, np.random.default_rng(0))
    assert len(set(zip(patient, fold, strict=True))) == len(set(patient))
    ill = [fold[patient == one][0] for one in set(patient[label == 1])]
    assert np.ptp(np.bincount(ill, minlength=folds)) <= 1


def site(seed, patients, local):
    """Both eyes. The old logit is feature 0, and features 1 to 8 show the disease with the strength `local`."""
    rng, patient = np.random.default_rng(seed), np.arange(patients).repeat(2)
    label = (patient % 5 < 2) * 1.0
    features = 0.9 * rng.normal(size=(patients, 100))[patient] + 0.4 * rng.normal(size=(2 * patients, 100))
    features[:, 0] += 1.5 * label
    features[:, 1:9] += local * label[:, None]
    return features, 1.5 * features[:, 0] - 1, label, patient


@pytest.mark.parametrize(("local", "least_gain"), [(0.9, 0.02), (0, -0.01)])
def test_a_refit_gains_on_new_patients_where_it_can_and_mostly_stays_elsewhere(local, least_gain):
    features, logits, label, _ = site(99, 2000, local)
    corrections = [refit(*site(seed, 50, local), 0) for seed in range(10)]
    gains = [roc_auc_score(label, own(logits, features)) - roc_auc_score(label, logits) for own in corrections]
    assert np.mean(gains) > least_gain
    assert (np.median([own.strength for own in corrections]) == 0) == (local == 0)


def test_cross_fitted_logits_know_nothing_of_a_patients_other_eye():
    features, logits, label, patient = site(0, 60, 0.6)
    new_features, new_logits, new_label, _ = site(99, 2000, 0.6)
    correction = refit(features, logits, label, patient, 0)
    truth = roc_auc_score(new_label, correction(new_logits, new_features))
    assert roc_auc_score(label, correction.cross_fitted(logits)) == pytest.approx(truth, abs=0.04)
    assert roc_auc_score(label, correction(logits, features)) > truth + 0.05
