import numpy as np
import pytest
import torch

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.prior.inputs import PriorInput


def test_patch_probabilities_are_completed_from_the_label_map(device):
    scan = Grid.create_axis_aligned((8, 1, 1), 1.0)
    labels = Volume(torch.tensor([0, 2, 2, 2, 2, 2, 1, 0], dtype=torch.uint8).view(1, 8, 1, 1), scan)
    patch = Volume(torch.tensor([0.5, 0.2, 0.3]).view(3, 1, 1, 1).expand(3, 2, 1, 1), scan.crop(np.s_[4:6, 0:1, 0:1]))
    probability = PriorInput(labels, {0: 2}, patch).sample(0, scan, device)
    assert probability.flatten().tolist() == pytest.approx([0, 1, 1, 1, 0.3, 0.3, 0, 0])
