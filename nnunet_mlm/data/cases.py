"""Preprocessed training cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.points import sample_organ_points
from nnunet_mlm.geometry.volume import Volume, reorient


@dataclass(frozen=True)
class UnlabeledCase:
    """A normalized image at the network's spacing, stored along `axes`."""

    name: str
    image: Volume
    axes: str
    source_normalized: "UnlabeledCase | None" = None
    """The same scan under the source's own normalization, if that differs."""

    def get_grid(self, axes: str) -> Grid:
        """Return the grid of `load_image(axes)`."""
        return self.image.grid.reorient(self.axes, axes)

    def load_image(self, axes: str) -> Volume:
        """Read the whole image into a float32 tensor (C, X, Y, Z) along `axes`, on the CPU unless it is cached."""
        return Volume(reorient(torch.as_tensor(self.image.data[:]), self.axes, axes).float(), self.get_grid(axes))


@dataclass(frozen=True)
class LabeledCase:
    """An image with true labels or pseudo-labels. The two can lie on different grids."""

    image: Volume
    labels: Volume
    point_sets: list[np.ndarray]
    """Patch centers in millimeters, each set of shape (N, 3). The patch sampler picks a set uniformly."""
    unlabeled_organs: list[int]
    """The labels of organs that can lie in this case's background."""
    false_positive_sets: list[np.ndarray] = field(default_factory=list)
    """Like `point_sets`, where the teacher predicts an organ that the labels lack."""

    @classmethod
    def from_volumes(cls, image: Volume, labels: Volume, unlabeled_organs: list[int]) -> "LabeledCase":
        """Create a case with one point set for each organ in `labels`."""
        return cls(image, labels, sample_organ_points(labels.data[:][0], labels.grid), unlabeled_organs)


@dataclass(frozen=True)
class LabeledData:
    """The labeled cases that a run was given."""

    replay_cases: list[LabeledCase] = field(default_factory=list)
    """The source's training cases."""
    new_organ_cases: list[LabeledCase] = field(default_factory=list)
    target_cases: dict[str, LabeledCase] = field(default_factory=dict)
    """The target's cases that have true labels, by name."""
    new_labels: list[int] = field(default_factory=list)
    """The labels of the organs that the source lacks."""
    head_parameter_names: list[str] = field(default_factory=list)
    """With new organs, the network's parameters that have a slice for each label."""


def subsample_cases[Case](cases: Sequence[Case], max_count: int) -> Sequence[Case]:
    """Return at most `max_count` of `cases`, at regular intervals from the first."""
    return cases[:: -(-len(cases) // max_count)]
