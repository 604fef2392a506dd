"""The examples of docs/recipes.md, as they are printed there."""

import re

import pytest
import torch
from conftest import ROOT
from monai.metrics import compute_dice
from sklearn.metrics import roc_auc_score

from fas_monai import compute_es_auc

PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
SEVERAL_LABELS, SEGMENTATION, LIGHTNING = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def run(*blocks):
    torch.manual_seed(0)
    exec("\n".join(blocks), names := {"__name__": "recipes"})
    return names


def test_several_labels():
    made = run(SEVERAL_LABELS)
    columns = zip(made["y"].T, made["network"](made["x"]).detach().T, made["labelled"].T, strict=True)
    aucs = [roc_auc_score(y[known], score[known]) for y, score, known in columns]
    assert [label["auc"] for label in made["findings"].details()["classes"]] == pytest.approx(aucs)
    assert min(aucs) > 0.95


def test_segmentation():
    made = run(SEVERAL_LABELS, SEGMENTATION)
    images = torch.stack([scan["image"] for scan in made["scans"]])
    dice, metrics = compute_dice(made["network"](images) >= 0, made["masks"]), made["evaluator"].state.metrics
    old, new = dice[::2].mean().item(), dice[1::2].mean().item()
    assert (metrics["dice/mean_old"], metrics["dice/mean_new"]) == pytest.approx((old, new))
    assert metrics["dice"] == pytest.approx((old + new) / 2 / (1 + new - old)) and new > old > 0.8
    assert made["fas"].group_error[1] > made["fas"].group_error[0]


@pytest.mark.filterwarnings("ignore:.*many workers")
def test_lightning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = run(SEVERAL_LABELS, SEGMENTATION, LIGHTNING)
    module, x, logged = made["module"], made["x"][384:], made["trainer"].callback_metrics
    logits, y = module.network(x).detach(), (x[:, :1] > 0).float()
    assert logged["val_es_auc"].item() == pytest.approx(compute_es_auc(logits, y, made["group"][384:]))
    assert logged["val_es_auc"] > 0.9
    assert logged["val_loss"].item() == pytest.approx(torch.nn.BCEWithLogitsLoss()(logits, y).item())
    path = made["trainer"].checkpoint_callback.best_model_path
    restored = made["Classifier"].load_from_checkpoint(path, num_groups=2, num_samples=384)
    torch.testing.assert_close(restored.fas.state_dict(), module.fas.state_dict())
    assert restored.fas.visited.all()
