import torch

from nnunet_mlm.runtime.seeding import create_step_rng, seed_torch


def test_the_step_generator_depends_on_seed_step_and_rank():
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]
    values = [create_step_rng(*key).random() for key in keys]
    assert len(set(values)) == len(keys)
    assert values == [create_step_rng(*key).random() for key in keys]


def test_seed_torch_is_reproducible_and_restores_the_random_state():
    state = torch.get_rng_state()
    with seed_torch(1):
        expected = torch.rand(4)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    with seed_torch(1):
        assert torch.equal(torch.rand(4), expected)
