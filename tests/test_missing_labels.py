"""Targets without a label, the mean in `eval()`, and losses of several outputs."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.losses import DeepSupervisionLoss, DiceCELoss, DiceLoss, FocalLoss
from torch import nn
from torch.nn import functional as F

from fas_monai import FASLossWrapper

BCE = nn.BCEWithLogitsLoss(reduction="none")
MODES = ["error", "divergence", "released"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("form", ["mask", "NaN", "own"])
def test_the_worse_group_gets_more_weight_though_most_of_its_labels_are_missing(form):
    fas = FASLossWrapper((lambda x, y: BCE(x, y) * (y >= 0)) if form == "own" else BCE, 2, excess=False)
    group = torch.arange(200) % 2
    for _ in range(30):
        y, labelled = torch.rand(200, 5).round(), torch.rand(200, 5) >= 0.6 * group[:, None]
        logits = (2 * y - 1) * torch.tensor([1.5, 1.0])[group, None]
        y = y.where(labelled, torch.nan if form == "NaN" else -1)
        fas(logits, y, group, mask=labelled if form == "mask" else None)
    assert fas.group_error.tolist() == pytest.approx(F.softplus(torch.tensor([-1.5, -1.0])).tolist(), abs=1e-3)
    weights, has_label = fas.last_step.weights, labelled.any(dim=1)
    assert weights[(group == 1) & has_label].mean() > 1.05 * weights[group == 0].mean()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", ["mask", "NaN", "ignore_index", "function"])
def test_samples_without_a_label_change_nothing(form, mode):
    each = nn.CrossEntropyLoss(reduction="none", ignore_index=1 if form == "ignore_index" else -100)
    loss = (lambda x, y: F.cross_entropy(x, y, ignore_index=9, reduction="none")) if form == "function" else each
    logits, y, group = torch.randn(40, 3, requires_grad=True), 2 * torch.randint(2, (40,)), torch.arange(40) % 2
    keep = torch.rand(40) < 0.6
    marked = y.where(keep, {"ignore_index": 1, "function": 9}.get(form, -1))
    marked = F.one_hot(y).where(keep[:, None], torch.nan) if form == "NaN" else marked
    whole, kept = (FASLossWrapper(loss, 2, 40, mode=mode) for _ in range(2))
    found = whole(logits, marked, group, torch.arange(40), mask=keep if form == "mask" else None)
    expected = kept(logits[keep], y[keep], group[keep], keep.nonzero())
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, logits)) for value in (found, expected)))
    for name in ("beta", "group_error", "past_loss", "visited"):
        torch.testing.assert_close(getattr(whole, name), getattr(kept, name))


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_without_any_label_has_no_gradient(mode):
    fas, logits = FASLossWrapper(BCE, 2, 2, mode=mode), torch.ones(2, 3, requires_grad=True)
    (loss := fas(logits, torch.full((2, 3), torch.nan), [0, 1], [0, 1])).backward()
    assert loss == 0 and not logits.grad.any()
    assert fas(logits, torch.ones(2, 3), [0, 1], [0, 1]).item() == pytest.approx(F.softplus(-logits).mean().item())


@given(st.integers(0, 1000), st.sampled_from([(), (3, 3)]), st.sampled_from([-100, 0, 255]), st.booleans())
def test_in_eval_cross_entropy_is_torchs_mean(seed, space, ignored, weighted):
    torch.manual_seed(seed)
    logits, y = torch.randn(16, 4, *space), torch.randint(4, (16, *space))
    y = y.where(torch.rand(y.shape) < 0.6, ignored)
    options = {"weight": 8 * torch.rand(4) if weighted else None, "ignore_index": ignored}
    for make in (nn.CrossEntropyLoss, nn.NLLLoss, partial(nn.CrossEntropyLoss, label_smoothing=0.1)):
        found = FASLossWrapper(make(reduction="none", **options), 2).eval()(logits, y)
        torch.testing.assert_close(found, make(**options)(logits, y))
    function = FASLossWrapper(partial(F.cross_entropy, reduction="none", **options), 2).eval()
    torch.testing.assert_close(function(logits, y), F.cross_entropy(logits, y, **options))
    soft, each = torch.rand(logits.shape).softmax(1), nn.CrossEntropyLoss(options["weight"], reduction="none")
    torch.testing.assert_close(FASLossWrapper(each, 2).eval()(logits, soft), F.cross_entropy(logits, soft, each.weight))


@pytest.mark.parametrize("background", [True, False])
def test_a_channel_without_a_label_is_left_out_of_dice(background):
    dice = DiceLoss(background, sigmoid=True, reduction="none")
    logits, y, labelled = torch.randn(4, 3, 6, 6), torch.rand(4, 3, 6, 6).round(), torch.rand(4, 3) < 0.6
    fas, expected = FASLossWrapper(dice, 2).eval(), dice(logits, y).flatten(1)[labelled[:, 1 - background :]].mean()
    torch.testing.assert_close(fas(logits, y, mask=labelled), expected)
    torch.testing.assert_close(fas(logits, y.where(labelled[..., None, None], torch.nan)), expected)
    with pytest.raises(ValueError, match="only some of them have a label"):
        fas(logits, y, mask=torch.rand(y.shape) < 0.5)


def test_a_voxel_without_a_label_is_left_out_of_a_loss_for_each_voxel():
    focal = FocalLoss(to_onehot_y=True, reduction="none")
    logits, y, labelled = torch.randn(4, 3, 6, 6), torch.randint(3, (4, 1, 6, 6)), torch.rand(4, 1, 6, 6) < 0.5
    found = FASLossWrapper(focal, 2).eval()(logits, y.where(labelled, 255), mask=labelled)
    torch.testing.assert_close(found, focal(logits, y)[labelled.expand_as(logits)].mean())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("make", "unreduced"),
    [(DiceCELoss, {}), (DiceLoss, {}), (DiceLoss, {"reduction": "none"}), (FocalLoss, {"reduction": "none"})],
)
def test_deep_supervision_trains(make, unreduced, mode):
    levels, y = [torch.randn(4, 3, s, s, requires_grad=True) for s in (8, 4, 2)], torch.randint(3, (4, 1, 8, 8)).float()
    options = {"to_onehot_y": True} | ({} if make is FocalLoss else {"softmax": True})
    fas = FASLossWrapper(DeepSupervisionLoss(make(**options, **unreduced)), 2, mode=mode)
    stock = DeepSupervisionLoss(make(**options))
    fas(levels, y, [0, 1, 0, 1]).backward()
    assert all(level.grad.isfinite().all() and level.grad.any() for level in levels)
    alone = [stock([level[i : i + 1] for level in levels], y[i : i + 1]).item() for i in range(4)]
    assert fas.last_step.losses.tolist() == pytest.approx(alone, abs=1e-5)
    for y_pred in (levels, levels[0]):
        torch.testing.assert_close(fas.eval()(y_pred, y), stock(y_pred, y))
