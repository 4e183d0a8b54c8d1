"""Draws the position, rotation and scale of training patches."""

from dataclasses import dataclass

import numpy as np

from nnunet_mlm.config.schema import AugmentationConfig
from nnunet_mlm.geometry.grid import Grid, sample_affine_matrix
from nnunet_mlm.geometry.orientation import get_direction_matrix

# Of the patch's extent. A network that sees organs only at the center invents them there.
MAX_CENTER_OFFSET = 0.25
# Of half the scan's extent. Prediction never pads a scan that is larger than the patch.
MAX_OVERHANG_FRACTION = 0.1
# nnU-Net's threshold for a patch that is rotated only in plane.
ANISOTROPY_THRESHOLD = 3


@dataclass(frozen=True)
class PatchSampler:
    patch: Grid
    axes: str
    mirror_axes: tuple[int, ...]
    """The axes along which a patch is flipped at random."""

    def sample_grid(
        self, scan: Grid, point_sets: list[np.ndarray], config: AugmentationConfig, rng: np.random.Generator
    ) -> Grid:
        """Draw a patch that lies around a point of one of `point_sets`, or without any, anywhere in `scan`.

        Args:
            point_sets: Arrays of shape (N, 3), in millimeters.
        """
        half_extent = scan.extent / 2
        if point_sets:
            offset = rng.uniform(-MAX_CENTER_OFFSET, MAX_CENTER_OFFSET, 3) * self.patch.extent
            center = rng.choice(point_sets[rng.integers(len(point_sets))]) + offset
        else:
            center = scan.center + rng.uniform(-half_extent, half_extent)
        max_offset = np.maximum(half_extent - self.patch.extent / 2, 0) + MAX_OVERHANG_FRACTION * half_extent
        center = np.clip(center, scan.center - max_offset, scan.center + max_offset)

        # A mirrored patch keeps its world coordinates, so the prior never sees mirrored anatomy.
        signs = [rng.choice([-1, 1]) if axis in self.mirror_axes else 1 for axis in range(3)]
        directions = get_direction_matrix(self.axes)
        is_anisotropic = max(self.patch.shape) > ANISOTROPY_THRESHOLD * self.patch.shape[0]
        rotation_axis = directions[:, 0] if is_anisotropic else None
        matrix = sample_affine_matrix(
            rng, degrees=config.rotation_degrees, scale=config.scale_range, axis=rotation_axis
        )
        if rotation_axis is not None:
            # Thick slices are neither scaled nor interpolated: a blend of two slices matches neither one's labels.
            along_axis = np.outer(rotation_axis, rotation_axis)
            matrix = matrix - matrix @ along_axis + along_axis
            first_slice = center - rotation_axis * self.patch.spacing[0] * self.patch.center_index[0]
            center = center + along_axis @ (scan.to_millimeters(scan.to_indices(first_slice).round()) - first_slice)
        return self.patch.transform(matrix @ (directions * signs) @ directions.T).move_to(center)
