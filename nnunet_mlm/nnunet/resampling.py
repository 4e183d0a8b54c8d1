"""nnU-Net's default image resampling, computed one axis at a time. A spline is separable, so the result is the same."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from scipy.ndimage import zoom

_SPLINE_ORDER = 3
_MIN_WEIGHT = 1e-12  # Smaller weights give denormal products, which are slow on a CPU.


def uses_default_resampling(configuration: dict[str, Any], kind: str, order: int) -> bool:
    """Return whether `resampling_fn_{kind}` is nnU-Net's spline of `order`, with the nearest of thick slices."""
    options = configuration[f"resampling_fn_{kind}_kwargs"]
    values = (configuration[f"resampling_fn_{kind}"], *map(options.get, ("is_seg", "order", "order_z")))
    is_default_threshold = "separate_z_anisotropy_threshold" not in options
    return is_default_threshold and values == ("resample_data_or_seg_to_shape", False, order, 0)


def find_thick_axis(options: dict[str, Any], spacing: Sequence[float], new_spacing: Sequence[float]) -> int | None:
    """Return the axis along which nnU-Net's resampler, with the keyword arguments `options`, does not interpolate."""
    return determine_do_sep_z_and_axis(options.get("force_separate_z", False), spacing, new_spacing)[1]


def compute_source_coordinates(source_size: int, target_size: int, *, nearest: bool) -> np.ndarray:
    """Return each target voxel's source coordinate. nnU-Net uses `nearest` between thick slices."""
    coordinates = (source_size / target_size * (np.arange(target_size) + 0.5) - 0.5).clip(0, source_size - 1)
    return np.floor(coordinates + 0.5) if nearest else coordinates


def resample_image(
    options: dict[str, Any],
    image: np.ndarray,
    new_shape: Sequence[int],
    spacing: Sequence[float],
    new_spacing: Sequence[float],
) -> np.ndarray:
    """Resample the float32 `image` (C, X, Y, Z) to `new_shape`, and clip the spline's overshoot as nnU-Net does."""
    thick_axis, data = find_thick_axis(options, spacing, new_spacing), torch.from_numpy(image)
    spline_axes = [axis for axis in range(3) if axis != thick_axis]
    if thick_axis is not None:
        indices = compute_source_coordinates(image.shape[thick_axis + 1], new_shape[thick_axis], nearest=True)
        data = data.index_select(thick_axis + 1, torch.from_numpy(indices).long())
    minimum, maximum = (reduce(data, [axis + 1 for axis in spline_axes], True) for reduce in (torch.amin, torch.amax))
    # Shrinking first leaves the fewest voxels for the other axes.
    for axis in sorted(spline_axes, key=lambda axis: new_shape[axis] / image.shape[axis + 1]):
        if (size := image.shape[axis + 1]) != new_shape[axis]:
            weights = zoom(np.eye(size), (1, new_shape[axis] / size), None, _SPLINE_ORDER, "nearest", grid_mode=True)
            weights = torch.from_numpy(weights * (np.abs(weights) > _MIN_WEIGHT)).float()
            data = (data.movedim(axis + 1, -1) @ weights).movedim(-1, axis + 1)
    return data.clamp(minimum, maximum).contiguous().numpy()


class FastConfigurationManager(ConfigurationManager):
    """Gives nnU-Net's preprocessor `resample_image`. Without labels, it does not resample the mask of zero voxels."""

    def __init__(self, configuration: dict[str, Any], *, has_labels: bool) -> None:
        super().__init__(configuration)
        self.has_labels = has_labels

    @property
    def resampling_fn_data(self) -> Callable[..., np.ndarray]:
        if not uses_default_resampling(self.configuration, "data", _SPLINE_ORDER):
            return super().resampling_fn_data
        return partial(resample_image, self.configuration["resampling_fn_data_kwargs"])

    @property
    def resampling_fn_seg(self) -> Callable[..., np.ndarray]:
        if self.has_labels:
            return super().resampling_fn_seg
        return lambda _, new_shape, *spacings: np.zeros((1, *new_shape), np.int8)
