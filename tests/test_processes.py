"""Two real processes on gloo."""

import json
import os
import socket
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from conftest import FORKS, config, run_config
from sklearn.metrics import roc_auc_score
from test_training import interrupt
from torch.nn.parallel import DistributedDataParallel

from fas_monai import ESAUCMetric, FASLossWrapper, GroupBalancedSampler
from fas_monai.fairness.losses.baselines import AdversarialLoss, GroupDROLoss

SCORE, Y = torch.tensor([0.1, 0.9, 0.4, 0.3, 0.35]), torch.tensor([0.0, 1, 0, 1, 1])
GROUP = torch.tensor([0, 0, 1, 1, 0])
MODES = [(mode, individual) for mode in ("error", "divergence", "released") for individual in ("loss", "deviation")]


def on_two(work, *arguments):
    """As torchrun starts them, without the wait for two new interpreters."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    workers = [FORKS.Process(target=as_rank, args=(rank, port, work, arguments), daemon=True) for rank in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)
    assert [worker.exitcode for worker in workers] == [0, 0]


def as_rank(rank, port, work, arguments):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    torch.set_num_threads(1)
    work(*arguments)


def gradients(make_loss, rows, several):
    """After four steps of a network without batch norm."""
    torch.manual_seed(0)
    x, network = torch.randn(5, 3), torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    loss = make_loss(torch.nn.BCEWithLogitsLoss(reduction="none"), network[2])
    parameters, forward = (
        [*network.parameters(), *loss.parameters()],
        DistributedDataParallel(network) if several else network,
    )
    optimizer = torch.optim.SGD(parameters, 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        loss.set_batch(GROUP[rows], *[rows] * isinstance(loss, FASLossWrapper))
        loss(forward(x[rows]), Y[rows, None]).backward()
        optimizer.step()
    return loss, torch.cat([parameter.grad.flatten() for parameter in parameters]).tolist()


def long_run(rank, processes):
    """Many updates of the slow state, with missing labels, and a group whose labels are swapped."""
    torch.manual_seed(0)
    fas = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 3, beta_step=1)
    own = torch.arange(100).tensor_split([30] if processes == 2 else [])[rank]
    for _ in range(70):
        group, mask = torch.randint(-1, 3, (100,)), torch.rand(100, 2) < 0.7
        y = (torch.rand(100, 2) < 0.3 + 0.1 * group[:, None]).float()
        logits = (torch.randn(100, 2) + (2 * y - 1) * torch.tensor([2, 1, -1, 1])[group, None]).requires_grad_()
        (fas(logits[own], y[own], group[own], mask=mask[own]) / processes).backward()
    return fas.given_up.tolist(), logits.grad[own].flatten().tolist()


def results(rank, processes):
    found = {"sampler": list(GroupBalancedSampler(GROUP))}
    for size in (5, 1):
        metric = ESAUCMetric()
        for i in range(rank, size, processes):
            metric(SCORE[i : i + 1], Y[i : i + 1], GROUP[i : i + 1])
        found[size] = repr(metric.details())
    uneven = torch.arange(5).tensor_split([2] if processes == 2 else [])[rank]  # The first lacks group 1.
    for mode, individual in MODES:
        options = {"mode": mode, "individual": individual, "beta_step": 2}
        fas, gradient = gradients(lambda loss, _, o=options: FASLossWrapper(loss, 2, 5, **o), uneven, processes > 1)
        found[mode, individual] = fas.last_step.weights.tolist(), gradient
    found["long"] = long_run(rank, processes)
    even = torch.arange(4).chunk(processes)[rank]
    found["dro"] = gradients(lambda loss, _: GroupDROLoss(loss, torch.ones(2).bool(), 0.5), even, processes > 1)[1]
    found["adversarial"] = gradients(lambda *parts: AdversarialLoss(*parts, torch.ones(2), 1), even, processes > 1)[1]
    return found


def save_results(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    torch.save(results(dist.get_rank(), 2), folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:AUC is undefined", "ignore:FAS gave up")
def test_uneven_shards_give_the_figures_weights_and_gradients_of_one_process(tmp_path):
    on_two(save_results, tmp_path)
    first, second, alone = torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), results(0, 1)
    for size in (5, 1):
        assert first[size] == second[size] == alone[size]
    for key in MODES:
        assert first[key][0] + second[key][0] == pytest.approx(alone[key][0], abs=1e-5)
        assert first[key][1] == second[key][1] == pytest.approx(alone[key][1], abs=1e-5)
    assert first["long"][0] == second["long"][0] == alone["long"][0] == [False, False, True]
    assert first["long"][1] + second["long"][1] == pytest.approx(alone["long"][1], abs=1e-6)
    for key in ("dro", "adversarial"):
        assert first[key] == second[key] == pytest.approx(alone[key], abs=1e-5)
    assert len(first["sampler"]) == len(second["sampler"]) == 3
    assert GROUP[first["sampler"] + second["sampler"]].sum() == 3


@pytest.fixture
def odd(tiny, tmp_path):
    """The flags of a run whose every split has an odd number of rows."""
    rows = pd.read_csv(tiny["manifest"], dtype=str)
    rows.drop(rows.groupby("split").head(1).index).to_csv(tmp_path / "m.csv", index=False)
    paths = {"manifest": tmp_path / "m.csv", "dataset_dir": tiny["manifest"].parent, "output_dir": tmp_path / "run"}
    return tiny | paths | {"batch_size": 8, "cache_dir": None}


def train(flags):
    run_config("train+multi_gpu_train", **flags)


def train_one_epoch(flags):
    def stop(*_):
        os._exit(0)

    from fas_monai.training import epochs

    save = epochs.EpochKeeper._save
    epochs.EpochKeeper._save = lambda keeper, trainer: (save(keeper, trainer), keeper.wait())
    epochs.logger.info = stop
    train(flags)


def assert_one_process_scores_the_same(run):
    record, history = json.loads((run / "run.json").read_text()), pd.read_csv(run / "history.csv")
    assert history["epoch"].tolist() == list(range(1, record["settings"]["epochs"] + 1))
    for split, name in (("test", "predictions.csv"), ("val", "val_predictions.csv")):
        run_config("evaluate", output_dir=run, split=split, replicates=20)
        own, alone = pd.read_csv(run / name), pd.read_csv(run.with_name("run_eval") / "predictions.csv")
        assert len(own) == 23 and own["probability"].std() > 0
        assert own["probability"].to_numpy() == pytest.approx(alone["probability"].to_numpy(), abs=1e-4)
    auc = roc_auc_score(own["label"], own["probability"])
    assert history["val_auc"][record["best_epoch"] - 1] == pytest.approx(auc) == record["val_auc"]
    return record


@pytest.mark.slow
def test_the_overlay_runs_under_torchrun(odd):
    files = str([config("fundus_resnet_fas", name) for name in ("train", "multi_gpu_train")])
    typed = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    typed += ["--nproc_per_node", "2", "-m", "monai.bundle", "run", "--config_file", files]
    typed += [f"--{key}={value}" for key, value in (odd | {"device": "cpu", "save_features": True}).items()]
    done = subprocess.run(typed, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Kept epoch") == done.stdout.count("predict the label") == 1
    assert assert_one_process_scores_the_same(odd["output_dir"])["processes"] == 2
    weights = torch.load(odd["output_dir"] / "models" / "model.pt")
    logits = np.load(odd["output_dir"] / "features.npy") @ weights["head.weight"][0].numpy()
    assert pd.read_csv(odd["output_dir"] / "predictions.csv")["probability"].corr(pd.Series(logits), "spearman") > 0.99


@pytest.mark.parametrize(
    "flags", [{"method": "transfer"}, {"method": "adversarial", "frozen": True, "hidden": 4}], ids=str
)
def test_a_run_of_one_process_continues_on_two(flags, odd, monkeypatch):
    interrupt(monkeypatch, **odd | flags)
    on_two(train, odd | flags)
    assert_one_process_scores_the_same(odd["output_dir"])


@pytest.mark.slow
def test_a_run_of_two_processes_continues_on_one_at_its_place_in_the_schedule(odd, monkeypatch):
    flags, rates = odd | {"method": "group_dro", "epochs": 3}, []
    step = torch.optim.AdamW.step

    def recording(optimizer):
        rates.append(optimizer.param_groups[0]["lr"])
        step(optimizer)

    on_two(train_one_epoch, flags)
    monkeypatch.setattr(torch.optim.AdamW, "step", recording)
    run_config("train", **flags)
    assert_one_process_scores_the_same(odd["output_dir"])
    resumed = rates.copy()
    rates.clear()
    run_config("train", overwrite=True, **flags)
    assert resumed == rates[len(rates) // 3 :]
