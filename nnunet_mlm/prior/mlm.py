"""The paper's prior: a masked autoencoder, trained on masks and applied to predictions."""

from collections.abc import Iterator
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.config.schema import MLMPriorConfig
from nnunet_mlm.data.masks import UNLABELED, Mask
from nnunet_mlm.geometry.boxes import compute_bounding_cube
from nnunet_mlm.geometry.components import keep_largest_components
from nnunet_mlm.geometry.grid import Grid, sample_affine_matrix
from nnunet_mlm.geometry.volume import Volume, compute_coverage_mask
from nnunet_mlm.networks.masked_autoencoder import MaskedAutoencoder
from nnunet_mlm.prior.base import TrainablePrior
from nnunet_mlm.prior.inputs import OrganReconstruction, PriorInput
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.runtime.devices import autocast, to_device
from nnunet_mlm.transforms.masking import FOREGROUND_THRESHOLD, sample_patch_mask

# Rotation in degrees, and relative scale. An added organ's range is wider: one mask must represent every patient.
_AFFINE_RANGE = (20, 0.15)
_ADDED_ORGAN_AFFINE_RANGE = (60, 0.4)
_MAX_SHIFT = 0.04  # A fraction of the cube's extent.


def compute_mse_loss(reconstructed: Tensor, cubes: Tensor, valid_mask: Tensor) -> Tensor:
    """Compute eq. 2 over all patches, masked or not. All shapes are (B, S, S, S).

    `valid_mask` excludes the voxels that are unlabeled or outside the scan.
    """
    return ((reconstructed - cubes).square() * valid_mask).sum() / valid_mask.sum()


