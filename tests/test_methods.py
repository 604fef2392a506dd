import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import config, run_config, slow
from hypothesis import given
from hypothesis import strategies as st
from ignite.engine import Events
from monai.bundle import create_workflow
from test_training import interrupt
from torch import nn

from fas_monai import InputError
from fas_monai.fairness.losses.baselines import AdversarialLoss, GroupDROLoss
from fas_monai.fairness.losses.giving_up import GivingUp
from fas_monai.networks import Classifier, Design, GroupClassifier
from fas_monai.tables.splits import share_of_patients

BCE = nn.BCEWithLogitsLoss(reduction="none")


def scores(path):
    return pd.read_csv(path).set_index("image")["probability"]


def test_group_dro_weights_groups_by_their_exponentiated_losses():
    loss, group = GroupDROLoss(BCE, torch.tensor([True, False, True]), 0.1), torch.tensor([0, 0, 2, 2])
    q, rng = np.ones(2) / 2, np.random.default_rng(0)
    for _ in range(5):
        logits = torch.tensor(rng.normal(size=(4, 1)) + np.array([[1], [1], [-1], [-1]]), dtype=torch.float32)
        means = BCE(logits, torch.ones(4, 1)).reshape(2, 2).mean(dim=1).numpy()
        q = q * np.exp(0.1 * means) / (q * np.exp(0.1 * means)).sum()
        loss.set_batch(group)
        assert loss(logits, torch.ones(4, 1)).item() == pytest.approx(q @ means, rel=1e-5)
    with pytest.raises(ValueError, match="no groups"):
        loss(logits, torch.ones(4, 1))


def test_the_adversarys_gradient_is_reversed_into_the_features():
    torch.manual_seed(0)
    head, features = nn.Linear(5, 1), torch.randn(6, 5, requires_grad=True)
    labels, group = torch.ones(6, 1), torch.tensor([0, 0, 0, 1, 1, -1])
    loss = AdversarialLoss(BCE, head, torch.tensor([10, 10]), weight=0.5)
    loss.set_batch(group)
    loss(head(features), labels).backward()
    (task,) = torch.autograd.grad(BCE(head(features), labels).mean(), features)
    guess = nn.functional.cross_entropy(loss.adversary(features[:5]), group[:5], reduction="sum") / 6
    against, own = torch.autograd.grad(guess, [features, loss.adversary[0].weight])
    torch.testing.assert_close(features.grad, task - 0.5 * against)
    torch.testing.assert_close(loss.adversary[0].weight.grad, own)


def test_transfer_trains_each_copy_on_its_own_group_alone():
    network = GroupClassifier(Classifier("", 2, design=Design(frozen=True), width=3), 2)
    network.branch()
    for group in ([1, -1], [-1, -1]):
        network(torch.randn(2, 3), torch.tensor(group)).sum().backward()
    assert network.copies[1].head.weight.grad.any()
    assert network.copies[0].head.weight.grad is None and network.everyone.head.weight.grad is None


@pytest.mark.parametrize(
    ("method", "frozen"),
    [
        *[("adversarial", True), ("transfer", False), ("group_dro", True)],
        *[slow("adversarial", False), slow("transfer", True), slow("group_dro", False)],
    ],
)
def test_a_baseline_resumes_exactly_and_scores_again(method, frozen, quick, tmp_path, monkeypatch):
    flags = quick | {"method": method, "frozen": frozen, "hidden": 8 * frozen, "report": False, "batch_size": 36}
    run_config("train", output_dir=tmp_path / "whole", **flags)
    interrupt(monkeypatch, output_dir=tmp_path / "run", **flags)
    run_config("train", output_dir=tmp_path / "run", **flags)
    expected = scores(tmp_path / "whole" / "predictions.csv")
    assert scores(tmp_path / "run" / "predictions.csv").equals(expected) and expected.std() > 0
    run_config("inference", output_dir=tmp_path / "run", manifest=quick["manifest"], predictions=tmp_path / "s.csv")
    assert scores(tmp_path / "s.csv")[expected.index].to_numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("method", "backbone"), [slow("adversarial", "resnet18"), ("transfer", "resnet10t")])
def test_a_baseline_trains_on_volumes(method, backbone, volumes, tmp_path):
    flags = {"manifest": volumes, "attribute": "group", "image_size": 32, "epochs": 2, "pretrained": False}
    run_config("train", "oct_resnet_fas", output_dir=tmp_path, method=method, backbone=backbone, report=False, **flags)
    assert scores(tmp_path / "predictions.csv").nunique() == 8


def test_the_balance_alone_keeps_each_groups_share_and_fas_says_what_it_did(tiny, tmp_path, monkeypatch):
    rows = pd.read_csv(tiny["manifest"], dtype=str)
    rare = rows.query("split == 'train' and group == 'minority' and label == '1'").index[4:]
    rows.drop(rare).to_csv(tmp_path / "m.csv", index=False)
    flags = tiny | {"manifest": tmp_path / "m.csv", "dataset_dir": tiny["manifest"].parent, "epochs": 3}
    monkeypatch.setattr(GivingUp, "update", lambda self, *_: self.groups[1:].fill_(True).any())
    records = {}
    for method in ("plain", "balance", "fas"):
        with pytest.warns(UserWarning, match="gave up on group minority") if method == "fas" else nullcontext():
            run_config("train", output_dir=tmp_path / method, method=method, **flags)
        records[method] = json.loads((tmp_path / method / "run.json").read_text())
    assert not np.allclose(*(scores(tmp_path / method / "predictions.csv") for method in ("plain", "balance")))
    shares = pd.read_csv(tmp_path / "balance" / "history.csv").iloc[-1][["fas_share_majority", "fas_share_minority"]]
    assert shares.tolist() == pytest.approx([36 / 58, 22 / 58], abs=0.04)
    assert records["plain"]["notes"] == records["balance"]["cautions"] == []
    assert "(with 37.9% of the training images)" in records["fas"]["notes"][0]
    assert "gave up on minority" in records["fas"]["cautions"][0]


