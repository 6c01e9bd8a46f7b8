import numpy as np
import pytest
import torch
from scipy import stats

from diffusion.data import from_arrays
from diffusion.data.stream import TrainingStream, shuffled

SPLIT = from_arrays(np.arange(23)[:, None], 64, val=np.array([[40], [41]])).splits["train"]


@pytest.mark.parametrize("size", [1, 2, 17, 256, 257, 5000])
def test_shuffle_is_a_permutation(size):
    assert sorted(shuffled(np.arange(size), size, key=3)) == list(range(size))


def test_shuffle_is_uniform_and_handles_any_size():
    pairs = np.array([shuffled(np.array([0, 1]), 6, key) for key in range(900)])
    counts = np.bincount(pairs[:, 0] * 6 + pairs[:, 1], minlength=36).reshape(6, 6)
    assert stats.chisquare(counts[~np.eye(6, dtype=bool)]).pvalue > 0.001
    assert stats.kstest(shuffled(np.arange(2000), 10**12, 0) / 10**12, "uniform").pvalue > 0.001


def test_each_pass_sees_every_example_once_in_a_new_order():
    seen = torch.cat([TrainingStream(SPLIT, 0, 8)[step][0][0].x[:, 0] for step in range(6)]).tolist()
    assert sorted(seen[:23]) == sorted(seen[23:46]) == list(range(23))
    assert seen[:23] != seen[23:46]


def test_ranks_and_micro_batches_share_one_stratified_global_batch():
    ((whole, draws),) = TrainingStream(SPLIT, 1, 10)[4]
    parts = [part for rank in range(3) for part in TrainingStream(SPLIT, 1, 10, 2, rank, 3)[4]]
    assert torch.cat([batch.x for batch, _ in parts]).equal(whole.x)
    assert torch.cat([part.normal(3) for _, part in parts]).equal(draws.normal(3))
    assert len(draws.normal(3).unique()) == 30
    assert sorted((draws.quantile * 10).long().tolist()) == list(range(10))
    assert not TrainingStream(SPLIT, 2, 10)[4][0][1].quantile.equal(draws.quantile)
