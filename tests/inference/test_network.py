import pytest
import torch
from torch import nn

from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.runtime.seeding import seed_torch


@pytest.mark.parametrize("norm", [nn.InstanceNorm3d, nn.BatchNorm3d])
def test_batch_splitting_preserves_the_output(norm):
    with seed_torch(0):
        images = torch.randn(2, 1, 4, 4, 4) + torch.tensor([0, 5]).view(2, 1, 1, 1, 1)
    torch.testing.assert_close(SegmentationNetwork(norm(1), [0])(images), norm(1)(images))
