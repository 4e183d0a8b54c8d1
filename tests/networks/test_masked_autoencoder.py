import numpy as np
import pytest
import torch
from torch import nn

from nnunet_mlm.config.schema import MLM_SIZES
from nnunet_mlm.networks.masked_autoencoder import MaskedAutoencoder, patchify, unpatchify
from nnunet_mlm.transforms.masking import sample_patch_mask


def test_unpatchify_inverts_patchify():
    cubes = torch.rand(2, 8, 8, 8)
    patches = patchify(cubes, 4)
    assert torch.equal(patches[1, 1], cubes[1, :4, :4, 4:].flatten())
    assert torch.equal(unpatchify(patches, 4), cubes)


@pytest.mark.parametrize(("preset", "sparse"), [("paper", False), ("small", False), ("small", True)])
def test_every_preset_learns_from_visible_patches_only(preset, sparse, device):
    size = MLM_SIZES[preset]
    network = MaskedAutoencoder(size, [False, True], sparse=sparse).to(device)
    nn.init.normal_(network.paint.weight)
    cubes = torch.ones(1, *[size.cube] * 3, device=device, requires_grad=True)
    patch_mask = sample_patch_mask(cubes, size.patch, 0.75, np.random.default_rng(0))
    reconstructed = network(cubes, patch_mask, torch.tensor([1], device=device))
    reconstructed.square().mean().backward()
    gradient_norms = patchify(cubes.grad, size.patch).abs().sum(-1)
    assert reconstructed.shape == cubes.shape
    assert torch.equal(gradient_norms == 0, patch_mask)
    assert all(weight.grad is not None for weight in network.parameters())


@torch.no_grad()
def test_sparse_model_reconstructs_only_foreground_patches_independently_of_the_batch():
    network = MaskedAutoencoder(MLM_SIZES["small"], [False], sparse=True)
    nn.init.normal_(network.paint.weight)
    cubes = torch.zeros(3, 48, 48, 48)
    cubes[0, 6:18, 12:30, 6:12] = cubes[1, 6:42, 6:42, 6:42] = 1
    patch_mask, organs = sample_patch_mask(cubes, 6, 0.75, np.random.default_rng(0)), torch.zeros(3, dtype=int)
    batch_output = network(cubes, patch_mask, organs)
    assert torch.equal(batch_output != 0, cubes > 0)
    for index in (0, 2):
        assert torch.allclose(
            network(cubes[index, None], patch_mask[index, None], organs[:1])[0], batch_output[index], atol=1e-3
        )
