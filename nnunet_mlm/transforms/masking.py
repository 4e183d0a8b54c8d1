"""Patch masking for the masked autoencoder."""

import numpy as np
from torch import Tensor

from nnunet_mlm.networks.masked_autoencoder import patchify, unpatchify
from nnunet_mlm.runtime.devices import to_device

FOREGROUND_THRESHOLD = 0.5


def sample_patch_mask(cubes: Tensor, patch_size: int, mask_ratio: float, rng: np.random.Generator) -> Tensor:
    """Select the foreground patches to mask. Background patches are never masked.

    Args:
        cubes: Foreground probabilities, shape (B, S, S, S). S is a multiple of `patch_size`.
        mask_ratio: Fraction of each sample's foreground patches to mask.

    Returns:
        Boolean tensor of shape (B, (S // patch_size) ** 3), True where a patch is masked.
    """
    is_foreground = (patchify(cubes, patch_size) > FOREGROUND_THRESHOLD).any(-1)
    noise = to_device(rng.random(is_foreground.shape, np.float32), cubes.device)
    ranks = noise.masked_fill(~is_foreground, 2).argsort(1).argsort(1)
    return ranks < (is_foreground.sum(1, keepdim=True) * mask_ratio).round()


def expand_patch_mask(patch_mask: Tensor, patch_size: int) -> Tensor:
    """Convert `patch_mask` (B, patches) to a voxel mask (B, S, S, S)."""
    return unpatchify(patch_mask[..., None].expand(-1, -1, patch_size**3), patch_size)
