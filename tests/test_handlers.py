import numpy as np
import pytest
import torch
from ignite.engine import Engine, create_supervised_evaluator
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer

from fas_monai import ESAUC, FASHandler, FASLossWrapper, add_groups, compute_es_auc


@pytest.fixture
def items():
    rng = np.random.default_rng(0)
    labels, sexes = rng.integers(2, size=(96, 1)).astype("f"), ["F", "m", "M ", None] * 24
    rows = [
        {"image": rng.normal(y, size=3).astype("f"), "label": y, "sex": sex}
        for y, sex in zip(labels, sexes, strict=True)
    ]
    return add_groups(rows, "sex")[0]


def parts():
    torch.manual_seed(0)
    network = torch.nn.Linear(3, 1)
    loss = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 2, 96)
    return network, torch.optim.SGD(network.parameters(), 0.1), loss


@pytest.mark.parametrize("decollate", [True, False])
def test_a_stock_trainer_equals_a_plain_loop(items, decollate, caplog):
    loader = DataLoader(Dataset(items), batch_size=8)
    network, optimizer, fas = parts()
    handlers = [FASHandler(fas, group_names=["F", "M"])]
    trainer = SupervisedTrainer("cpu", 2, loader, network, optimizer, fas, train_handlers=handlers, decollate=decollate)
    trainer.run()

    expected, optimizer, fas = parts()
    unweighted = []
    for batch in [*loader, *loader]:
        optimizer.zero_grad()
        logits = expected(batch["image"])
        fas(logits, batch["label"], batch["group"], batch["index"]).backward()
        unweighted.append(torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["label"]).item())
        optimizer.step()
    assert torch.equal(network.weight, expected.weight)
    assert trainer.state.metrics["fas_unweighted_loss"] == pytest.approx(np.mean(unweighted[12:]))
    assert trainer.state.metrics["fas_error_M"] == fas.group_error[1]
    assert "unweighted loss" in caplog.text
    assert "group F: weight" in caplog.text
    with pytest.raises(ValueError, match="no groups"):
        trainer.loss_function(logits, batch["label"])


def test_a_plain_engine_with_tuples():
    network, _, fas = parts()
    engine = Engine(lambda _, batch: fas(network(batch[0]), batch[1]))
    FASHandler(fas, group_key=2, index_key=3).attach(engine)
    engine.run([(torch.randn(2, 3), torch.ones(2, 1), torch.tensor([0, 1]), torch.tensor([7, 9]))])
    assert fas.visited.nonzero().flatten().tolist() == [7, 9]
    assert engine.state.metrics["fas_weight_0"] + engine.state.metrics["fas_weight_1"] == pytest.approx(2)


def test_a_batch_without_groups_names_its_keys():
    engine = Engine(lambda *_: None)
    FASHandler(parts()[2]).attach(engine)
    with pytest.raises(ValueError, match=r"no 'group'.*\['image'\].*add_groups"):
        engine.run([{"image": 0}])


@pytest.mark.parametrize("kind", ["decollated", "batched", "ignite"])
def test_the_key_metric_equals_the_function(items, kind):
    network, loader = parts()[0], DataLoader(Dataset(items), batch_size=7)
    metrics = {"es": ESAUC(group_key="sex")}
    if kind == "ignite":
        engine = create_supervised_evaluator(network, metrics, prepare_batch=lambda b, **_: (b["image"], b["label"]))
        engine.run(loader)
    else:
        engine = SupervisedEvaluator("cpu", loader, network, key_val_metric=metrics, decollate=kind == "decollated")
        engine.run()
    everything = next(iter(DataLoader(Dataset(items), batch_size=96)))
    assert engine.state.metrics["es"] == compute_es_auc(
        network(everything["image"]), everything["label"], everything["group"]
    )
    assert engine.state.metric_details["es"]["unknown"]["n"] == 24


def test_a_second_list_gets_the_same_codes():
    assert add_groups([{"sex": "m"}], "sex", names=["F", "M"])[0][0]["group"] == 1
    with pytest.raises(ValueError, match="'X'"):
        add_groups([{"sex": "X"}], "sex", names=["F", "M"])