@pytest.fixture
def watched(tiny, tmp_path):
    """Trains on 36 images of the majority and 12 of the minority. Gives the trainer, and the groups that it drew."""
    rows = pd.read_csv(tiny["manifest"], dtype=str)
    minority = rows.query("split == 'train' and group == 'minority'").index
    rows.drop(minority.difference(minority[::3])).to_csv(tmp_path / "m.csv", index=False)
    paths = {"manifest": tmp_path / "m.csv", "dataset_dir": tiny["manifest"].parent, "output_dir": tmp_path / "run"}
    fixed = tiny | paths | {"cache_dir": tmp_path / "cache", "overwrite": True, "frozen": True, "hidden": 8}

    def train(**flags):
        flags = fixed | {"batch_size": 12, "device": "cpu"} | flags
        workflow = create_workflow(config_file=config("fundus_resnet_fas", "train"), **flags)
        trainer, drawn = workflow.parser.get_parsed_content("train#trainer"), []
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: drawn.extend(trainer.state.batch["group"].tolist()))
        workflow.run()
        return trainer, np.bincount(drawn).tolist()

    return train


def same_weights(a, b):
    return torch.allclose(a.network.hidden[0].weight, b.network.hidden[0].weight, atol=1e-6)


def test_oversampling_draws_the_small_group_as_often_as_the_large(watched):
    assert watched(method="plain")[1] == [2 * 36, 2 * 12] and watched(method="oversample")[1] == [2 * 36, 2 * 36]


def test_group_dro_is_oversampling_until_its_weights_move(watched):
    oversampled, still, moved = (
        watched(method=name, dro_step=step)[0]
        for name, step in [("oversample", 1), ("group_dro", 0), ("group_dro", 50)]
    )
    assert same_weights(still, oversampled) and not same_weights(moved, oversampled)
    assert moved.loss_function.log_weight.min() < -0.1


def test_the_adversary_learns_the_group_and_a_weight_makes_the_features_hide_it(watched):
    flags = {"epochs": 30, "learning_rate": 0.03, "batch_size": 24}
    plain, _ = watched(method="plain", **flags)
    losses = {}
    for weight in (0, 3):
        trainer, _ = watched(method="adversarial", adversary_weight=weight, **flags)
        losses[weight] = trainer.state.metrics["train_loss"]
        assert same_weights(trainer, plain) == (weight == 0)
    # An adversary that only guesses adds ln 2 to the loss.
    assert losses[0] - plain.state.metrics["train_loss"] < np.log(2) - 0.2 and losses[3] > losses[0] + 0.2


def test_transfer_asks_for_the_group_and_gives_a_stranger_the_global_model(quick, pictures, tmp_path):
    run = tmp_path / "run"
    run_config("train", output_dir=run, **quick | {"method": "transfer", "frozen": True, "report": False, "epochs": 3})
    assert json.loads((run / "run.json").read_text())["best_epoch"] == 3
    with pytest.raises(InputError, match="needs each image's group"):
        run_config("inference", output_dir=run, dataset_dir=pictures.parent)
    groups = [" MINORITY", "minority", "majority", "", "other"]
    pd.DataFrame({"image": "synthetic_0000.npy", "group": groups}).to_csv(tmp_path / "m.csv", index=False)
    run_config("inference", output_dir=run, manifest=tmp_path / "m.csv", dataset_dir=pictures.parent)
    got = scores(tmp_path / "run_inference.csv").to_numpy()
    assert got[[0, 3]] == pytest.approx(got[[1, 4]], abs=1e-6) and np.diff(np.sort(got[1:4])).min() > 1e-5
    run_config("evaluate", output_dir=run, replicates=50)
    assert scores(tmp_path / "run_eval" / "predictions.csv").to_numpy() == pytest.approx(
        scores(run / "predictions.csv"), abs=1e-4
    )


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1), st.floats(0.01, 1), st.floats(0.01, 1))
def test_a_share_keeps_whole_patients_and_holds_every_smaller_one(rows, a, b):
    patients, labels = np.array(rows, int).T
    small, large = (share_of_patients(patients.astype(str), labels, share, 0) for share in sorted((a, b)))
    assert large[small].all() and not set(patients[small]) & set(patients[~small])
    assert labels[small].max() == labels.max()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"method": "adversarial", "frozen": True}, "--hidden"),
        ({"method": "transfer", "epochs": 1}, "2 --epochs"),
        ({"fraction_group": "nobody", "train_fraction": 0.5}, "The groups are majority, minority"),
    ],
    ids=str,
)
def test_settings_that_a_method_cannot_use_are_refused(flags, message, quick, tmp_path):
    with pytest.raises(InputError, match=message):
        run_config("train", output_dir=tmp_path, **quick | flags)
