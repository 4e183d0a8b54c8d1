"""The input and output types of a prior."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.geometry.boxes import compute_label_boxes, pad_box
from nnunet_mlm.geometry.grid import Box, Grid
from nnunet_mlm.geometry.volume import Volume, compute_coverage_mask


class OrganCrop(NamedTuple):
    """An organ cropped to its bounding box, so that the cost depends on its size and not on the scan's."""

    mask: np.ndarray
    grid: Grid
    box: Box


class OrganReconstruction(NamedTuple):
    """A prior's probability (X, Y, Z) for one organ, in `box` of the requested grid. It is 0 outside the box."""

    label: int
    box: Box
    probability: Tensor


@dataclass(frozen=True)
class PriorInput:
    """A whole scan's label map, optionally overlaid with one patch's probabilities.

    A patch can contain too little of an organ to define a shape. The label map supplies the rest.
    """

    labels: Volume
    label_mapping: dict[int, int]
    """The label of each organ that the prior and the prediction share, by the prior's index."""
    patch: Volume | None = None
    """One channel per label, background included."""

    @cached_property
    def boxes(self) -> dict[int, Box]:
        """The bounding box of each organ that the label map contains, by the prior's index."""
        label_boxes, shape = compute_label_boxes(self.labels.data[0].numpy()), self.labels.grid.shape
        # With a margin of one voxel, for interpolation.
        return {
            organ: pad_box(label_boxes[label], 1, shape)
            for organ, label in self.label_mapping.items()
            if label in label_boxes
        }

    def get_organ(self, index: int) -> OrganCrop:
        """Return the mask of the prior's organ `index`, which must be in `boxes`."""
        box = self.boxes[index]
        return OrganCrop(self.labels.data[0].numpy()[box] == self.label_mapping[index], self.labels.grid.crop(box), box)

    def sample(self, index: int, grid: Grid, device: torch.device) -> Tensor:
        """Resample the probability of the prior's organ `index` to shape `grid.shape`."""
        if index in self.boxes:
            crop = self.get_organ(index)
            probability = Volume(crop.mask[None], crop.grid).sample(grid, device)[0]
        else:
            probability = torch.zeros(grid.shape, device=device)
        if self.patch is None:
            return probability
        in_patch = compute_coverage_mask(self.patch.grid, grid, device)
        in_scan = compute_coverage_mask(self.labels.grid, grid, device)
        patch_probability = Volume(self.patch.data[self.label_mapping[index], None], self.patch.grid)
        return torch.where((in_patch & in_scan)[0], patch_probability.sample(grid, device)[0], probability)
