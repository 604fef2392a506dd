"""The balance, the budget and giving up, on synthetic data."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.control_problem import mean_of_seeds, with_many_features
from fas_monai import FASLossWrapper

BCE = nn.BCEWithLogitsLoss(reduction="none")
SMALL_BATCHES = [pytest.param(size, marks=pytest.mark.slow) for size in (2, 32)]

pytestmark = pytest.mark.filterwarnings("error:FAS gave up")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_control_problem_at_batch_32():
    result = mean_of_seeds("control", "fas")
    assert result["minority_auc"] >= 0.75 and result["auc"] >= 0.86 and not result["gave_up"]


@pytest.mark.slow
def test_control_problem_at_batch_2():
    assert mean_of_seeds("control", "fas", batch_size=2)["minority_auc"] >= 0.72


@pytest.mark.parametrize("batch_size", [*SMALL_BATCHES, 128])
@pytest.mark.parametrize("share", [0.02, 0.2])
@pytest.mark.parametrize("problem", ["random", "swapped", "no gap"])
def test_wrong_labels_or_no_gap_cost_nothing(problem, share, batch_size):
    fas, plain = (mean_of_seeds(problem, method, batch_size, share, seeds=[0]) for method in ("fas", "plain"))
    assert fas["auc"] == pytest.approx(plain["auc"], abs=0.005 if problem == "no gap" else 0.01)
    assert fas["gave_up"] == (problem != "no gap")


def test_swapped_labels_are_caught_before_a_model_with_many_features_learns_them_by_heart():
    fas, plain = (with_many_features(method, 8000, seed=0) for method in ("fas", "plain"))
    assert fas["gave_up"] and fas["auc"] == pytest.approx(plain["auc"], abs=0.01)


def feed(fas, shares, separations, prevalence=0.3, samples=30_000, batch=250):
    """Logits that are calibrated where the separation is 2. Returns the last batch's groups, labels and weights."""
    for _ in range(samples // batch):
        group = torch.multinomial(torch.tensor(shares), batch, replacement=True)
        y = (torch.rand(batch) < torch.tensor(prevalence).expand(len(shares))[group]).float()
        logits = 2 * (torch.randn(batch) + torch.tensor(separations)[group] * (y - 0.5))
        fas(logits + torch.tensor(prevalence).mean().logit(), y, group)
    return group, y, fas.last_step.weights


@pytest.mark.parametrize("labels", [1, 3])
def test_the_balance_gives_each_group_everyones_classes_and_keeps_its_size(labels):
    fas, group = FASLossWrapper(BCE, 2, budget=0, offsets=False), torch.arange(3000) % 3 - 1
    y = (torch.rand(3000, labels) < torch.tensor([0.1, 0.6, 0.5])[group, None] / torch.arange(1, labels + 1)).float()
    logits = torch.zeros(3000, labels, requires_grad=True)
    fas(logits, y, group).backward()
    weights = logits.grad / (0.5 - y) * y.numel()
    for code in (0, 1):
        own, positive = weights[group == code], y[group == code]
        assert own.mean(dim=0).tolist() == pytest.approx([1] * labels, abs=1e-4)
        shrunk = (positive.sum(dim=0) + 10 * y.mean(dim=0)) / 1010
        expected = torch.where(positive == 1, y.mean(dim=0) / shrunk, (1 - y.mean(dim=0)) / (1 - shrunk))
        torch.testing.assert_close(own, expected, rtol=0.02, atol=0)
    torch.testing.assert_close(weights[group == -1], torch.ones(1000, labels))


def test_the_balance_works_on_several_classes():
    fas, group = (
        FASLossWrapper(nn.CrossEntropyLoss(reduction="none"), 2, budget=0, offsets=False),
        torch.arange(4000) % 2,
    )
    y = torch.multinomial(torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]])[group], 1)[:, 0]
    fas(torch.zeros(4000, 3), y, group)
    shares = torch.bincount(3 * group + y, fas.last_step.weights) / 2000
    assert shares.tolist() == pytest.approx((y.bincount() / 4000).tolist() * 2, abs=0.02)


