from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fas_monai import GroupBalancedSampler, GroupStratifiedBatchSampler

GROUPS = np.array(["common"] * 90 + ["rare"] * 7)


def test_one_rare_group_on_two_processes_for_two_epochs():
    samplers = [GroupBalancedSampler(GROUPS, num_replicas=2, rank=rank) for rank in (0, 1)]
    epochs = [[list(sampler) for sampler in samplers] for _ in range(2)]
    for first, second in epochs:
        assert len(first) == len(second) == len(samplers[0])
        assert Counter(GROUPS[first + second]) == {"common": 90, "rare": 90}
        assert set(first + second) == set(range(97))
    assert epochs[0][0] != epochs[1][0]


def test_balances_group_and_label_and_leaves_unknown_rows_alone():
    groups, labels = np.array([0] * 8 + [1] * 3 + [-1] * 2), np.array([0] * 6 + [1] * 2 + [0, 0, 1] + [0, 0])
    drawn = list(GroupBalancedSampler(groups, labels))
    assert Counter(zip(groups[drawn], labels[drawn], strict=True)) == {
        (0, 0): 6,
        (0, 1): 6,
        (1, 0): 6,
        (1, 1): 6,
        (-1, 0): 2,
    }


def test_the_seed_and_the_epoch_fix_the_order():
    for make in (
        lambda **k: GroupBalancedSampler(GROUPS, **k),
        lambda **k: GroupStratifiedBatchSampler(GROUPS, 8, **k),
    ):
        sampler, resumed = make(seed=1), make(seed=1)
        first, second = list(sampler), list(sampler)
        resumed.set_epoch(1)
        assert list(resumed) == second != first
        assert list(make(seed=2)) != first


def test_batches_keep_the_proportions():
    groups = np.array([0] * 60 + [1] * 20)
    assert {groups[batch].sum() for batch in GroupStratifiedBatchSampler(groups, 8)} == {2}


@given(st.lists(st.integers(-1, 3), min_size=1, max_size=60), st.integers(1, 9), st.integers(1, 3))
def test_processes_take_equal_steps_and_cover_every_sample(groups, batch_size, processes):
    samplers = [
        GroupStratifiedBatchSampler(groups, batch_size, num_replicas=processes, rank=r) for r in range(processes)
    ]
    shards = [list(sampler) for sampler in samplers]
    assert {len(shard) for shard in shards} == {len(samplers[0])}
    drawn = [index for shard in shards for batch in shard for index in batch]
    assert set(drawn) == set(range(len(groups)))
    assert len(drawn) < len(groups) + processes


@pytest.mark.parametrize("form", [np.array, torch.tensor, pd.DataFrame, list, lambda rows: list(torch.tensor(rows))])
def test_a_multi_label_sample_is_balanced_by_its_rarest_label(form):
    rows = [[0, 0]] * 8 + [[1, 0]] * 3 + [[1, np.nan]] + [[1, 1], [0, 1]]
    kinds = np.array(["none"] * 8 + ["common"] * 4 + ["rare"] * 2)
    assert Counter(kinds[list(GroupBalancedSampler([0] * 14, form(rows)))]) == {"none": 8, "common": 8, "rare": 8}
    for batch in GroupStratifiedBatchSampler([0] * 14, 7, form(rows)):
        assert Counter(kinds[batch]) == {"none": 4, "common": 2, "rare": 1}