class MLMPrior(TrainablePrior):
    """Processes one organ at a time, in its bounding cube."""

    can_rank = False

    def __init__(self, metadata: PriorMetadata) -> None:
        super().__init__()
        config = cast(MLMPriorConfig, metadata.config)
        self.metadata, self.config = metadata, config
        added = [organ.added for organ in metadata.organs]
        self.network = MaskedAutoencoder(config.size, added, sparse=config.sparse)

    @classmethod
    def count_min_parameters(cls, metadata: PriorMetadata) -> int:
        """Count the transformers' weights, the class tokens and the per-organ offsets."""
        size = cast(MLMPriorConfig, metadata.config).size
        has_offsets = any(organ.added for organ in metadata.organs)
        offset_count = (
            sum(transformer.width * transformer.depth for transformer in (size.encoder, size.decoder))
            if has_offsets
            else 0
        )
        return size.min_parameter_count + len(metadata.organs) * (size.encoder.width + offset_count)

    def load_pretrained_weights(self, pretrained: Self) -> None:
        """Copy the weights of a prior with fewer organs."""
        self.network.load_pretrained_weights(pretrained.network)

    def compute_cube(self, mask: np.ndarray, grid: Grid, organ: int) -> Grid:
        """Return the grid of the bounding cube of `mask`, which has shape `grid.shape` and contains organ `organ`."""
        # One stray component would inflate the cube and shrink the organ in it.
        return compute_bounding_cube(
            keep_largest_components(mask, self.metadata.organs[organ].component_count), grid, self.config.size.cube
        )

    def inpaint(self, cubes: Tensor, organs: list[int], rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Mask random patches of `cubes` (B, S, S, S), and reconstruct them.

        Returns:
            The unclamped reconstructions (B, S, S, S), and the patch mask (B, patches).
        """
        patch_mask = sample_patch_mask(cubes, self.config.size.patch, self.config.mask_ratio, rng)
        with autocast(self.device):
            return self.network(cubes, patch_mask, to_device(np.array(organs), self.device)).float(), patch_mask

    @torch.no_grad()
    def _reconstruct_cubes(self, prior_input: PriorInput, rng: np.random.Generator) -> dict[int, tuple[Tensor, Volume]]:
        """Return the input cube and the reconstruction of each organ that the input contains, by label."""
        cube_grids = {organ: self.compute_cube(*prior_input.get_organ(organ)[:2], organ) for organ in prior_input.boxes}
        if not cube_grids:
            return {}
        cubes = torch.stack(
            [prior_input.sample(organ, cube_grid, self.device) for organ, cube_grid in cube_grids.items()]
        )
        reconstructed = self.inpaint(cubes, list(cube_grids), rng)[0].clamp(0, 1)
        return {
            prior_input.label_mapping[organ]: (before, Volume(after[None], cube_grid))
            for (organ, cube_grid), before, after in zip(cube_grids.items(), cubes, reconstructed, strict=True)
        }

    def reconstruct(
        self, prior_input: PriorInput, grid: Grid, rng: np.random.Generator
    ) -> Iterator[OrganReconstruction]:
        """Reconstruct each organ that the input contains, on `grid`."""
        for label, (_, after) in self._reconstruct_cubes(prior_input, rng).items():
            box = grid.get_enclosing_box(after.grid)
            yield OrganReconstruction(label, box, after.sample(grid.crop(box), self.device)[0])

    def compute_agreement(self, prior_input: PriorInput) -> dict[int, float]:
        """Compute the Dice between each organ that the input contains and its reconstruction, by label."""
        return {
            label: float(2 * (before * after.data).sum() / (before + after.data).sum().clamp(min=1))
            for label, (before, after) in self._reconstruct_cubes(prior_input, np.random.default_rng(0)).items()
        }

    def create_examples(self, masks: list[Mask]) -> list[tuple[Mask, int, Grid]]:
        """Return the mask, the organ index and the bounding cube of each organ of each mask."""
        return [
            (mask, organ, self.compute_cube(organ_mask, mask.grid, organ))
            for mask in masks
            for organ in range(len(self.metadata.organs))
            if (organ_mask := mask.get_organ(organ)).any()
        ]

    def sample_cube(self, mask: Mask, organ: int, cube_grid: Grid) -> Tensor:
        """Resample organ `organ` of `mask` to `cube_grid`, as probabilities of shape (1, S, S, S)."""
        return self._sample_label(mask, organ + 1, cube_grid)

    def _sample_label(self, mask: Mask, label: int, cube_grid: Grid) -> Tensor:
        return mask.labels.sample_masks(to_device(np.array([label]), self.device), cube_grid)

    def compute_loss(self, examples: list[tuple[Mask, int, Grid]], rng: np.random.Generator) -> Tensor:
        """Compute eq. 2 on a batch of augmented examples."""
        cubes, valid_mask = self.augment_examples(examples, rng)
        reconstructed, _ = self.inpaint(cubes, [organ for _, organ, _ in examples], rng)
        return compute_mse_loss(reconstructed, cubes, valid_mask)

    def augment_examples(
        self, examples: list[tuple[Mask, int, Grid]], rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return randomly transformed cubes and their valid-voxel masks, both (B, S, S, S)."""
        cubes, valid_mask = [], []
        for mask, organ, cube_grid in examples:
            is_added = self.metadata.organs[organ].added
            degrees, scale = _ADDED_ORGAN_AFFINE_RANGE if is_added else _AFFINE_RANGE
            cube_grid = cube_grid.transform(sample_affine_matrix(rng, degrees=degrees, scale=scale))
            shift = rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 3) * cube_grid.spacing * cube_grid.shape
            cube_grid = cube_grid.move_to(cube_grid.center + shift)
            cubes.append(self.sample_cube(mask, organ, cube_grid))
            valid_mask.append(compute_coverage_mask(mask.scan_grid, cube_grid, self.device))
            if mask.has_unlabeled_voxels:
                valid_mask[-1] &= self._sample_label(mask, UNLABELED, cube_grid) < FOREGROUND_THRESHOLD
        return torch.cat(cubes), torch.cat(valid_mask)
