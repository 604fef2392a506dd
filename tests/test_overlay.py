"""The overlay, on a bundle in the style of MONAI's model zoo that knows nothing of FAS. Its data are synthetic."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from monai.bundle import create_workflow
from monai.data import DataLoader, Dataset, SmartCacheDataset, list_data_collate
from monai.transforms import SelectItemsd
from sklearn.metrics import roc_auc_score

from fas_monai import FASTrainer, compute_es_auc
from fas_monai.fairness.trainer import _Grouped

OVERLAY = ROOT / "bundles" / "fas_overlay.json"


def part(split, **more):
    load = [
        {"_target_": "LoadImaged", "keys": "image"},
        {"_target_": "ToTensord", "keys": "label"},
    ]
    data = f"$monai.data.load_decathlon_datalist(@dataset_dir + '/datalist.json', False, '{split}')"
    dataset = {"_target_": "CacheDataset", "data": data, "transform": {"_target_": "Compose", "transforms": load}}
    return {"dataset": dataset | {"progress": False}, **more}


STOCK = {
    "bundle_root": ".",
    "dataset_dir": None,
    "network": {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 2},
    "loss": {"_target_": "torch.nn.CrossEntropyLoss"},
    "optimizer": {"_target_": "torch.optim.SGD", "params": "$@network.parameters()", "lr": 0.05},
    "train": part(
        "training",
        dataloader={"_target_": "DataLoader", "dataset": "@train#dataset", "batch_size": 40, "shuffle": True},
        handlers=[{"_target_": "ValidationHandler", "validator": "@validate#evaluator", "interval": 2}],
        trainer={
            "_target_": "SupervisedTrainer",
            "device": "cpu",
            "max_epochs": 4,
            "train_data_loader": "@train#dataloader",
            "network": "@network",
            "optimizer": "@optimizer",
            "loss_function": "@loss",
            "train_handlers": "@train#handlers",
        },
    ),
    "validate": part(
        "validation",
        dataloader={"_target_": "DataLoader", "dataset": "@validate#dataset", "batch_size": 25},
        evaluator={
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": "@validate#dataloader",
            "network": "@network",
            "postprocessing": {"_target_": "AsDiscreted", "keys": "pred", "argmax": True},
            "key_val_metric": {
                "val_accuracy": {
                    "_target_": "ignite.metrics.Average",
                    "output_transform": "$lambda rows: sum(float(r['pred'] == r['label']) for r in rows) / len(rows)",
                }
            },
            "val_handlers": [{"_target_": "MetricsSaver", "save_dir": "@dataset_dir"}],
        },
    ),
    "initialize": ["$monai.utils.set_determinism(seed=0)"],
    "run": ["$@train#trainer.run()"],
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """The old have most of the disease, and the second feature shows only the age."""
    root, rng = tmp_path_factory.mktemp("stock"), np.random.default_rng(0)
    old = np.arange(180) % 2
    label = (rng.random(180) < 0.15 + 0.7 * old) * 1
    x = np.c_[label + rng.normal(size=180), 2 * old - 1].astype("f")
    items = [{"image": f"{i}.npy", "label": int(label[i]), "age": int(30 + 40 * old[i])} for i in range(180)]
    for item, row in zip(items, x, strict=True):
        np.save(root / item["image"], row)
    (root / "datalist.json").write_text(json.dumps({"training": items[:120], "validation": items[120:]}))
    (root / "train.json").write_text(json.dumps(STOCK))
    return root, torch.tensor(x[120:]), label[120:], old[120:]


def train(root, *overlays, **flags):
    files = [str(path) for path in (root / "train.json", *overlays)]
    workflow = create_workflow(config_file=files, dataset_dir=str(root), **flags)
    workflow.run()
    return workflow.parser.get_parsed_content


def age_effect(parts):
    return parts("network").weight[:, 1].diff().item()


def test_the_overlay_adds_fas_and_es_auc(bundle):
    root, x, label, old = bundle
    flags = {"optimizer#lr": 0.5}
    plain, fas = train(root, **flags), train(root, OVERLAY, fas_attribute="age:50", **flags)
    assert age_effect(plain) > 0.8 and abs(age_effect(fas)) < age_effect(plain) / 2
    assert fas("train#trainer").loss_function.visited.all() and fas("loss").reduction == "mean"
    assert fas("train#trainer").state.metrics["fas_share_under 50"] == pytest.approx(0.5, abs=0.1)
    saved, score = pd.read_csv(root / "metrics.csv", header=None, index_col=0)[1], fas("network")(x).detach().diff()
    assert saved["val_es_auc"] == pytest.approx(compute_es_auc(score, label, old))
    assert saved["val_es_auc/auc_50 and over"] == pytest.approx(roc_auc_score(label[old == 1], score[old == 1]))
    assert fas("validate#evaluator").state.key_metric_name == "val_accuracy"


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_without_its_weights_it_trains_the_bundles_own_model(reduction, bundle):
    flags, neutral = {"loss#reduction": reduction}, {"budget": 0, "balance": False}
    plain, fas = train(bundle[0], **flags), train(bundle[0], OVERLAY, fas_attribute="age", fas_options=neutral, **flags)
    torch.testing.assert_close(fas("network").weight, plain("network").weight)


def test_the_optimiser_gets_the_parameter_of_the_released_mode(bundle):
    parts = train(bundle[0], OVERLAY, fas_attribute="age", fas_options={"mode": "released"})
    assert parts("train#trainer").loss_function.beta.any()


def test_a_data_set_that_changes_its_order_is_refused():
    loader = DataLoader(SmartCacheDataset([{"sex": "F"}] * 4, cache_num=2, progress=False))
    network = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="SmartCacheDataset"):
        FASTrainer("cpu", 1, loader, network, None, torch.nn.MSELoss(), attribute="sex")


def test_the_guide_shows_the_shipped_overlay():
    assert OVERLAY.read_text() in (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_a_key_that_the_transforms_drop_stays_out():
    items = [{"image": 0.0, "sex": sex} for sex in ("F", "NA", "M")]
    dataset = _Grouped(Dataset(items, SelectItemsd("image")), "sex")
    assert list_data_collate(list(map(dataset.__getitem__, range(3))))["fas_group"].tolist() == [0, -1, 1]
