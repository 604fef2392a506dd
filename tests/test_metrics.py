import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from fas_monai import ESAUCMetric, compute_es_auc
from fas_monai.stats.equity import equity_scaled


def sample(seed=0, size=300):
    rng = np.random.default_rng(seed)
    y, group = rng.integers(2, size=size), rng.integers(3, size=size)
    return (y * (1 + group) / 2 + rng.normal(size=size)).round(1), y, group


def details(*arrays):
    metric = ESAUCMetric()
    metric(*arrays)
    return metric.details()


def reference(score, y, group, **options):
    auc = roc_auc_score(y, score, **options)
    return auc / (
        1 + sum(abs(auc - roc_auc_score(y[group == g], score[group == g], **options)) for g in set(group) - {-1})
    )


@given(st.integers(0, 10_000))
def test_every_figure_matches_scikit_learn(seed):
    score, y, group = sample(seed)
    result, auc = details(score, y, group), roc_auc_score(y, score)
    aucs = np.array([roc_auc_score(y[group == g], score[group == g]) for g in range(3)])
    expected = {"auc": auc, "es_auc": reference(score, y, group), "worst_group_auc": aucs.min()}
    expected |= {"mean_disparity": aucs.std() / (auc - 0.5), "max_disparity": np.ptp(aucs) / (auc - 0.5)}
    false, true, cuts = roc_curve(y, score, drop_intermediate=False)
    for percent in (90, 95):
        place = np.flatnonzero(1 - false >= percent / 100 - 1e-12)[-1]
        own = np.array([(score[(group == g) & (y == 1)] >= cuts[place]).mean() for g in range(3)])
        expected[f"sensitivity_at_spec{percent}"] = true[place]
        expected[f"es_sensitivity_at_spec{percent}"] = true[place] / (1 + np.abs(own - true[place]).sum())
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert [own["auc"] for own in result["groups"].values()] == pytest.approx(aucs, abs=1e-9)


@given(st.integers(0, 10_000))
def test_row_order_group_names_and_a_rising_transform_change_nothing(seed):
    score, y, group = sample(seed)
    order = np.random.default_rng(seed).permutation(len(y))
    changed = compute_es_auc(np.exp(score[order]), y[order], np.array(["z", "NA", "b"])[group[order]])
    assert changed == pytest.approx(compute_es_auc(score, y, group), abs=1e-12)


@pytest.mark.parametrize(
    ("auc", "groups", "published"),
    [
        (0.6902, [0.7242, 0.7078, 0.6741], 0.6464),
        (0.7106, [0.6786, 0.7518], 0.6621),
        (0.7222, [0.7260, 0.6052], 0.6443),
    ],
)
def test_fairclips_published_values(auc, groups, published):
    assert equity_scaled(auc, np.array(groups)) == pytest.approx(published, abs=2e-4)


def test_fairvisions_published_values(real_data):
    rows = pd.read_csv(real_data / "fairvision" / "dr_test_predictions.csv")
    assert details(rows.prob, rows.y_true, rows.race)["auc"] == pytest.approx(0.8037220284831419, abs=1e-9)
    assert compute_es_auc(rows.prob, rows.y_true, rows.race) == pytest.approx(0.687706, abs=1e-6)
    assert compute_es_auc(rows.prob, rows.y_true, rows.gender) == pytest.approx(0.787134, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_tensors_of_any_type_and_a_column_shape(dtype):
    score, y, group = sample()
    tensor = torch.tensor(score).to(dtype)
    result = compute_es_auc(tensor[:, None].requires_grad_(), torch.tensor(y).to(dtype), torch.tensor(group))
    assert result == pytest.approx(reference(tensor.double().numpy(), y, group), abs=1e-9)


def test_several_classes_give_the_macro_average():
    rng = np.random.default_rng(0)
    y, group = rng.integers(4, size=400), rng.integers(2, size=400)
    score = torch.tensor(np.eye(4)[y] + rng.normal(size=(400, 4))).softmax(1).numpy()
    for labels in (y, y[:, None], np.eye(4)[y]):
        assert compute_es_auc(score, labels, group) == pytest.approx(
            reference(score, y, group, multi_class="ovr"), abs=1e-9
        )


def test_scores_fed_one_at_a_time():
    score, y, group = sample()
    metric = ESAUCMetric()
    for row in zip(score, y, group, strict=True):
        metric(*(torch.tensor([value]) for value in row))
    assert metric.aggregate() == compute_es_auc(score, y, group)
    metric.reset()
    with pytest.raises(ValueError, match="no data"):
        metric.aggregate()


@pytest.mark.parametrize(
    "form", [list, lambda v: np.array(v, object), pd.Series, pd.Categorical, lambda v: pd.Series(v, dtype="string")]
)
def test_a_missing_group_is_unknown_in_every_form(form):
    score, y, group = sample()
    result = details(score, y, form([["a", "b", None][code] for code in group]))
    assert list(result["groups"]) == ["a", "b"]
    assert result["unknown"]["n"] == (group == 2).sum()
    assert result["es_auc"] == pytest.approx(reference(score, y, np.where(group == 2, -1, group)), abs=1e-9)


def test_a_group_without_both_classes_is_left_out_by_name():
    score, y, group = sample()
    rare = (y == 1) & (np.arange(len(y)) < 20)
    with pytest.warns(UserWarning, match="rare"):
        result = details(score, y, np.where(rare, "rare", group.astype(str)))
    assert np.isnan(result["groups"]["rare"]["auc"])
    assert result["es_auc"] == pytest.approx(reference(score, y, np.where(rare, -1, group)), abs=1e-9)


@pytest.mark.parametrize(
    ("score", "y", "message"),
    [
        ([0, np.nan, np.inf], [0, 1, 1], "infinite in rows 1, 2"),
        ([0, 1, 2], [0, 1, 2], "rows 2"),
        ([0, 1], [0, 1], "3 groups"),
    ],
)
def test_bad_input_is_named(score, y, message):
    with pytest.raises(ValueError, match=message):
        compute_es_auc(score, y, [0, 0, 0])
