"""Phantom label maps for the tests of a prior and of the modules that use one."""

import numpy as np
import torch

from nnunet_mlm.data.phantoms import SHAPE, SPACING, generate_phantom
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.inference.probabilities import TopKProbabilities
from nnunet_mlm.runtime.devices import one_hot

GRID = Grid.create_axis_aligned(SHAPE, SPACING, "SPL")


ORGANS = {"liver": 1, "spleen": 2, "right_kidney": 3, "left_kidney": 4, "tumor": 5}


def generate_labels(seed=9):
    return generate_phantom("CT", np.random.default_rng(seed))[1]


def to_probabilities(labels):
    return TopKProbabilities.from_logits([((), one_hot(torch.from_numpy(labels.copy())[None], 6)[0].log())], GRID)
