"""The denoising prior: trained on corrupted masks, it corrects and scores predictions."""

from collections.abc import Iterator
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.config.schema import DenoisingPriorConfig
from nnunet_mlm.data.masks import UNLABELED, Mask
from nnunet_mlm.geometry.boxes import compute_bounding_box
from nnunet_mlm.geometry.components import keep_largest_components
from nnunet_mlm.geometry.grid import Grid, sample_affine_matrix
from nnunet_mlm.geometry.points import compute_centroid
from nnunet_mlm.geometry.volume import Volume, compute_coverage_mask, subsample_to_spacing
from nnunet_mlm.networks.channels_last import register_channels_last_gradient
from nnunet_mlm.networks.denoising_unet import SIZE_MULTIPLE, DenoisingUNet
from nnunet_mlm.prior.base import OrganAnalysis, TrainablePrior
from nnunet_mlm.prior.inputs import OrganReconstruction, PriorInput
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.runtime.devices import autocast, one_hot, to_device, to_float32
from nnunet_mlm.training.losses import compute_dice_ce_loss
from nnunet_mlm.transforms.corruption import corrupt_labels, sample_truncation_mask, sample_voxel_mask
from nnunet_mlm.transforms.masking import FOREGROUND_THRESHOLD

_CPU = torch.device("cpu")
_MASK_PATCH_SIZE = 4
_MIN_RECONSTRUCTION_PROBABILITY = 0.05
# Keeps the field's center defined if the input contains no organ.
_SCAN_CENTER_WEIGHT = 1e-9
# Training augmentation. The shift is a fraction of the field's extent.
_ROTATION_DEGREES = 15
_SCALE_RANGE = 0.2
_SHIFT_STD = 0.05
_ORGAN_DROPOUT_PROBABILITY = 0.3
_PATCH_MASKING_PROBABILITY = 0.15


