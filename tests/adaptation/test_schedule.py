"""A run's length on each device."""

import pytest

from nnunet_mlm.adaptation.schedule import resolve_step_count
from nnunet_mlm.config.loading import load_recipe


@pytest.mark.parametrize(
    ("device_type", "rank_count", "expected"),
    [("cpu", 1, 1200), ("cuda", 1, 2000), ("cuda", 2, 2000), ("cuda", 8, 1000)],
)
def test_a_gpu_takes_more_steps_and_ranks_that_enlarge_the_batch_take_fewer(device_type, rank_count, expected):
    assert resolve_step_count(load_recipe().adaptation, 40, device_type, rank_count=rank_count) == expected
    assert resolve_step_count(load_recipe(adaptation_steps=7).adaptation, 40, device_type, rank_count=rank_count) == 7


@pytest.mark.parametrize(("replay_fraction", "expected"), [(0.4, 2000), (1, 2400)])
def test_replay_adds_steps_up_to_twice_as_many(replay_fraction, expected):
    config = load_recipe().adaptation.model_copy(update={"replay_fraction": replay_fraction})
    assert resolve_step_count(config, 12, "cpu", has_replay=True) == expected
