"""Voxel grids in RAS coordinates: millimeters toward the patient's right, anterior and superior."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from nnunet_mlm.geometry.orientation import compute_reordering, get_direction_matrix

Box = tuple[slice, ...]
MM3_PER_ML = 1000
_CORNERS = np.array(list(product((0, 1), repeat=3)))


@dataclass(frozen=True, eq=False)
class Grid:
    """The positions of a 3D array's voxels, given by its shape, its axis vectors and its center."""

    shape: tuple[int, ...]
    basis: np.ndarray
    """Shape (3, 3). Column i is the displacement in millimeters between adjacent voxels along axis i."""
    center: np.ndarray

    @classmethod
    def create_axis_aligned(
        cls, shape: Sequence[int], spacing: ArrayLike, axes: str = "RAS", center: ArrayLike = 0.0
    ) -> "Grid":
        """Create a grid whose axes run in the directions `axes`, with `spacing` and `center` in millimeters.

        A scan's grid is centered on zero, so its images and masks coincide in any storage orientation.
        """
        basis = get_direction_matrix(axes) * np.asarray(spacing, dtype=float)
        return cls(tuple(int(size) for size in shape), basis, np.zeros(3) + np.asarray(center))

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size along each array axis in millimeters, shape (3,)."""
        return np.linalg.norm(self.basis, axis=0)

    @property
    def extent(self) -> np.ndarray:
        """The size of the axis-aligned bounding box in millimeters, shape (3,), in RAS order."""
        return np.ptp(self.get_corners(), axis=0)

    @property
    def voxel_volume(self) -> float:
        """The volume of one voxel in cubic millimeters."""
        return float(abs(np.linalg.det(self.basis)))

    @property
    def center_index(self) -> np.ndarray:
        """The continuous voxel index of `center`, shape (3,)."""
        return (np.array(self.shape) - 1) / 2

    def to_millimeters(self, indices: ArrayLike) -> np.ndarray:
        """Convert voxel indices of shape (..., 3) to RAS coordinates."""
        return (np.asarray(indices) - self.center_index) @ self.basis.T + self.center

    def to_indices(self, millimeters: ArrayLike) -> np.ndarray:
        """Convert RAS coordinates of shape (..., 3) to continuous voxel indices."""
        return (np.asarray(millimeters) - self.center) @ np.linalg.inv(self.basis).T + self.center_index

    def get_corners(self) -> np.ndarray:
        """Return the outer corners of the outermost voxels in millimeters, shape (8, 3)."""
        return self.to_millimeters(_CORNERS * self.shape - 0.5)

    def crop(self, box: Sequence[slice]) -> "Grid":
        """Return the grid of the voxels in `box`, whose slices have explicit bounds."""
        center_index = [(span.start + span.stop - 1) / 2 for span in box]
        return Grid(tuple(span.stop - span.start for span in box), self.basis, self.to_millimeters(center_index))

    def get_enclosing_box(self, *others: "Grid") -> Box:
        """Return the box of this grid's voxels that are inside or adjacent to `others`. It is never empty."""
        corners, size = self.to_indices(np.concatenate([other.get_corners() for other in others])), np.array(self.shape)
        start = np.clip(np.floor(corners.min(0)), 0, size - 1).astype(int)
        stop = np.clip(np.ceil(corners.max(0)) + 1, 1, size).astype(int)
        return tuple(map(slice, start.tolist(), stop.tolist()))

    def move_to(self, center: ArrayLike) -> "Grid":
        """Return this grid translated to `center`."""
        return Grid(self.shape, self.basis, np.asarray(center, dtype=float))

    def transform(self, matrix: np.ndarray) -> "Grid":
        """Return this grid transformed about its center by a (3, 3) `matrix`."""
        return Grid(self.shape, matrix @ self.basis, self.center)

    def reorient(self, axes: str, expected: str) -> "Grid":
        """Return the grid of the array after its axes are permuted and flipped from `axes` to `expected`."""
        order, flips = compute_reordering(axes, expected)
        signs = [-1 if axis in flips else 1 for axis in range(3)]
        return Grid(tuple(self.shape[axis] for axis in order), self.basis[:, order] * signs, self.center)

    def subsample(self, strides: np.ndarray) -> tuple[Box, "Grid"]:
        """Return the slices that keep every `strides`-th voxel along each axis, and the grid of those voxels.

        Strides start at the patient's left, posterior and inferior end, so any orientation keeps the same voxels.
        """
        step_counts, remainders = np.divmod(np.array(self.shape) - 1, strides)
        starts = np.where(self.basis.sum(0) > 0, 0, remainders)
        center = self.to_millimeters(starts + step_counts / 2 * strides)
        slices = tuple(map(slice, starts.tolist(), self.shape, strides.tolist()))
        return slices, Grid(tuple((step_counts + 1).tolist()), self.basis * strides, center)

    def resize(self, shape: Sequence[int]) -> "Grid":
        """Return a grid with the same extent and the given `shape`."""
        return Grid(tuple(int(size) for size in shape), self.basis * np.divide(self.shape, shape), self.center)


def sample_affine_matrix(
    rng: np.random.Generator, *, degrees: float, scale: float, axis: np.ndarray | None = None
) -> np.ndarray:
    """Sample a (3, 3) matrix that scales each axis and then rotates.

    Args:
        degrees: The maximum rotation angle.
        scale: Each scale factor is between `1 / (1 + scale)` and `1 + scale`.
        axis: Multiplies the random rotation axis elementwise, so a coordinate axis fixes it. Shape (3,).
    """
    axis = rng.normal(size=3) * (1 if axis is None else axis)
    rotation = Rotation.from_rotvec(axis / np.linalg.norm(axis) * rng.uniform(0, degrees), degrees=True)
    scale_exponents = (rng.uniform(-1, 1) + rng.uniform(-1, 1, 3)) / 2
    return rotation.as_matrix() * (1 + scale) ** scale_exponents
