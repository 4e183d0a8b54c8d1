"""Voxel coordinates of masks."""

import numpy as np
from numpy.typing import ArrayLike

from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.geometry.grid import Grid

_DEFAULT_POINT_COUNT = 256


def find_nonzero_indices(mask: np.ndarray) -> np.ndarray:
    """Return the indices of the nonzero voxels, shape (N, mask.ndim). Several times faster than `np.argwhere`."""
    return np.transpose(np.unravel_index(np.flatnonzero(mask), mask.shape))


def compute_centroid(mask: np.ndarray, grid: Grid) -> np.ndarray:
    """Return the centroid of `mask` in millimeters, shape (3,)."""
    return grid.to_millimeters(find_nonzero_indices(mask).mean(0))


def sample_organ_points(labels: ArrayLike, grid: Grid, count: int = _DEFAULT_POINT_COUNT) -> list[np.ndarray]:
    """Select up to `count` voxels of each positive label value, evenly spaced in memory order.

    Returns:
        One array of shape (N, 3), in millimeters, for each value in `labels`, in ascending order of value.
    """
    values, points = np.asarray(labels), []
    for label, box in compute_label_boxes(values).items():
        flat_indices, box_grid = np.flatnonzero(values[box] == label), grid.crop(box)
        selected = flat_indices[np.linspace(0, len(flat_indices) - 1, min(count, len(flat_indices))).astype(int)]
        points.append(box_grid.to_millimeters(np.transpose(np.unravel_index(selected, box_grid.shape))))
    return points
