"""Resamples voxel data between grids."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.orientation import compute_reordering
from nnunet_mlm.runtime.devices import to_device

_MAX_INTERPOLATION_CHUNKS = 4


@dataclass(frozen=True, eq=False)
class Volume:
    """Multichannel voxel data and its grid."""

    data: Any
    """Shape (C, *grid.shape). A tensor or any sliceable array, such as a memory-mapped one."""
    grid: Grid

    def to(self, device: torch.device) -> "Volume":
        """Return this volume with its data, which must be in memory, on `device`."""
        return Volume(to_device(self.data, device), self.grid)

    def crop_to(self, grid: Grid, device: torch.device) -> "Volume":
        """Load onto `device` only the region that sampling on `grid` reads."""
        box = self.grid.get_enclosing_box(grid)
        return Volume(to_device(self.data[(slice(None), *box)], device), self.grid.crop(box))

    def sample(self, grid: Grid, device: torch.device, mode: str = "bilinear", fill_value: float = 0) -> Tensor:
        """Resample the data on `grid`.

        Args:
            mode: The interpolation mode of `grid_sample`.
            fill_value: The value outside this volume.

        Returns:
            Float32 tensor of shape (C, *grid.shape).
        """
        cropped = self.crop_to(grid, device)
        return _interpolate(cropped.data, _compute_sampling_grid(cropped.grid, grid, device), mode, fill_value)

    def downsample(self, side: int) -> "Volume":
        """Return a CPU volume with at most `side` voxels along each axis, by nearest-neighbor sampling."""
        grid = self.grid.resize(np.minimum(self.grid.shape, side).tolist())
        sizes = zip(self.grid.shape, grid.shape, strict=True)
        nearest = np.ix_(*(((np.arange(new) + 0.5) * old / new).astype(int) for old, new in sizes))
        return Volume(torch.from_numpy(self.data.cpu().numpy()[:, *nearest]), grid)

    def sample_at_mask(self, mask: np.ndarray, grid: Grid, fill_value: float) -> np.ndarray:
        """Interpolate the first channel at the N true voxels of `mask`, which is on `grid`.

        The cost depends on N and not on the bounding box, so distant components cost no more than adjacent ones.

        Returns:
            Array of shape (N,), with the `fill_value` beyond this volume.
        """
        i, j, k = _compute_axis_offsets(self.grid, grid, self.data.device)
        rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[2])
        points = (i[:, None] + j).flatten(0, 1).index_select(0, torch.from_numpy(rows))
        points += k.index_select(0, torch.from_numpy(columns))
        return _interpolate(self.data, points[None, None], "bilinear", fill_value)[0, 0, 0].numpy()

    def sample_masks(self, labels: Tensor, grid: Grid) -> Tensor:
        """Resample this label map as one soft mask for each of the L values in `labels`.

        Returns:
            The fraction of each voxel that each label fills, shape (L, *grid.shape).
        """
        cropped = self.crop_to(grid, labels.device)
        return Volume(cropped.data == labels.view(-1, 1, 1, 1), cropped.grid).sample(grid, labels.device)


def compute_coverage_mask(source: Grid, grid: Grid, device: torch.device) -> Tensor:
    """Return a boolean tensor of shape (1, *grid.shape), True where `grid` is inside `source`."""
    return _is_inside(_compute_sampling_grid(source, grid, device))[None]


def reorient(data: Tensor, axes: str, expected: str) -> Tensor:
    """Permute and flip the last three dimensions of `data` from `axes` to `expected`, without interpolation."""
    order, flips = compute_reordering(axes, expected)
    batch_ndim = data.ndim - 3
    return data.permute(*range(batch_ndim), *(batch_ndim + axis for axis in order)).flip(
        [batch_ndim + axis for axis in flips]
    )


def subsample(voxels: np.ndarray, grid: Grid, strides: np.ndarray) -> tuple[np.ndarray, Grid]:
    """Keep every `strides`-th voxel along each axis, and return the result with its grid."""
    slices, grid = grid.subsample(strides)
    return np.ascontiguousarray(voxels[slices]), grid


def _interpolate(data: Tensor, points: Tensor, mode: str, fill_value: float) -> Tensor:
    # On a CPU, `grid_sample` parallelizes only over the batch dimension.
    chunks = points.unflatten(0, (math.gcd(len(points), _MAX_INTERPOLATION_CHUNKS), -1))
    values = grid_sample(data.float().expand(len(chunks), *data.shape), chunks, mode, "border", align_corners=False)
    return torch.where(_is_inside(points), values.movedim(0, 1).flatten(1, 2), fill_value)


def _compute_sampling_grid(source: Grid, grid: Grid, device: torch.device) -> Tensor:
    """Return each voxel's position in `source`, shape (*grid.shape, 3), in [-1, 1] and `grid_sample`'s axis order."""
    i, j, k = _compute_axis_offsets(source, grid, device)
    return (i[:, None] + j)[:, :, None] + k


def _compute_axis_offsets(source: Grid, grid: Grid, device: torch.device) -> tuple[Tensor, ...]:
    """Return one (size, 3) tensor per axis of `grid`: each index's contribution to the normalized position."""
    to_normalized = (np.linalg.inv(source.basis) * 2 / np.array(source.shape)[:, None])[::-1]
    origin = to_normalized @ (grid.to_millimeters((0, 0, 0)) - source.center)
    axis_offsets = [
        np.outer(np.arange(size), to_normalized @ grid.basis[:, axis]) for axis, size in enumerate(grid.shape)
    ]
    offsets = to_device(np.concatenate([axis_offsets[0] + origin, *axis_offsets[1:]], dtype=np.float32), device)
    return offsets.split(list(grid.shape))


def _is_inside(points: Tensor) -> Tensor:
    x, y, z = (points.abs() <= 1).unbind(-1)
    return x & y & z


def subsample_to_spacing(labels: np.ndarray, grid: Grid, spacing: float) -> tuple[np.ndarray, Grid]:
    """Subsample with the largest strides, at least 1, that give a voxel spacing of at most `spacing` mm."""
    return subsample(labels, grid, np.maximum(spacing // grid.spacing, 1).astype(int))