@pytest.mark.parametrize(
    ("loss", "shape", "top"),
    [(nn.MSELoss(reduction="none"), (1,), 1), (lambda x, y: (x - y).abs(), (1,), 4), (BCE, (1, 2, 2), 1)],
)
def test_a_loss_without_classes_is_not_balanced(loss, shape, top):
    fas, group = FASLossWrapper(loss, 2, budget=0), torch.arange(400) % 2
    y = top * torch.rand(400, *shape) ** (1 + 5 * group.view(-1, *[1] * len(shape)))
    fas(torch.zeros_like(y), y, group)
    assert (fas.last_step.weights == 1).all()


@given(st.floats(0.05, 0.9), st.sampled_from([0.05, 1.0]))
def test_every_sample_keeps_its_base_weight_minus_the_budget(budget, tau):
    steps = []
    for options in ({"budget": 0}, {"budget": budget, "tau": tau, "beta_step": 10}):
        torch.manual_seed(0)
        steps.append(
            feed(FASLossWrapper(BCE, 2, offsets=False, **options), [0.8, 0.2], [4.0, 1.0], [0.2, 0.6], samples=1000)
        )
    assert (steps[1][2] >= (1 - budget) * steps[0][2] - 1e-6).all()
    assert not torch.allclose(steps[1][2], steps[0][2], atol=0.01)


@pytest.mark.parametrize("bound", [3, 6])
def test_it_gives_up_on_the_groups_at_chance_and_goes_on_with_the_others(bound):
    fas = FASLossWrapper(BCE, 4, beta_bound=bound)
    fas.group_names = ["easy", "hard", "swapped", "random"]
    with pytest.warns(UserWarning, match="gave up on group (swapped|random).*Check that group's labels") as caught:
        group, _, weights = feed(fas, [0.7, 0.1, 0.1, 0.1], [2.0, 1.2, -2.0, 0.0], samples=60_000)
    assert len(caught) == 2 and fas.given_up.tolist() == [False, False, True, True]
    assert (weights[group >= 2] == 1).all()
    assert weights[group == 1].mean() > 1.5 * weights[group == 0].mean()


@pytest.mark.parametrize("loss", [BCE, nn.BCEWithLogitsLoss(reduction="none", pos_weight=torch.tensor(20.0))])
def test_a_hard_group_is_not_given_up_where_disease_is_rare(loss):
    """Its class-balanced cross-entropy is far above ln 2, yet its AUC is 0.8."""
    fas = FASLossWrapper(loss, 2)
    feed(fas, [0.9, 0.1], [2.0, 1.2], prevalence=0.03, samples=100_000, batch=500)
    assert fas.group_error[1] > 1 and fas.beta[1] > 1 and not fas.given_up.any()


def test_the_bare_rule_never_gives_up():
    fas = FASLossWrapper(BCE, 2, budget=1, balance=False, beta_bound=3)
    feed(fas, [0.8, 0.2], [2.0, -2.0])
    assert fas.beta.tolist() == [-3, 3] and not fas.given_up.any()


@pytest.mark.parametrize("options", [{}, {"budget": 1, "balance": False}, {"mode": "divergence"}], ids=str)
def test_a_group_that_was_absent_returns_near_neutral(options):
    fas = FASLossWrapper(BCE, 2, **options)
    feed(fas, [0.8, 0.2], [3.0, 1.0], samples=10_000)
    assert fas.beta[1] > 0.05
    feed(fas, [1.0, 0.0], [3.0, 1.0], samples=5000)
    fas(torch.zeros(6), torch.tensor([0.0, 1] * 3), [0, 0, 1, 1, -1, -1])
    means = fas.last_step.weights.view(3, 2).mean(dim=1)
    assert means.max() < 1.1 * means.min()
