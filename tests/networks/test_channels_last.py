"""The channels-last layers compute the same function as their base classes."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_mlm.networks.channels_last import (
    Convolution,
    InstanceNorm,
    PointwiseConvolution,
    Upsampling,
    use_channels_last,
)
from nnunet_mlm.runtime.seeding import seed_torch


def compute_output_and_gradients(network, images):
    output = network(images)
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
    return output, *torch.autograd.grad((output * weights).sum(), [images, *network.parameters()])


@pytest.mark.parametrize(
    ("build_layer", "expected_class"),
    [
        (lambda: nn.InstanceNorm3d(4, affine=True), InstanceNorm),
        (lambda: nn.InstanceNorm3d(4, track_running_stats=True), nn.InstanceNorm3d),
        (lambda: nn.Conv3d(4, 6, 1), PointwiseConvolution),
        (lambda: nn.Conv3d(4, 6, 1, padding=1), Convolution),
        (lambda: nn.Conv3d(4, 6, 2, 2), Convolution),
        (lambda: nn.Conv3d(4, 6, 3, padding=1, padding_mode="reflect"), nn.Conv3d),
        (lambda: nn.ConvTranspose3d(4, 6, 2, 2), Upsampling),
        (lambda: nn.ConvTranspose3d(4, 6, (1, 2, 3), (1, 2, 3), bias=False), Upsampling),
        (lambda: nn.ConvTranspose3d(4, 6, 3, 2), nn.ConvTranspose3d),
        (lambda: nn.ConvTranspose3d(4, 6, 2, 2, output_padding=1), nn.ConvTranspose3d),
        (lambda: nn.ConvTranspose3d(4, 6, 2, 2, groups=2), nn.ConvTranspose3d),
    ],
)
def test_conversion_preserves_output_and_gradients(build_layer, expected_class, device):
    with seed_torch(0):
        original, images = (
            build_layer().to(device).double(),
            torch.randn(2, 4, 4, 5, 6).to(device).double().requires_grad_(),
        )
    use_channels_last(converted := deepcopy(original))
    assert type(converted) is expected_class
    torch.testing.assert_close(
        compute_output_and_gradients(converted, images), compute_output_and_gradients(original, images)
    )


def test_a_single_float32_sample_is_convolved_as_by_the_base_class(device):
    with seed_torch(0):
        original = nn.Conv3d(4, 6, 3, (1, 2, 2), 1, groups=2).to(device)
        images = torch.randn(1, 4, 4, 5, 6).to(device).requires_grad_()
    use_channels_last(converted := deepcopy(original))
    torch.testing.assert_close(
        compute_output_and_gradients(converted, images), compute_output_and_gradients(original, images)
    )
