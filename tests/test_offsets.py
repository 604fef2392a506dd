"""The balance by logit offsets, and the group term on excess loss."""

from functools import partial

import numpy as np
import pytest
import torch
from monai.data import DataLoader, Dataset
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

from fas_monai import FASLossWrapper, FASTrainer
from fas_monai.fairness.losses.record import Means
from fas_monai.training.own_parts import sample_loss

BCE = nn.BCEWithLogitsLoss(reduction="none")
GROUP = torch.arange(3000) % 3 - 1


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def labels(outputs=1):
    prevalence = torch.tensor([0.1, 0.6, 0.5])[GROUP, None] / torch.arange(1, outputs + 1)
    return (torch.rand(prevalence.shape) < prevalence).float()


def expected_offsets(y, link):
    """Of each row, from the class frequencies of its group, shrunk by 10 samples toward everyone's."""
    everyone = y.nanmean(dim=0)
    own = [(part.nansum(dim=0) + 10 * everyone) / (part.isfinite().sum(dim=0) + 10) for part in (y[1::3], y[2::3])]
    return (link(torch.stack([*own, everyone])) - link(everyone))[GROUP]


def assert_same_loss(found, expected, logits):
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, logits)) for value in (found, expected)))


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("pos_weight", [None, torch.tensor(4.0)])
def test_each_label_gets_its_groups_log_odds_in_training_alone(outputs, pos_weight):
    y, logits = labels(outputs), torch.randn(3000, outputs, requires_grad=True)
    known = torch.rand(y.shape) < 0.8
    each = partial(F.binary_cross_entropy_with_logits, reduction="none", pos_weight=pos_weight)
    fas, marked = FASLossWrapper(each, 2, budget=0), y.where(known, torch.nan)
    offsets = expected_offsets(marked, torch.logit)
    assert_same_loss(fas(logits, marked, GROUP), each(logits + offsets, y)[known].mean(), logits)
    assert_same_loss(fas.eval()(logits, marked, GROUP), each(logits, y)[known].mean(), logits)


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_softmax_gets_the_log_ratio_of_each_class(one_hot):
    index = torch.multinomial(torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7], [1, 1, 1]])[GROUP], 1)[:, 0]
    y, logits = F.one_hot(index).float(), torch.randn(3000, 3, requires_grad=True)
    fas = FASLossWrapper(nn.CrossEntropyLoss(reduction="none"), 2, budget=0)
    expected = F.cross_entropy(logits + expected_offsets(y, torch.log), index)
    assert_same_loss(fas(logits, y if one_hot else index, GROUP), expected, logits)


class OfProbabilities(nn.BCEWithLogitsLoss):
    def forward(self, y_pred, y):
        return F.binary_cross_entropy(y_pred, y, reduction="none")


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (nn.BCELoss(reduction="none"), lambda y: y),
        (OfProbabilities(reduction="none"), lambda y: y),
        (lambda x, y: BCE(x, y), lambda y: y),
        (BCE, lambda y: 0.1 + 0.8 * y),
        (nn.CrossEntropyLoss(reduction="none"), lambda y: 0.1 + 0.8 * torch.cat([1 - y, y], dim=1)),
        (nn.CrossEntropyLoss(reduction="none", label_smoothing=0.2), lambda y: torch.cat([1 - y, y], dim=1)),
    ],
)
def test_other_losses_and_soft_labels_are_balanced_by_weights(loss, targets):
    y = targets(labels())
    scores = torch.rand(y.shape)
    default, weighted = (FASLossWrapper(loss, 2, budget=0, offsets=offsets) for offsets in (True, False))
    assert default(scores, y, GROUP) == weighted(scores, y, GROUP)
    assert default.last_step.weights.max() > 3


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss, nn.CrossEntropyLoss])
def test_a_bundles_loss_keeps_its_offsets_where_labels_are_missing(loss):
    y, logits = labels(), torch.randn(3000, 1, requires_grad=True)
    y[:30] = torch.nan
    fas = FASLossWrapper(sample_loss(loss(), y.numpy()), 2, budget=0)
    expected = BCE((logits + expected_offsets(y, torch.logit))[30:], y[30:]).mean()
    assert_same_loss(fas(logits, y, GROUP), expected, logits)


def test_a_trainer_keeps_the_scale_of_a_summed_loss():
    items = [{"image": torch.zeros(1), "label": torch.tensor([i % 2.0]), "sex": "FFMM"[i % 4]} for i in range(8)]
    network, loader = nn.Linear(1, 1, bias=False), DataLoader(Dataset(items), batch_size=8)
    optimizer, loss = torch.optim.SGD(network.parameters(), 0.1), nn.BCEWithLogitsLoss(reduction="sum")
    (trainer := FASTrainer("cpu", 1, loader, network, optimizer, loss, attribute="sex", decollate=False)).run()
    assert trainer.state.output["loss"].item() == pytest.approx(8 * np.log(2))


def scores_of(separations, slopes, size):
    """Each group's classes lie `separations` standard deviations apart. A slope of 1 is calibrated."""
    group, y = torch.arange(size) % len(slopes), torch.rand(size).round()
    distance = torch.tensor(separations)[group]
    return (torch.randn(size) + distance * (y - 0.5)) * distance / torch.tensor(slopes)[group], y, group


@pytest.mark.parametrize("scale", [1, 0.1])
def test_excess_loss_is_what_a_logistic_regression_of_the_groups_own_removes(scale):
    scores, y, group = scores_of([2.0, 0.6, 1.0, 2.5], [1, 0.3, 1, 2], 80_000)
    (fas := FASLossWrapper(BCE, 4))(scale * scores, y, group)
    found = fas.excess_loss(Means(fas.record.totals), torch.tensor([True, False, False, False]), None)
    fits = [LogisticRegression(C=1e6).fit(scores[own::4, None], y[own::4]) for own in range(4)]
    shared, alone = (
        np.array([log_loss(y[own::4], fits[own * is_own].predict_proba(scores[own::4, None])) for own in range(4)])
        for is_own in (0, 1)
    )
    assert found.numpy() == pytest.approx(shared - alone, abs=0.01) and found[1] > 0.1


@pytest.mark.parametrize(("slope", "excess", "is_raised"), [(1, True, False), (0.3, True, True), (1, False, True)])
def test_a_group_that_is_only_harder_is_not_raised(slope, excess, is_raised):
    fas = FASLossWrapper(BCE, 4, excess=excess)
    for _ in range(40):
        fas(*scores_of([2.0, 2.0, 2.0, 1.2], [1, 1, 1, slope], 500))
    assert fas.beta[3] > 0.5 if is_raised else fas.beta.abs().max() < 0.05


def test_a_state_without_the_count_of_soft_labels_loads_whole():
    (fas := FASLossWrapper(BCE, 2, mode="divergence"))(torch.randn(3000, 1), labels(), GROUP)
    state = fas.state_dict()
    stored = state | {
        name: torch.cat([state[name][..., :5], state[name][..., 6:]], dim=2)
        for name in ("record.totals", "record.pending")
    }
    (restored := FASLossWrapper(BCE, 2, mode="divergence")).load_state_dict(stored)
    torch.testing.assert_close(restored.state_dict(), state, rtol=0, atol=0)
