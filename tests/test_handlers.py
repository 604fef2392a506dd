import numpy as np
import pandas as pd
import pytest
import torch
from ignite.engine import Engine, create_supervised_evaluator
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import MetricsSaver
from monai.transforms import AsDiscreted
from sklearn.metrics import roc_auc_score

from fas_monai import ESAUC, EquityScaled, FASHandler, FASLossWrapper, add_groups, compute_es_auc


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


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ("age:50", ["under 50", "50 and over", None, "50 and over"]),
        (
            "race+sex",
            ["a \N{MULTIPLICATION SIGN} F", "b \N{MULTIPLICATION SIGN} M", "a \N{MULTIPLICATION SIGN} M", None],
        ),
        (["sex", "age:80"], ["F \N{MULTIPLICATION SIGN} under 80", "M \N{MULTIPLICATION SIGN} under 80", None, None]),
    ],
)
def test_bands_and_crosses_are_groups_too(attribute, expected):
    people = zip([49.5, 50, None, 71], "abab", ["F", "M", "M", np.nan], strict=True)
    rows = [{"age": age if age is None else float(age), "race": race, "sex": sex} for age, race, sex in people]
    items, names = add_groups(rows, attribute)
    assert [names[item["group"]] if item["group"] >= 0 else None for item in items] == expected
    assert add_groups(rows[1:2], attribute, names=names)[0][0]["group"] == items[1]["group"]
    used = [key for key in rows[0] if key in str(attribute)]
    assert len(next(iter(DataLoader([{key: item[key] for key in used} for item in items], batch_size=4)))) == len(used)


def test_an_attribute_that_cannot_be_read_is_named():
    with pytest.raises(ValueError, match="old"):
        add_groups([{"age": 3}, {"age": "old"}], "age:50")
    with pytest.raises(ValueError, match="race"):
        add_groups([{"age": 3}], "age:50+race")


def test_the_handler_takes_a_mask_and_reports_each_groups_share():
    fas = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 2, budget=0, balance=False)
    logits, mask = torch.randn(2, 3), torch.tensor([[1, 1, 1], [0, 1, 0]]).bool()
    engine = Engine(lambda *_: fas(logits, torch.ones(2, 3)))
    FASHandler(fas, mask_key="labelled").attach(engine)
    metrics = engine.run([{"group": [0, 1], "labelled": mask}]).metrics
    assert metrics["fas_unweighted_loss"] == pytest.approx(-logits[mask].sigmoid().log().mean().item())
    assert (metrics["fas_share_0"], metrics["fas_share_1"]) == pytest.approx((0.75, 0.25))


def test_monais_saver_writes_the_metrics_and_their_details(tmp_path):
    torch.manual_seed(0)
    y, group = torch.arange(60) % 3, torch.arange(60) // 20 - 1
    logits = torch.eye(3)[y] + torch.randn(60, 3)
    items = [{"image": logits[i], "label": y[i], "group": group[i], "name": f"{i}.png"} for i in range(60)]
    right = EquityScaled(lambda p, y: p.argmax(1) == y, higher_is_better=True)
    metrics = {"es": ESAUC(group_names=["F", "M"]), "right": right}

    def files(batch):
        return [{"filename_or_obj": item["name"]} for item in batch]

    saver = MetricsSaver(tmp_path, "*", "*", files, summary_ops="*")
    loader = DataLoader(items, batch_size=7)
    engine = SupervisedEvaluator("cpu", loader, torch.nn.Identity(), key_val_metric=metrics, val_handlers=[saver])
    engine.run()
    saved, scores = pd.read_csv(tmp_path / "metrics.csv", header=None, index_col=0)[1], logits.softmax(1)
    assert saved["es"] == pytest.approx(compute_es_auc(scores, y, group))
    assert saved["es/auc_M"] == pytest.approx(roc_auc_score(y[40:], scores[40:], multi_class="ovr"))
    of_classes = [compute_es_auc(scores[:, c], y == c, group) for c in range(3)]
    assert pd.read_csv(tmp_path / "es_summary.csv")["mean"][:3].tolist() == pytest.approx(of_classes, abs=1e-4)
    assert [own["es_auc"] for own in engine.state.metric_details["es"]["classes"]] == pytest.approx(of_classes)
    rows = pd.read_csv(tmp_path / "right_raw.csv", index_col="filename")["mean"]
    assert rows.to_dict() == {f"{i}.png": int(logits[i].argmax() == y[i]) for i in range(60)}


def test_scores_are_taken_before_postprocessing_only_on_request(items):
    def evaluate(**options):
        decide = AsDiscreted("pred", threshold=0)
        metrics = {"es": ESAUC(**options)}
        engine = SupervisedEvaluator("cpu", loader, network, postprocessing=decide, key_val_metric=metrics)
        engine.run()
        return engine.state.metrics["es"]

    network, loader = parts()[0], DataLoader(items, batch_size=96)
    batch = next(iter(loader))
    assert evaluate(raw=True) == compute_es_auc(network(batch["image"]), batch["label"], batch["group"])
    with pytest.raises(ValueError, match="hard decisions"):
        evaluate()
