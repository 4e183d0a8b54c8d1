"""Random numbers that depend only on the seed and the step."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def create_step_rng(seed: int, step: int, rank: int = 0) -> np.random.Generator:
    """Create a training step's only random generator, so that a resumed run reproduces an uninterrupted one."""
    return np.random.default_rng([seed, step, rank])


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed weight initialization and dropout, and restore the caller's random state on exit."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        torch.manual_seed(seed)
        yield