class DenoisingPrior(TrainablePrior):
    """Processes all organs together, at their physical size, in a field of view that is centered on them."""

    can_rank = True

    def __init__(self, metadata: PriorMetadata) -> None:
        super().__init__()
        config = cast(DenoisingPriorConfig, metadata.config)
        self.metadata, self.config = metadata, config
        spacing = np.prod(metadata.field) ** (1 / 3) / config.side
        shape = np.maximum(np.round(np.array(metadata.field) / spacing / SIZE_MULTIPLE), 2) * SIZE_MULTIPLE
        self.field = Grid.create_axis_aligned(shape.astype(int).tolist(), metadata.field / shape)
        self.unknown_label = len(metadata.organs) + 1
        self.network = DenoisingUNet([organ.added for organ in metadata.organs], config.width, self.field.shape)

    @classmethod
    def count_min_parameters(cls, metadata: PriorMetadata) -> int:
        """Count the 3 x 3 x 3 convolutions of the stem, the encoder and the decoder."""
        width = cast(DenoisingPriorConfig, metadata.config).width
        return 27 * width * (len(metadata.organs) + 110 * width)

    def load_pretrained_weights(self, pretrained: Self) -> None:
        """Copy the weights of a prior with fewer organs, and possibly a smaller field."""
        before, after = (
            prior.field.resize(np.floor_divide(prior.field.shape, SIZE_MULTIPLE).tolist())
            for prior in (pretrained, self)
        )
        positions = Volume(pretrained.network.positions.T.unflatten(1, before.shape), before).sample(after, _CPU)
        self.network.load_pretrained_weights(pretrained.network, positions.flatten(1).T)

    def _compute_logits(self, labels: Tensor) -> Tensor:
        with autocast(self.device):
            return register_channels_last_gradient(self.network(one_hot(labels, self.unknown_label + 1)))

    def _compute_field(self, prior_input: PriorInput) -> Grid:
        """Center the field at the mean of the organs' estimates, each down-weighted if its volume is atypical."""
        centers, weights = [prior_input.labels.grid.center], [_SCAN_CENTER_WEIGHT]
        for index in prior_input.boxes:
            organ, (mask, grid, _) = self.metadata.organs[index], prior_input.get_organ(index)
            mask = keep_largest_components(mask, organ.component_count)
            size = np.count_nonzero(mask) * grid.voxel_volume / organ.volume
            centers.append(compute_centroid(mask, grid) - organ.relative_position)
            weights.append(min(size, 1 / size) ** 2)
        return self.field.move_to(np.average(centers, 0, weights))

    @torch.no_grad()
    def denoise(self, prior_input: PriorInput) -> tuple[Grid, Tensor, Tensor]:
        """Run the network on the input's organs.

        Returns:
            The field's grid, and on it the input masks and the output probabilities, both (organs, X, Y, Z).
        """
        field, organs = self._compute_field(prior_input), list(prior_input.label_mapping)
        channels = to_device(np.array(organs) + 1, self.device)
        max_probability, max_index = torch.stack(
            [prior_input.sample(organ, field, self.device) for organ in organs]
        ).max(0)
        valid_mask = compute_coverage_mask(prior_input.labels.grid, field, self.device)[0]
        labels = torch.where(
            valid_mask, channels[max_index] * (max_probability > FOREGROUND_THRESHOLD), self.unknown_label
        )
        after = to_float32(self._compute_logits(labels[None])[0]).softmax(0)[channels] * valid_mask
        return field, (labels == channels.view(-1, 1, 1, 1)).float(), after

    def reconstruct(
        self, prior_input: PriorInput, grid: Grid, rng: np.random.Generator | None = None
    ) -> Iterator[OrganReconstruction]:
        """Reconstruct each organ that the input contains, on `grid`. It is deterministic, so `rng` is unused."""
        field, before, after = self.denoise(prior_input)
        for (organ, label), old, new in zip(prior_input.label_mapping.items(), before, after, strict=True):
            if organ not in prior_input.boxes:
                continue
            regions = [prior_input.labels.grid.crop(prior_input.boxes[organ])]
            if (support := (new > _MIN_RECONSTRUCTION_PROBABILITY).cpu().numpy()).any():
                regions.append(field.crop(compute_bounding_box(support)))
            crop_grid = grid.crop(box := grid.get_enclosing_box(*regions))
            # Only the residual is resampled from the coarse field, so correct boundaries keep their detail.
            residual = Volume((new - old)[None], field).sample(crop_grid, self.device, fill_value=-1)[0]
            probability = (prior_input.sample(organ, crop_grid, self.device) + residual).clamp(0, 1)
            yield OrganReconstruction(label, box, probability)

    def compute_agreement(self, prior_input: PriorInput) -> dict[int, float]:
        """Compute the Dice between each organ and its reconstruction, by label. An empty organ scores 0."""
        return self._compute_dice(prior_input, *self.denoise(prior_input))

    def analyze_organs(self, labels: np.ndarray, grid: Grid, label_mapping: dict[int, int]) -> dict[int, OrganAnalysis]:
        """Return each organ's agreement and reconstruction by label, for a label map of shape `grid.shape`."""
        labels, grid = subsample_to_spacing(labels, grid, self.field.spacing.min() / 2)
        prior_input = PriorInput(Volume(torch.from_numpy(labels)[None], grid), label_mapping)
        field, before, after = self.denoise(prior_input)
        agreements = self._compute_dice(prior_input, field, before, after)
        return {
            label: OrganAnalysis(agreements[label], Volume(probability, field))
            for label, probability in zip(label_mapping.values(), after.cpu().split(1), strict=True)
        }

    @staticmethod
    def _compute_dice(prior_input: PriorInput, field: Grid, before: Tensor, after: Tensor) -> dict[int, float]:
        intersection, input_sizes, output_sizes = (
            masks.sum((1, 2, 3)).cpu().numpy() for masks in (before * after, before, after)
        )
        voxel_volume_ratio = prior_input.labels.grid.voxel_volume / field.voxel_volume
        # Predicted voxels outside the field are not in the reconstruction, so they count as disagreement.
        sizes = {organ: np.count_nonzero(prior_input.get_organ(organ).mask) for organ in prior_input.boxes}
        predicted = np.maximum(
            input_sizes, [sizes.get(organ, 0) * voxel_volume_ratio for organ in prior_input.label_mapping]
        )
        agreement = 2 * intersection / np.maximum(predicted + output_sizes, 1)
        return dict(zip(prior_input.label_mapping.values(), agreement.tolist(), strict=True))

    def create_examples(self, masks: list[Mask]) -> list[tuple[Mask, Grid]]:
        """Pair each mask with the field that is centered on its organs."""
        label_mapping = {organ: organ + 1 for organ in range(len(self.metadata.organs))}
        return [(mask, self._compute_field(PriorInput(mask.labels, label_mapping))) for mask in masks]

    def compute_loss(self, examples: list[tuple[Mask, Grid]], rng: np.random.Generator) -> Tensor:
        """Compute the Dice and cross-entropy loss of denoising a corrupted copy of each example."""
        pairs = np.stack([self.create_training_pair(mask, field, rng) for mask, field in examples], 1)
        corrupted, target = to_device(pairs, self.device)
        return compute_dice_ce_loss(self._compute_logits(corrupted), target, target != self.unknown_label)

    def create_training_pair(self, mask: Mask, field: Grid, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a corrupted label map and its target, both of shape `field.shape`, after a random affine transform."""
        field = field.transform(sample_affine_matrix(rng, degrees=_ROTATION_DEGREES, scale=_SCALE_RANGE))
        field = field.move_to(field.center + rng.normal(0, _SHIFT_STD, 3) * self.metadata.field)
        target = mask.labels.sample(field, _CPU, "nearest")[0].numpy().astype(np.int16)
        unlabeled = target == UNLABELED
        target[unlabeled] = 0
        organ_count = len(self.metadata.organs)
        if rng.random() < _ORGAN_DROPOUT_PROBABILITY:
            # A patient can lack an organ, and a model can lack its label. The prior must not add it.
            absent = rng.random(organ_count + 1) < rng.uniform(0, 1 - 1 / organ_count)
            target[absent[target]] = 0
        corrupted = corrupt_labels(target, organ_count, rng)
        target[(np.bincount(corrupted.ravel(), minlength=organ_count + 1) == 0)[target]] = 0
        if rng.random() < _PATCH_MASKING_PROBABILITY:
            corrupted[sample_voxel_mask(target, self.config.mask_ratio, _MASK_PATCH_SIZE, rng)] = self.unknown_label
        outside_scan = ~compute_coverage_mask(mask.scan_grid, field, _CPU)[0].numpy()
        unknown = outside_scan | unlabeled | sample_truncation_mask(target, rng)
        corrupted[unknown] = target[unknown] = self.unknown_label
        return corrupted, target
