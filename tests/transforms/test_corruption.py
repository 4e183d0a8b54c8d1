import numpy as np

from nnunet_mlm.transforms.corruption import sample_voxel_mask


def test_only_foreground_patches_are_masked():
    labels = np.zeros((8, 8, 8), int)
    labels[5, 1, 1] = 2
    voxel_mask = sample_voxel_mask(labels, 1.0, 4, np.random.default_rng(0))
    assert voxel_mask.sum() == 64
    assert voxel_mask[4:, :4, :4].all()
