"""Turns a network trained in any orientation into one that takes what a reorienting stock reader gives.

The plans' `transpose_forward` undoes a different order of axes. Flips are applied to the weights.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.orientation import compute_reordering, get_array_axes
from nnunet_mlm.nnunet.source_model import SourceModel

READER = "SimpleITKIOWithReorient"
READER_ORIENTATION = "RAS"
_MAX_RELATIVE_ERROR = 0.01  # Of the converted network's logits, relative to the largest logit.
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class Reorientation:
    """The transposition and flips from `READER_ORIENTATION` to the source's training orientation."""

    source: SourceModel
    transpose: list[int]
    flip_axes: list[int]
    """The axes of the reader's transposed arrays that are reversed relative to the source's training data."""

    @classmethod
    def from_orientation(cls, source: SourceModel, orientation: str) -> "Reorientation":
        """Create the reorientation for a source that was trained on files stored in `orientation`, such as LPS."""
        source_axes = get_array_axes(orientation, source.plans["transpose_forward"])
        transpose, flip_axes = compute_reordering(get_array_axes(READER_ORIENTATION), source_axes)
        # A source trained with mirroring saw both directions, and averages over them when it predicts.
        return cls(source, transpose, [axis for axis in flip_axes if axis not in source.mirrored_volume_axes])

    @property
    def axes(self) -> str:
        """The array axes of a preprocessed image, after the transposition and before the flips."""
        return get_array_axes(READER_ORIENTATION, self.transpose)

    def create_plans(self) -> dict[str, Any]:
        """Return the source's plans for the converted network, reduced to its configuration."""
        configuration = deepcopy(self.source.configuration)
        # A stride of 2 centers a kernel on the even voxels, and a flip moves it to the odd ones.
        # A kernel two voxels wider can hold the flipped one off center, which makes the conversion exact.
        arch_kwargs = configuration["architecture"]["arch_kwargs"]
        for kernel, stride in zip(arch_kwargs.get("kernel_sizes", ()), arch_kwargs.get("strides", ()), strict=False):
            for axis in self.flip_axes:
                kernel[axis - 3] += 2 * (stride[axis - 3] - 1)
        return self.source.plans | {
            "image_reader_writer": READER,
            "transpose_forward": self.transpose,
            "transpose_backward": np.argsort(self.transpose).tolist(),
            "configurations": {self.source.configuration_name: configuration},
        }

    @torch.no_grad()
    def convert(self, network: nn.Module) -> nn.Module:
        """Return a network that computes `network(x.flip(flip_axes)).flip(flip_axes)`, built from `create_plans`."""
        converted = self.source.build_network(self.create_plans())
        layers = dict(network.named_modules(remove_duplicate=False))
        weights = {}
        for key, initial_weight in converted.state_dict().items():
            layer_name, _, name = key.rpartition(".")
            layer = layers[layer_name]
            weights[key] = getattr(layer, name)
            if isinstance(layer, _CONVOLUTIONS) and name == "weight":
                padding = []
                for axis in range(-1, -1 - len(layer.stride), -1):
                    added_size = initial_weight.shape[axis] - layer.kernel_size[axis]
                    padding += [added_size, 0] if layer.stride[axis] > 1 else [added_size // 2, added_size // 2]
                weights[key] = nn.functional.pad(layer.weight.flip([axis - 3 for axis in self.flip_axes]), padding)
        converted.load_state_dict(weights)
        return converted

    @torch.no_grad()
    def verify(self) -> None:
        """Raise `InputError`, before any training, if a fold cannot be loaded or `convert` would change the logits."""
        network = self.source.load_network().eval()
        for other_fold in self.source.other_folds:
            self.source.load_network(other_fold)
        if not self.flip_axes:
            return
        flip_axes = [axis - 3 for axis in self.flip_axes]
        shape = (1, self.source.channel_count, *self.source.configuration["patch_size"])
        probe = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        expected = network(probe.flip(flip_axes)).flip(flip_axes)
        if (self.convert(network).eval()(probe) - expected).abs().max() > _MAX_RELATIVE_ERROR * expected.abs().max():
            raise InputError(
                f"{self.source.directory} was trained without mirroring and not in {READER_ORIENTATION}, and its "
                f"architecture cannot be flipped. Use a source trained with mirroring or with the reader {READER}."
            )
