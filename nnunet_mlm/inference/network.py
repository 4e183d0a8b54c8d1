"""The network wrapper."""

import torch
from torch import Tensor, nn

from nnunet_mlm.networks.channels_last import register_channels_last_gradient, use_channels_last
from nnunet_mlm.runtime.devices import autocast

# For a smaller patch, the backward pass of a single sample uses torch's slow kernel in most layers.
_MAX_BATCHED_VOXELS = 2**19


class SegmentationNetwork(nn.Module):
    """Takes arrays in the exported model's orientation, and flips `flip_axes` to the training orientation."""

    mirrors: Tensor
    """Whether prediction averages over the source's mirror axes. It is saved with the weights."""

    def __init__(self, network: nn.Module, flip_axes: list[int], *, is_2d: bool = False) -> None:
        super().__init__()
        use_channels_last(network)
        self.network = network
        self.register_buffer("mirrors", torch.tensor(True))
        self.flip_axes, self.is_2d = flip_axes, is_2d
        # On a CPU, one sample at a time is faster for large patches. It is equivalent without batch normalization.
        self.splits_batches = not is_2d and not any(
            isinstance(layer, nn.BatchNorm3d | nn.SyncBatchNorm) for layer in network.modules()
        )

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` (B, C, X, Y, Z) to logits (B, heads, X, Y, Z), in the network's precision and layout."""
        if self.is_2d and images.ndim == 5:
            slices = self(images.movedim(2, 1).flatten(0, 1))
            return slices.unflatten(0, (len(images), -1)).movedim(1, 2)
        if images.is_cpu and len(images) > 1 and self.splits_batches and images[0, 0].numel() > _MAX_BATCHED_VOXELS:
            return torch.cat([self(sample) for sample in images.split(1)])
        flip_axes = [axis - 3 for axis in self.flip_axes]
        with autocast(images.device):
            logits = register_channels_last_gradient(self.network(images.flip(flip_axes)))
        return logits.flip(flip_axes) if flip_axes else logits
