"""Two real processes on gloo."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from fas_monai import ESAUCMetric, FASLossWrapper, GroupBalancedSampler

SCORE, Y, GROUP = (
    torch.tensor([0.1, 0.9, 0.4, 0.3, 0.35]),
    torch.tensor([0.0, 1, 0, 1, 1]),
    torch.tensor([0, 0, 1, 1, 1]),
)


def results(rank, processes):
    found = {"sampler": list(GroupBalancedSampler(GROUP))}
    for size in (5, 1):
        metric = ESAUCMetric()
        for i in range(rank, size, processes):
            metric(SCORE[i : i + 1], Y[i : i + 1], GROUP[i : i + 1])
        found[size] = repr(metric.details())
    rows = torch.arange(5).tensor_split([2] if processes == 2 else [])[rank]
    for mode in ("error", "divergence"):
        fas = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 2, 5, mode=mode)
        for step in range(4):
            fas(SCORE[rows] * step, Y[rows], GROUP[rows], rows)
        found[mode] = fas.last_step.weights.tolist()
    return found


def worker(rank, folder):
    dist.init_process_group("gloo", (folder / "meet").as_uri(), timedelta(seconds=60), world_size=2, rank=rank)
    torch.save(results(rank, 2), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:AUC is undefined")
def test_uneven_shards_give_the_figures_of_one_process(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    first, second, alone = torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), results(0, 1)
    for size in (5, 1):
        assert first[size] == second[size] == alone[size]
    for mode in ("error", "divergence"):
        assert first[mode] + second[mode] == pytest.approx(alone[mode], abs=1e-5)
    assert len(first["sampler"]) == len(second["sampler"]) == 3
    assert GROUP[first["sampler"] + second["sampler"]].sum() == 3
