"""Mixes weighted sources of cases into augmented batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.config.schema import AugmentationConfig
from nnunet_mlm.data.cases import LabeledCase
from nnunet_mlm.data.patch_sampler import PatchSampler
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import compute_coverage_mask
from nnunet_mlm.runtime.devices import to_device
from nnunet_mlm.transforms.augmentation import augment_intensity, sample_augmentation
from nnunet_mlm.transforms.intensity import get_channel_minimum

FOREGROUND_PROBABILITY = 2 / 3


@dataclass(frozen=True)
class CaseSource:
    cases: Sequence[LabeledCase]
    augmentation: AugmentationConfig
    weight: float = 1
    """Its fraction of the samples that earlier sources do not take."""
    is_evenly_spaced: bool = False
    """Whether it takes samples at regular intervals, and not at random."""
    sampling_probabilities: np.ndarray | None = None
    """For each case. None is uniform."""

    def takes_sample(self, sample_index: int, rng: np.random.Generator) -> bool:
        """Decide whether the run's sample number `sample_index` comes from this source."""
        if not self.cases:
            return False
        if self.is_evenly_spaced:
            return int((sample_index + 1) * self.weight) > int(sample_index * self.weight)
        return self.weight == 1 or rng.random() < self.weight


class Batch(NamedTuple):
    images: Tensor
    """Shape (B, C, X, Y, Z)."""
    labels: Tensor
    """Shape (B, X, Y, Z), int64."""
    valid_mask: Tensor
    """Shape (B, X, Y, Z). False outside the scan and on an ignore label."""
    cases: list[LabeledCase]
    grids: list[Grid]


@dataclass(frozen=True)
class BatchSampler:
    patch_sampler: PatchSampler
    label_count: int
    """Background included."""
    device: torch.device

    def sample_batch(
        self, sources: Sequence[CaseSource], sample_indices: Sequence[int], rng: np.random.Generator
    ) -> Batch:
        """Draw, resample and augment one patch for each of `sample_indices`.

        Args:
            sources: In order of precedence. The last has weight 1.
        """
        cases, grids, augmentations, is_zero_padded = [], [], [], []
        for sample_index in sample_indices:
            source = next(source for source in sources if source.takes_sample(sample_index, rng))
            case, config = (
                source.cases[rng.choice(len(source.cases), p=source.sampling_probabilities)],
                source.augmentation,
            )
            # The batch Dice has no gradient without an organ, so each false positive is paired with one.
            is_on_organ = sample_index == sample_indices[0] and len(sample_indices) > 1
            point_sets = case.point_sets + ([] if is_on_organ else case.false_positive_sets)
            has_center = is_on_organ or rng.random() < FOREGROUND_PROBABILITY
            cases.append(case)
            grids.append(self.patch_sampler.sample_grid(case.image.grid, point_sets if has_center else [], config, rng))
            augmentations.append(sample_augmentation(config, case.image.data.shape[0], self.label_count, rng))
            is_zero_padded.append(rng.random() < config.zero_padding)

        pairs = list(zip(cases, grids, strict=True))
        images = torch.stack([case.image.sample(grid, self.device) for case, grid in pairs])
        labels = torch.cat([case.labels.sample(grid, self.device, "nearest") for case, grid in pairs]).long()
        is_inside = torch.stack([compute_coverage_mask(case.image.grid, grid, self.device) for case, grid in pairs])
        images = augment_intensity(torch.where(is_inside, images, get_channel_minimum(images)), labels, augmentations)
        # Prediction pads small scans with zeros, and most scans have air around the body. The student sees both.
        images *= is_inside | ~to_device(np.array(is_zero_padded), self.device).view(-1, 1, 1, 1, 1)
        return Batch(images, labels, is_inside[:, 0] & (labels >= 0), cases, grids)
