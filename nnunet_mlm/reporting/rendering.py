"""Renders label maps as overlays in three planes, and as 3D surfaces. Each rendering is an RGB array."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib import colormaps
from scipy.ndimage import gaussian_filter, maximum_filter, minimum_filter
from scipy.spatial.transform import Rotation

from nnunet_mlm.geometry.boxes import compute_bounding_box
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume

SLICE_SIZE, SURFACE_SIZE = 360, 240
SLICE_COUNT = 5
# The normal, row and column axes. The patient's right is on the left, by radiological convention.
PLANES = {"axial": "SPL", "coronal": "PIL", "sagittal": "LIP"}
VIEW_ANGLES = {"3D, front": 0, "3D, back": 180}
_CPU = torch.device("cpu")
_PALETTE = np.array([colormaps["tab20"](index)[:3] for index in (*range(0, 14, 2), 16, 18, *range(1, 14, 2), 17, 19)])
_WINDOW_QUANTILES, _MIN_WINDOW_WIDTH = (0.01, 0.995), 1e-12
_FILL_OPACITY = 0.25  # Contours are opaque.
_FIELD_OF_VIEW_SCALE = 1.1
_SMOOTHING_SIGMA_VOXELS, _MIN_SMOOTHING_WEIGHT = 0.6, 1e-6
_LIGHT_DIRECTION = np.array([1, -0.4, -0.3])
_AMBIENT_BRIGHTNESS, _DIFFUSE_BRIGHTNESS = 0.3, 0.8


def get_label_color(labels: np.ndarray | int) -> np.ndarray:
    """Return each label's RGB color in [0, 1], on a new last axis."""
    return _PALETTE[(np.asarray(labels).astype(int) - 1) % len(_PALETTE)]


def render_plane(image: Volume | None, labels: Volume, plane: Grid) -> np.ndarray:
    """Render `labels` over `image`, on the square that the last two axes of `plane` span."""
    grid = plane.resize((1, SLICE_SIZE, SLICE_SIZE))
    return _overlay_labels(_sample_grayscale(image, grid), labels.sample(grid, _CPU, "nearest")[0, 0].numpy())


def _sample_grayscale(image: Volume | None, grid: Grid) -> np.ndarray:
    values = image.sample(grid, _CPU, fill_value=np.nan)[0, 0].numpy() if image else np.full(grid.shape[1:], np.nan)
    if np.isnan(values).all():
        return np.zeros(values.shape)
    low, high = np.nanquantile(values[::3, ::3], _WINDOW_QUANTILES)
    return np.nan_to_num((values - low) / max(high - low, _MIN_WINDOW_WIDTH)).clip(0, 1)


def _overlay_labels(grayscale: np.ndarray, labels: np.ndarray) -> np.ndarray:
    pixels, is_organ = np.repeat(_to_uint8(grayscale)[..., None], 3, -1), labels > 0
    is_contour = minimum_filter(labels, 3) != maximum_filter(labels, 3)
    opacity = np.where(is_contour[is_organ], 1, _FILL_OPACITY)[:, None]
    pixels[is_organ] = _to_uint8(
        grayscale[is_organ, None] * (1 - opacity) + get_label_color(labels[is_organ]) * opacity
    )
    return pixels


def render_surfaces(labels: Volume, focus_maps: Sequence[Volume]) -> list[np.ndarray]:
    """Render one view for each of `VIEW_ANGLES`.

    The field of view contains all organs of `focus_maps`, so that their renderings are comparable.
    """
    grids = [label_map.grid.crop(compute_bounding_box(label_map.data[0].numpy())) for label_map in focus_maps]
    corners = np.concatenate([grid.get_corners() for grid in grids])
    center, width = (corners.min(0) + corners.max(0)) / 2, _FIELD_OF_VIEW_SCALE * np.ptp(corners, axis=0).max()
    depth = SURFACE_SIZE // 2
    shape = (depth, SURFACE_SIZE, SURFACE_SIZE)
    cube = Grid.create_axis_aligned(shape, width / np.array(shape), PLANES["coronal"], center)
    renderings = []
    for degrees in VIEW_ANGLES.values():
        rotated_grid = cube.transform(Rotation.from_euler("z", degrees, degrees=True).as_matrix())
        voxels = _resample_axis_aligned(labels, rotated_grid)
        surface_indices = (voxels > 0).argmax(0)
        surface_labels = np.take_along_axis(voxels, surface_indices[None], 0)[0]
        # Without smoothing, the slices would appear as staircase artifacts.
        sigma = _SMOOTHING_SIGMA_VOXELS * labels.grid.spacing.max() / (width / SURFACE_SIZE)
        weight = gaussian_filter((surface_labels > 0).astype(float), sigma).clip(min=_MIN_SMOOTHING_WEIGHT)
        depth_map = gaussian_filter(surface_indices * (surface_labels > 0) * SURFACE_SIZE / depth, sigma) / weight
        brightness = _compute_brightness(depth_map) * (surface_labels > 0)
        renderings.append(_to_uint8(get_label_color(surface_labels) * brightness[..., None]))
    return renderings


def _compute_brightness(depth_map: np.ndarray) -> np.ndarray:
    """Return the ambient plus Lambertian brightness of a depth map, whose values are in pixels."""
    row_slope, column_slope = np.gradient(depth_map)
    normals = np.stack([np.ones_like(depth_map), row_slope, column_slope], axis=-1)
    cosine = normals @ _LIGHT_DIRECTION / (np.linalg.norm(normals, axis=-1) * np.linalg.norm(_LIGHT_DIRECTION))
    return _AMBIENT_BRIGHTNESS + _DIFFUSE_BRIGHTNESS * cosine.clip(min=0)


def _resample_axis_aligned(labels: Volume, grid: Grid) -> np.ndarray:
    """Nearest-neighbor resampling between grids with parallel axes. It is separable, and so far faster in 3D."""
    increments = np.linalg.solve(labels.grid.basis, grid.basis)
    origin, order = labels.grid.to_indices(grid.to_millimeters((0, 0, 0))), np.abs(increments).argmax(0)
    voxels = np.pad(labels.data[0].numpy().transpose(order), 1)
    for axis in (2, 1, 0):
        indices = origin[order[axis]] + increments[order[axis], axis] * np.arange(grid.shape[axis])
        voxels = voxels.take(indices.round().astype(int) + 1, axis, mode="clip")
    return voxels


def _to_uint8(pixels: np.ndarray) -> np.ndarray:
    return (pixels.clip(0, 1) * 255).astype(np.uint8)
