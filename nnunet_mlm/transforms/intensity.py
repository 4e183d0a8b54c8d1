"""Scale-invariant intensity operations. Each treats the first axis of (N, X, Y, Z) as independent channels."""

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.runtime.devices import to_device

_QUANTILE_SAMPLE_COUNT = 20_000
# Air lies below a threshold this far from the 0.5th percentile towards the mean.
_AIR_THRESHOLD_FRACTION = 0.15
_MIN_KNOT_DISTANCE = 1e-5
_MIN_SIGMA = 1e-3
_MIN_LOG_WEIGHT = -30  # Smaller weights become denormal, which is slow on a CPU.
# The weight of the global mean in the bias field, which keeps it finite where there is no tissue.
_BIAS_FIELD_REGULARIZATION = 0.01
_EPSILON = 1e-6


def compute_tissue_quantiles(image: Tensor, fractions: np.ndarray) -> Tensor:
    """Compute quantiles of all voxels but air and padding.

    Args:
        image: Shape (N, X, Y, Z).
        fractions: Shape (Q,) or (N, Q), from 0 to 1.

    Returns:
        Shape (N, Q).
    """
    values = image.flatten(1)
    values = values[:, :: values.shape[1] // _QUANTILE_SAMPLE_COUNT // 2 * 2 + 1].sort().values
    last = values.shape[1] - 1
    air_threshold = torch.lerp(values[:, last // 200], values.mean(1), _AIR_THRESHOLD_FRACTION)
    first = (values < air_threshold[:, None]).sum(1, keepdim=True)
    return values.gather(1, (first + to_device(fractions, image.device) * (last - first)).long())


def get_channel_minimum(image: Tensor) -> Tensor:
    """Reduce (..., X, Y, Z) to (..., 1, 1, 1)."""
    return image.amin((-3, -2, -1), keepdim=True)


def standardize(image: Tensor) -> Tensor:
    """Return the z-scores of each channel of (..., X, Y, Z)."""
    deviation, mean = torch.std_mean(image, (-3, -2, -1), keepdim=True)
    return (image - mean) / deviation.clamp(min=_EPSILON)


def apply_curve(image: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """Map `image` (N, X, Y, Z) piecewise linearly from `knots` (N, K) to `values` (N, K), constant beyond them."""
    mapped = values[:, :1, None, None].expand_as(image)
    increments, widths = values.diff(), knots.diff().clamp(min=_MIN_KNOT_DISTANCE)
    for start, width, increment in zip(knots.T, widths.T, increments.T, strict=False):
        fraction = ((image - start.view(-1, 1, 1, 1)) / width.view(-1, 1, 1, 1)).clamp_(0, 1)
        mapped = torch.addcmul(mapped, fraction, increment.view(-1, 1, 1, 1))
    return mapped


def apply_gaussian_blur(image: Tensor, sigmas: np.ndarray) -> Tensor:
    """Blur `image` (N, X, Y, Z), with the kernel renormalized at the borders.

    Args:
        sigmas: In voxels for each axis, shape (3,) or (N, 3).
    """
    widths = to_device(np.maximum(sigmas, _MIN_SIGMA).astype(np.float32).reshape(-1, 3), image.device)
    for axis, width in enumerate(widths.T, 1):
        indices = torch.arange(image.shape[axis], device=image.device)
        distances = (indices[:, None] - indices) / width[:, None, None]
        weights = (-0.5 * distances**2).clamp(min=_MIN_LOG_WEIGHT).softmax(1)
        lines = image.movedim(axis, -1)
        image = (lines.flatten(1, 2) @ weights).view(lines.shape).movedim(-1, axis)
    return image


def correct_bias_field(image: Tensor, width: float, spacing: np.ndarray) -> Tensor:
    """Divide `image` (N, X, Y, Z) by its mean tissue intensity within about `width` millimeters."""
    above_air = image - get_channel_minimum(image)
    tissue = (image >= compute_tissue_quantiles(image, np.zeros(1))[..., None, None]).float()
    sigmas = width / spacing
    total = apply_gaussian_blur(above_air * tissue, sigmas) + _BIAS_FIELD_REGULARIZATION * above_air.mean()
    bias_field = total / (apply_gaussian_blur(tissue, sigmas) + _BIAS_FIELD_REGULARIZATION)
    return above_air / bias_field.clamp(min=_EPSILON)
