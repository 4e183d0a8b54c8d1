"""Bounding boxes."""

import numpy as np
from scipy.ndimage import find_objects

from nnunet_mlm.geometry.grid import Box, Grid

_DEFAULT_CUBE_MARGIN = 0.1
_MAX_RUN_FRACTION = 0.05  # Of the voxel count. A noisier label map is faster voxel by voxel.


def compute_bounding_box(mask: np.ndarray) -> Box:
    """Return the bounding box of the positive values, or of the entire array if there are none."""
    # Each step reads memory in order, which makes this twenty times as fast as nnU-Net's.
    values = mask.view(np.uint8) if mask.dtype == bool else mask
    box = []
    for size in mask.shape:
        indices = np.flatnonzero(values.max(tuple(range(1, values.ndim))) > 0)
        box.append(slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, size))
        values = values[box[-1]].max(0)
    return tuple(box)


def offset_box(outer: Box, inner: Box) -> Box:
    """Convert `inner`, which indexes the crop `outer`, to indices of the uncropped array."""
    return tuple(
        slice(outer_span.start + inner_span.start, outer_span.start + inner_span.stop)
        for outer_span, inner_span in zip(outer, inner, strict=True)
    )


def pad_box(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    """Grow `box` by `margin` voxels in each direction, clipped to an array of `shape`."""
    spans = zip(box, shape, strict=True)
    return tuple(slice(max(0, span.start - margin), min(size, span.stop + margin)) for span, size in spans)


def compute_label_boxes(labels: np.ndarray) -> dict[int, Box]:
    """Return the bounding box of each positive value in `labels`."""
    outer = compute_bounding_box(labels)
    cropped = labels[outer]
    # Only the runs along the last axis are visited, which is many times faster than visiting every voxel.
    is_run_start = np.ones(cropped.shape, bool)
    np.not_equal(cropped[..., 1:], cropped[..., :-1], out=is_run_start[..., 1:])
    if np.count_nonzero(is_run_start) > _MAX_RUN_FRACTION * cropped.size:
        return {label: offset_box(outer, box) for label, box in enumerate(find_objects(cropped), 1) if box}
    starts = np.flatnonzero(is_run_start)
    firsts = np.unravel_index(starts, cropped.shape)
    lasts = (*firsts[:-1], firsts[-1] + np.diff(starts, append=cropped.size) - 1)
    values, indices = np.unique(cropped[firsts], return_inverse=True)
    minima, maxima = np.full((labels.ndim, len(values)), cropped.size), np.zeros((labels.ndim, len(values)), int)
    for axis in range(labels.ndim):
        np.minimum.at(minima[axis], indices, firsts[axis])
        np.maximum.at(maxima[axis], indices, lasts[axis])
    return {
        int(value): offset_box(outer, tuple(map(slice, start, stop)))
        for value, start, stop in zip(values, minima.T.tolist(), (maxima.T + 1).tolist(), strict=True)
        if value > 0
    }


def compute_bounding_cube(mask: np.ndarray, grid: Grid, size: int, margin: float = _DEFAULT_CUBE_MARGIN) -> Grid:
    """Return an axis-aligned cubic grid that encloses `mask`.

    Args:
        grid: The grid of `mask`.
        size: The cube's edge length in voxels.
        margin: The padding at each face, as a fraction of the mask's largest extent.
    """
    corners = grid.crop(compute_bounding_box(mask)).get_corners()
    extent = np.ptp(corners, axis=0).max() * (1 + 2 * margin)
    return Grid.create_axis_aligned((size,) * 3, extent / size, center=corners.mean(0))
