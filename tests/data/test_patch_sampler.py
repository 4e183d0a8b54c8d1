import numpy as np
import pytest

from nnunet_mlm.config.schema import AugmentationConfig
from nnunet_mlm.data.patch_sampler import PatchSampler
from nnunet_mlm.geometry.grid import Grid


@pytest.mark.parametrize("slice_count", [7, 12])
def test_a_patch_of_thick_slices_lies_on_the_scans_slices(slice_count):
    sampler = PatchSampler(Grid.create_axis_aligned((8, 64, 64), (10, 2, 2), "SPL"), "SPL", (0, 1, 2))
    scan, rng = Grid.create_axis_aligned((90, 90, slice_count), (2, 2, 10), "RAI"), np.random.default_rng(0)
    for _ in range(10):
        patch = sampler.sample_grid(scan, [], AugmentationConfig(), rng)
        slices = scan.to_indices(patch.to_millimeters([(0, 0, 0), (1, 63, 0), (7, 5, 63)]))[:, 2]
        assert slices == pytest.approx(slices.round())
        assert np.abs(slices - slices[0]).tolist() == pytest.approx([0, 1, 7])
