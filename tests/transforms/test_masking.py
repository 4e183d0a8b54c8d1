import numpy as np
import torch

from nnunet_mlm.transforms.masking import expand_patch_mask, sample_patch_mask


def test_mask_ratio_applies_to_foreground_patches_only():
    cubes = torch.zeros(3, 8, 8, 8)
    cubes[0, :4, :4, :4] = cubes[1, :, :, 4:] = 1
    patch_mask = sample_patch_mask(cubes, 2, 0.75, np.random.default_rng(0))
    assert patch_mask.sum(1).tolist() == [6, 24, 0]
    assert cubes[expand_patch_mask(patch_mask, 2)].all()
