import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.metrics import DiceMetric, MAEMetric
from scipy.special import softmax
from sklearn.metrics import roc_auc_score, roc_curve

from fas_monai import EquityScaledMetric, ESAUCMetric, compute_es_auc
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
    changed = compute_es_auc(np.exp(score[order]), y[order], np.array(["z", "None", "b"])[group[order]])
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


@given(st.integers(0, 10_000), st.integers(2, 4))
def test_logits_of_several_classes_give_the_auc_of_their_softmax(seed, classes):
    rng = np.random.default_rng(seed)
    y, group = np.arange(120) % classes, np.arange(120) // 60
    logits = np.eye(classes)[y] + rng.normal(size=(120, classes)) + 5 * rng.normal(size=(120, 1))
    logits[:20] = rng.random((20, classes))  # A batch of these alone would pass for probabilities.
    expected, metric = reference(softmax(logits, axis=1), np.eye(classes)[y], group), ESAUCMetric()
    for start in range(0, 120, 10):
        metric(*(array[start : start + 10] for array in (logits, y, group)))
    assert metric.aggregate() == pytest.approx(expected, abs=1e-9)
    assert compute_es_auc(logits, np.eye(classes)[y], group) == pytest.approx(expected, abs=1e-9)
    assert compute_es_auc(logits, y, group, softmax=False) == pytest.approx(
        reference(logits, np.eye(classes)[y], group)
    )


def test_two_logits_rank_as_their_difference_however_large_or_small():
    score, y, group = sample()
    logits, expected = np.c_[score[::-1], score].round(), reference(score.round(), y, group)
    logits[:, 1] = logits[:, 0] + score.round()
    assert compute_es_auc(128 * logits, y, group) == pytest.approx(expected, abs=1e-9)
    assert compute_es_auc(0.5 + logits / 64, y, group, softmax=True) == pytest.approx(expected, abs=1e-9)


def test_hard_decisions_are_an_error_unless_all_are_right():
    score, y, group = sample()
    decided = (score > 0.5) * 1
    for y_pred, labels in (
        (decided, y),
        (np.eye(2)[decided], y),
        (np.eye(2)[decided], np.eye(2)[y]),
        (y, np.eye(2)[y]),
    ):
        with pytest.raises(ValueError, match="hard decisions"):
            compute_es_auc(y_pred, labels, group)
    assert compute_es_auc(y, y, group) == 1


def test_several_labels_keep_their_scores_and_each_skips_its_missing_rows():
    (first, a, group), (second, b, _) = sample(0), sample(1)
    known = np.arange(300) % 3 > 0
    result = details(np.c_[first, second], np.c_[a, np.where(known, b, np.nan)], group)
    assert result["auc"] == pytest.approx((roc_auc_score(a, first) + roc_auc_score(b[known], second[known])) / 2)
    expected = [reference(first, a, group), reference(second[known], b[known], group[known])]
    assert [own["es_auc"] for own in result["classes"]] == pytest.approx(expected)
    assert result["classes"][1]["groups"]["0"]["n"] == (known & (group == 0)).sum()
    for scores, labels in ((first, np.where(known, a, np.nan)), (np.c_[first, second], np.where(known, a, np.nan))):
        with pytest.raises(ValueError, match="rows 0, 3"):
            compute_es_auc(scores, labels, group)


def test_dice_by_group_is_monais_dice_of_each_group():
    torch.manual_seed(0)
    group, y = torch.arange(12) % 3 - 1, torch.rand(12, 2, 8, 8) < 0.4
    y[0], y[1, 0] = False, False  # MONAI gives an empty target no Dice.
    y_pred = y ^ (torch.rand(y.shape) < 0.1 * (group + 2).view(-1, 1, 1, 1))

    def dice(rows, reduction="mean"):
        (metric := DiceMetric(reduction=reduction))(y_pred[rows], y[rows])
        return metric.aggregate().numpy()

    metric = EquityScaledMetric(DiceMetric())
    metric(y_pred[:5], y[:5], group[:5])
    metric(list(y_pred[5:]), list(y[5:]), group[5:])
    result, mean, own = metric.details(), dice(group < 2).item(), [dice(group == code).item() for code in (0, 1)]
    assert [result["groups"][name]["mean"] for name in "01"] == pytest.approx(own)
    assert metric.aggregate() == pytest.approx(mean / (1 + sum(abs(mean - value) for value in own)))
    assert [part["groups"]["0"]["mean"] for part in result["classes"]] == pytest.approx(dice(group == 0, "mean_batch"))


def test_a_gap_makes_an_error_larger():
    metric = EquityScaledMetric(MAEMetric())
    metric(torch.tensor([[1.0], [3.0]]), torch.zeros(2, 1), ["a", "b"])
    assert (metric.aggregate(), metric.details()["worst_group_mean"]) == (4, 3)
    with pytest.raises(ValueError, match="higher_is_better"):
        EquityScaledMetric(lambda y_pred, y: y_pred - y)
    with pytest.raises(ValueError, match="a row for each sample"):
        EquityScaledMetric(torch.dist, higher_is_better=False)(torch.ones(2), torch.ones(2), [0, 1])
