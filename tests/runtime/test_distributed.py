import pytest

from nnunet_mlm.runtime import distributed


@pytest.mark.parametrize(("world_size", "batch_size", "sample_count"), [(1, 4, 4), (2, 4, 4), (3, 4, 6), (4, 2, 4)])
def test_ranks_take_disjoint_consecutive_samples(monkeypatch, world_size, batch_size, sample_count):
    monkeypatch.setattr(distributed, "get_world_size", lambda: world_size)
    indices = []
    for step in range(2):
        for rank in range(world_size):
            monkeypatch.setattr(distributed, "get_rank", lambda rank=rank: rank)
            indices += distributed.get_sample_indices(step, batch_size)
    assert indices == list(range(2 * sample_count))
