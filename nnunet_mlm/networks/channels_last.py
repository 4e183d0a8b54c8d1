"""Keeps a network in the channels-last layout. Each layer here computes the same function as its base class."""

from typing import cast

import torch
from einops import rearrange
from torch import Tensor, nn


class InstanceNorm(nn.InstanceNorm3d):
    """Avoids the base class's kernel, which copies the input to another layout and back."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalize each sample and channel of `input` (B, C, X, Y, Z)."""
        normalized = [
            nn.functional.batch_norm(sample, None, None, self.weight, self.bias, training=True, eps=self.eps)
            for sample in input.split(1)
        ]
        return torch.cat(normalized) if len(normalized) > 1 else normalized[0]


class Convolution(nn.Conv3d):
    """Uses oneDNN for a single float32 sample on a CPU. For a small one, torch picks a kernel up to 6 times slower."""

    def forward(self, input: Tensor) -> Tensor:
        """Convolve `input` (B, C, X, Y, Z)."""
        is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if input.is_cpu and len(input) == 1 and is_float32 and torch.backends.mkldnn.is_available():
            padding = cast(tuple[int, ...], self.padding)
            return torch.mkldnn_convolution(
                input, self.weight, self.bias, padding, self.stride, self.dilation, self.groups
            )
        return super().forward(input)


class PointwiseConvolution(nn.Conv3d):
    """Avoids the base class's kernel, whose output is not channels-last for a 1x1x1 weight."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply a linear layer to the channels of `input` (B, C, X, Y, Z)."""
        return nn.functional.linear(input.movedim(1, -1), self.weight.flatten(1), self.bias).movedim(-1, 1)


class Upsampling(nn.ConvTranspose3d):
    """A transposed convolution with disjoint output blocks, as one matrix product, which is faster."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        """Upsample `input` (B, C, X, Y, Z) by the stride."""
        if output_size is not None:
            return super().forward(input, output_size)
        bias = None if self.bias is None else self.bias.repeat(self.weight[0, 0].numel())
        blocks = nn.functional.linear(input.movedim(1, -1), self.weight.movedim(1, -1).flatten(1).T, bias)
        pattern = "n x y z (i j k c) -> n (x i) (y j) (z k) c"
        return rearrange(blocks, pattern, **dict(zip("ijk", self.stride, strict=True))).movedim(-1, 1)


def use_channels_last(network: nn.Module) -> None:
    """Convert the weights of `network` to channels-last, and its layers to this module's classes, in place."""
    for module in network.modules():
        if type(module) is nn.InstanceNorm3d and not module.track_running_stats:
            module.__class__ = InstanceNorm
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            module.to(memory_format=torch.channels_last_3d)
            if type(module) is nn.ConvTranspose3d and _has_disjoint_kernels(module):
                module.__class__ = Upsampling
            if type(module) is nn.Conv3d and _has_disjoint_kernels(module) and max(module.stride) == 1:
                module.__class__ = PointwiseConvolution
            if type(module) is nn.Conv3d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
                module.__class__ = Convolution


def _has_disjoint_kernels(layer: nn.Conv3d | nn.ConvTranspose3d) -> bool:
    is_padded = any(layer.padding) or any(layer.output_padding)
    return layer.kernel_size == layer.stride and layer.groups == max(layer.dilation) == 1 and not is_padded


def register_channels_last_gradient(logits: Tensor) -> Tensor:
    """Make the gradient of `logits` channels-last: a layout unlike the activations' slows every layer's backward."""
    if logits.requires_grad and logits.ndim == 5:
        logits.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last_3d))
    return logits
