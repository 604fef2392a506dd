"""The examples of docs/api.md, as they are printed there."""

from types import SimpleNamespace

import pytest
import torch
from monai.metrics import compute_dice
from sklearn.metrics import roc_auc_score

import fas_monai


@pytest.fixture(scope="module")
def made(reader):
    """The page's variables after its last example."""
    terminal = reader.after("api.md")
    return SimpleNamespace(**terminal.variables, folder=terminal.folder)


def auc(network, made, rows=slice(None)):
    return roc_auc_score(made.y[rows], network(made.x[rows]).detach())


def test_the_examples_use_every_public_name(made):
    assert set(fas_monai.__all__) - set(vars(made)) == {"InputError"}


def test_the_trainers_learn_and_the_metrics_agree_with_scikit_learn(made):
    overall = auc(made.network, made)
    expected = overall / (1 + sum(abs(overall - auc(made.network, made, made.group == code)) for code in (0, 1)))
    assert [made.evaluator.state.metrics["es_auc"], made.metric.aggregate()] == pytest.approx([expected] * 2)
    assert min(overall, auc(made.other, made)) > 0.95


def test_segmentation(made):
    images = torch.stack([scan["image"] for scan in made.scans])
    dice, metrics = compute_dice(made.segmenter(images) >= 0, made.masks), made.scorer.state.metrics
    old, new = dice[::2].mean().item(), dice[1::2].mean().item()
    assert (metrics["dice/mean_old"], metrics["dice/mean_new"]) == pytest.approx((old, new))
    assert metrics["dice"] == pytest.approx((old + new) / 2 / (1 + new - old)) and new > old > 0.8
    assert made.loss.group_error[1] > made.loss.group_error[0]


def test_lightning_stores_the_state_of_fas_and_validates_without_weights(made):
    module, logits = made.module, made.module.network(made.x).detach()
    assert auc(module.network, made) > 0.95
    unweighted = torch.nn.BCEWithLogitsLoss()(logits, made.y).item()
    assert made.trainer.callback_metrics["val_loss"].item() == pytest.approx(unweighted, rel=1e-4)
    restored = made.Classifier.load_from_checkpoint(made.trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(restored.fas.state_dict(), module.fas.state_dict())
    assert restored.fas.visited.all()


def test_the_audit_and_the_comparison_are_saved(made):
    assert all((made.folder / name / "report.html").exists() for name in ("audit", "comparison"))
