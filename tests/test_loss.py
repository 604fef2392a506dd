import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import losses
from scipy.stats import wasserstein_distance
from torch import nn
from torch.nn import functional as F

from benchmarks.library_speed import operations_per_step
from fas_monai import FASLossWrapper

MODES = ["error", "divergence", "released"]
BARE = {"budget": 1, "balance": False, "beta_bound": 3, "c": 0.5, "excess": False}


def wrapper(groups=2, samples=None, **options):
    return FASLossWrapper(nn.BCEWithLogitsLoss(reduction="none"), groups, samples, **options)


def feed(fas, margins, steps=100, batch=32, prevalence=(0.5, 0.5)):
    """Batches in which each group's logits lie `margins[group]` on the right side."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        group = torch.randint(2, (batch,), generator=generator)
        y = (torch.rand(batch, generator=generator) < torch.tensor(prevalence)[group]).float()
        fas((2 * y - 1) * torch.tensor(margins)[group], y, group)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("c", "tau"), [(0.5, 1.0), (0.7, 0.4)])
def test_released_mode_has_the_loss_and_gradients_of_the_formula(c, tau):
    fas, group = wrapper(3, mode="released", c=c, tau=tau), torch.tensor([0, 1, 2, 1, 0, 0])
    assert [tuple(parameter.shape) for parameter in fas.parameters()] == [(3,)]
    fas.beta.data = torch.tensor([0.3, -0.2, 0.9])
    logits, y = torch.randn(6, requires_grad=True), torch.tensor([0.0, 1, 1, 0, 1, 0])
    (loss := fas(logits, y, group)).backward()

    p, target = logits.detach().double().sigmoid().numpy(), y.numpy()
    each = -np.log(np.where(target == 1, p, 1 - p))
    weights = np.exp(((1 - c) * each + c * fas.beta.detach().numpy()[group]) / tau)
    weights /= weights.mean()
    expected = np.mean(weights * each)
    assert loss.item() == pytest.approx(expected, abs=1e-5)
    pull = weights * (each - expected) / 6
    assert fas.beta.grad.numpy() == pytest.approx(c / tau * np.bincount(group, pull), abs=1e-5)
    assert logits.grad.numpy() == pytest.approx((weights / 6 + (1 - c) / tau * pull) * (p - target), abs=1e-5)


@pytest.mark.parametrize("mode", ["error", "divergence"])
def test_only_the_released_mode_has_parameters(mode):
    assert not list(wrapper(mode=mode).parameters())


def test_beta_follows_the_error_and_stays_bounded():
    feed(fas := wrapper(beta_step=0.2, beta_bound=3, excess=False), [3.0, -1.0])
    assert fas.beta.tolist() == [-3, 3]
    feed(fas, [-1.0, 3.0], steps=200)
    assert fas.beta[0] > 0 > fas.beta[1]


def test_acts_on_a_batch_of_one():
    feed(fas := wrapper(), [3.0, -1.0], steps=2500, batch=1)
    alone = [copy.deepcopy(fas)(torch.zeros(1), torch.ones(1), [group]).item() for group in (0, 1)]
    assert alone[1] > 1.3 * alone[0]


def test_beta_moves_alike_at_any_batch_size():
    feed(small := wrapper(excess=False), [2.0, 0.0], steps=1024, batch=4)
    feed(large := wrapper(excess=False), [2.0, 0.0], steps=64, batch=64)
    assert small.beta.tolist() == pytest.approx(large.beta.tolist(), rel=0.05)


@pytest.mark.parametrize("mode", ["error", "divergence"])
def test_prevalence_is_not_error(mode):
    fas, group = wrapper(mode=mode, excess=False), torch.arange(64) % 2
    for _ in range(100):
        y = (torch.rand(64) < torch.tensor([0.05, 0.5])[group]).float()
        fas(2 * y - 3, y, group)
    assert fas.beta.abs().max() < 1e-3


def test_divergence_is_the_wasserstein_distance():
    fas = FASLossWrapper(lambda x, y: x.flatten(1), 2, mode="divergence")
    group = (torch.arange(400) < 80).long()
    values = torch.rand(400) + group * torch.rand(400)
    fas(values.view(-1, 1, 1), torch.zeros(400, 1, 1), group)
    expected = np.array([wasserstein_distance(values[group == g], values) for g in (0, 1)]) / values.mean().item()
    assert fas.beta.numpy() == pytest.approx(expected - expected.mean(), abs=0.005)


def test_a_sample_is_weighted_by_its_past_loss():
    fas, y = wrapper(1, 2, budget=1, c=0.5), torch.ones(2)
    fas(torch.tensor([-2.0, 2.0]), y, [0, 0], [0, 1])
    first = fas.last_step
    fas(torch.zeros(2), y, [0, 0], [0, 1])
    for weights in (first.weights, fas.last_step.weights):
        assert weights[0] / weights[1] == pytest.approx(torch.exp(0.5 * (first.losses[0] - first.losses[1])))


def test_deviation_raises_high_and_low_losses():
    fas = wrapper(1, individual="deviation")
    fas(torch.tensor([6.0, -0.5, -2.0]), torch.ones(3), [0, 0, 0])
    assert fas.last_step.weights.argmin() == 1


def test_an_unknown_group_is_neutral():
    feed(fas := wrapper(**BARE), [3.0, -1.0])
    fas(torch.zeros(3), torch.ones(3), [0, -1, 1])
    low, unknown, high = fas.last_step.weights.tolist()
    assert low < unknown < high
    assert unknown**2 == pytest.approx(low * high, rel=1e-4)


def test_the_bare_rule_is_the_formula_in_every_step():
    fas, rng = wrapper(2, 16, **BARE), np.random.default_rng(0)
    y, group, beta, past = np.arange(16) % 2, np.arange(16) // 8, np.zeros(2), None
    sums, count, mass, total = np.zeros((2, 2)), 0.0, 0.0, 0.0
    for _ in range(30):
        logits = rng.normal(size=16) + 3 * (y - 0.5) * (group == 0)
        fas(torch.tensor(logits).float(), torch.tensor(y), group, range(16))
        losses = np.logaddexp(0, (1 - 2 * y) * logits)
        sums = sums * np.exp(-16 / 2000) + losses.reshape(2, 4, 2).sum(axis=1)
        count = count * np.exp(-16 / 2000) + 4
        error = ((sums + 0.1 * sums.mean(axis=0) / count) / (count + 0.1)).mean(axis=1)
        beta += 0.05 * 16 / 32 * (error - error.mean())
        raised, past = np.exp((np.minimum(losses if past is None else past, 3) + beta[group]) / 2), losses
        mass, total = mass * np.exp(-16 / 500) + 16, total * np.exp(-16 / 500) + raised.sum()
        assert fas.last_step.weights.numpy() == pytest.approx(raised * mass / total, rel=1e-4)


def test_the_slow_state_resumes_exactly_between_two_updates():
    feed(fas := wrapper(), [3.0, 0.5], steps=45, batch=16, prevalence=(0.2, 0.6))
    (restored := wrapper()).load_state_dict(fas.state_dict())
    assert fas.record.pending.any()
    for one in (fas, restored):
        feed(one, [3.0, 0.5], steps=40, batch=16, prevalence=(0.2, 0.6))
    torch.testing.assert_close(restored.state_dict(), fas.state_dict(), rtol=0, atol=0)


def test_counters_that_a_release_stored_under_other_keys_keep_their_values():
    feed(fas := wrapper(), [3.0, -3.0], steps=45, batch=16)
    fas.samples_absent[0] = 7
    state = nn.ModuleDict({"fas": fas}).state_dict()
    stored = dict(state)
    for old, new in (
        ("fas.waiting", "fas.samples_since_update"),
        ("fas.away", "fas.samples_absent"),
        ("fas.giving_up.in_vain", "fas.giving_up.failing_samples"),
    ):
        stored[old] = stored.pop(new)
        assert stored[old].any()
    (restored := nn.ModuleDict({"fas": wrapper()})).load_state_dict(stored)
    torch.testing.assert_close(restored.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_a_step_dispatches_at_most_60_operations(shape):
    assert operations_per_step(shape) <= 60


@pytest.mark.parametrize("mode", MODES)
def test_a_run_that_is_resumed_in_every_step_equals_an_undisturbed_one(mode):
    undisturbed, resumed = wrapper(2, 50, mode=mode), wrapper(2, 50, mode=mode)
    for _ in range(80):
        batch = torch.randn(16), torch.rand(16).round(), torch.randint(-1, 2, (16,)), torch.randint(50, (16,))
        state, resumed = resumed.state_dict(), wrapper(2, 50, mode=mode)
        resumed.load_state_dict(state)
        assert resumed(*batch) == undisturbed(*batch)
    torch.testing.assert_close(resumed.state_dict(), undisturbed.state_dict(), rtol=0, atol=0)


def test_loading_a_state_forgets_the_steps_since():
    feed(fas := wrapper(), [3.0, 0.5], steps=45, batch=16)
    state = copy.deepcopy(fas.state_dict())
    feed(fas, [-1.0, 0.5], steps=2, batch=16)
    fas.load_state_dict(state)
    torch.testing.assert_close(fas.state_dict(), state, rtol=0, atol=0)


def test_a_step_may_change_its_shape_and_write_over_the_last_ones_tensors():
    fresh, reusing = wrapper(), wrapper()
    for step in range(45):
        logits, y, group = torch.randn(16), torch.rand(16).round(), torch.randint(2, (16,))
        fresh(logits.clone(), y.clone(), group.clone())
        reusing(*(part[:, None] if step % 3 else part for part in (logits, y)), group)
        for tensor in (logits, y, group):
            tensor.zero_()
    torch.testing.assert_close(reusing.state_dict(), fresh.state_dict())


def test_a_sample_that_comes_twice_in_a_batch_stores_its_mean_loss():
    (fas := wrapper(1, 3))(torch.tensor([-1.0, 0.0, 2.0]), torch.ones(3), [0, 0, 0], [2, 0, 2])
    first, second, third = fas.last_step.losses.tolist()
    assert fas.past_loss.tolist() == pytest.approx([second, 0, (first + third) / 2])


def test_weights_average_one():
    feed(fas := wrapper(), [3.0, 0.5], steps=400)
    feed(fas, [3.0, 0.5], steps=1, batch=400)
    assert fas.last_step.weights.mean() == pytest.approx(1, abs=0.05)


@given(
    st.lists(
        st.lists(
            st.tuples(st.floats(-1e4, 1e4), st.integers(0, 1), st.integers(-1, 2), st.integers(0, 9)),
            min_size=1,
            max_size=6,
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(["error", "divergence"]),
    st.sampled_from([0.01, 1.0]),
)
def test_weights_and_gradients_stay_finite_and_bounded(batches, mode, tau):
    fas = wrapper(3, 10, mode=mode, tau=tau)
    for batch in batches:
        logits, y, group, index = zip(*batch, strict=True)
        logits = torch.tensor(logits, requires_grad=True)
        fas(logits, torch.tensor(y), group, index).backward()
        assert logits.grad.isfinite().all()
        assert ((fas.last_step.weights >= 0) & (fas.last_step.weights <= 10)).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_loss_shows_and_leaves_the_state_clean(mode):
    fas = wrapper(2, 2, mode=mode)
    assert fas(torch.tensor([float("nan"), 0]), torch.ones(2), [0, 1], [0, 1]).isnan()
    assert fas(torch.zeros(2), torch.ones(2), [0, 1], [0, 1]).isfinite()


@pytest.mark.parametrize("mode", MODES)
def test_state_survives_state_dict_and_eval_leaves_it_alone(mode):
    fas, restored = wrapper(2, 8, mode=mode), wrapper(2, 8, mode=mode)
    batch = torch.randn(8), torch.rand(8).round(), torch.arange(8) % 2, torch.arange(8)
    feed(fas, [3.0, -1.0], steps=10)
    fas(-batch[0], *batch[1:])
    restored.load_state_dict(fas.state_dict())
    assert fas.eval()(*batch[:2]) == pytest.approx(F.binary_cross_entropy_with_logits(*batch[:2]))
    assert fas.train()(*batch) == restored(*batch)


def test_computes_in_float32_under_autocast():
    logits, y = torch.randn(4).bfloat16(), torch.ones(4)
    with torch.autocast("cpu"):
        loss = wrapper()(logits, y, [0, 1, 0, 1])
    assert loss.dtype == torch.float32
    assert loss == wrapper()(logits.float(), y, [0, 1, 0, 1])


@pytest.mark.parametrize("mode", MODES)
def test_a_step_reads_nothing_back_from_the_device(mode):
    """A tensor on the meta device has no values, so any copy to the host raises."""
    logits = torch.empty(4, device="meta", requires_grad=True)
    loss = wrapper(2, 4, mode=mode)(logits, torch.empty(4, device="meta"), [0, 1, -1, 1], [0, 1, 2, 3])
    assert loss.device.type == "meta"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("make", "shape", "target"),
    [
        (nn.BCEWithLogitsLoss, (4, 1), lambda: torch.rand(4, 1).round()),
        (nn.BCEWithLogitsLoss, (4, 3), lambda: torch.rand(4, 3).round()),
        (nn.CrossEntropyLoss, (4, 5), lambda: torch.randint(5, (4,))),
        (nn.CrossEntropyLoss, (4, 5), lambda: torch.rand(4, 5).softmax(1)),
        (nn.CrossEntropyLoss, (4, 3, 6, 6), lambda: torch.randint(3, (4, 6, 6))),
        (losses.FocalLoss, (4, 2, 6, 6), lambda: torch.rand(4, 2, 6, 6).round()),
        (lambda **k: losses.DiceLoss(sigmoid=True, **k), (4, 1, 6, 6, 6), lambda: torch.rand(4, 1, 6, 6, 6).round()),
        (
            lambda **_: losses.DiceCELoss(to_onehot_y=True, softmax=True),
            (4, 3, 6, 6),
            lambda: torch.randint(3, (4, 1, 6, 6)),
        ),
    ],
)
def test_wraps_any_unreduced_loss(mode, make, shape, target):
    fas, logits, y = (
        FASLossWrapper(make(reduction="none"), 3, mode=mode),
        torch.randn(shape, requires_grad=True),
        target(),
    )
    fas(logits, y, [0, 0, 1, 0]).backward()
    assert logits.grad.isfinite().all()
    alone = [make()(logits[i : i + 1], y[i : i + 1]).item() for i in range(4)]
    assert fas.last_step.losses.tolist() == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: FASLossWrapper(nn.BCEWithLogitsLoss(), 2), "reduction='none'"),
        (lambda x: FASLossWrapper(F.mse_loss, 2)(x, x, [0, 1]), "reduction='none'"),
        (lambda x: FASLossWrapper(losses.DiceLoss(reduction="none", batch=True), 2), "batch=False"),
        (lambda x: wrapper()(x, x, [0, 2]), r"from -1 to 1, as num_groups is 2; got \[2\]"),
        (lambda x: wrapper()(x, x, [0, 0.5]), "whole number"),
        (lambda x: wrapper()(x, x, ["a", "b"]), "add_groups"),
        (lambda x: wrapper()(x, x, [0]), "one code a sample"),
        (lambda x: wrapper()(x, x), "no groups"),
        (lambda x: wrapper(2, 5)(x, x, [0, 1], [0, 5]), "num_samples is 5"),
        (lambda x: wrapper()(x, x, [0, 1], [0, 1]), "num_samples=len"),
        (lambda x: wrapper()(x[:, None], x, [0, 1]), "view_as"),
        (lambda x: wrapper()(x, x, [0, 1], mask=[True]), r"mask has shape \(1,\)"),
        (lambda x: wrapper()(x, x, [0, 1], mask=[0.5, 1]), "mask must be true or 1"),
        (lambda x: wrapper(budget=2), "budget must be from 0 to 1"),
        (lambda x: wrapper(balance="no"), "balance must be True or False"),
        (lambda x: wrapper(offsets="no"), "offsets must be True or False"),
        (lambda x: wrapper(tau=0), "tau must be above 0"),
        (lambda x: wrapper(mode="eror"), "mode must be"),
    ],
)
def test_errors_say_what_to_change(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2))
