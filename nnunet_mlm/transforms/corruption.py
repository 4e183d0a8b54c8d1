"""Simulates the errors of segmentation networks on correct label maps."""

import numpy as np
import torch
from torch.nn.functional import interpolate

from nnunet_mlm.geometry.boxes import compute_bounding_box

# A label map's severity is uniform up to this, and scales the rate of every kind of error.
_MAX_SEVERITY = 1.6
_MAX_CORRUPTED_ORGANS = 16

# The noise that perturbs each ellipsoid's surface.
_NOISE_WAVELENGTH_RANGE = (2, 5)  # In voxels.
_NOISE_AMPLITUDE_RANGE = (0.05, 0.3)
_NOISE_GAIN = 1.8  # Restores about the unit variance that interpolation reduces.
_SHEAR_STD = 0.25

# False-positive components. The maximum radius is the base, in voxels, plus the scale times the organ's radius.
_ISLAND_POSITION_RANGE = (0.1, 0.9)  # Fractions of the label map's shape.
_ISLAND_BASE_RADIUS = 3
_ISLAND_RADIUS_SCALE = 0.6

# Errors at the organ itself. Lengths are in radii of a sphere with the organ's volume.
_ERROR_RATE = 1.5
_ERROR_PROBABILITIES = {"missing": 0.5, "leak": 0.35, "swap": 0.15}
_ERROR_OFFSET_STD = 0.45
_ERROR_RADIUS_RANGE = (0.3, 1.3)
_LEAK_OVERWRITE_PROBABILITY = 0.3  # That a leak also covers other organs.
_HOLE_PROBABILITY = 0.15
_HOLE_THRESHOLD_RANGE = (-0.7, 1.2)  # In standard deviations of the noise.

_TRUNCATION_PROBABILITY = 0.25  # For each axis.
_TRUNCATION_RANGE = (-0.25, 0.3)  # The fraction of the foreground's extent that is removed at each end.


def corrupt_labels(labels: np.ndarray, organ_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `labels` with missing regions, leaks, islands and swapped labels, at a random severity.

    Args:
        labels: Label map of shape (X, Y, Z), with values from 0 to `organ_count`.
    """
    corrupted = labels.copy()
    severity = rng.uniform(0, _MAX_SEVERITY)
    noise = _sample_smooth_noise(labels.shape, rng.uniform(*_NOISE_WAVELENGTH_RANGE), rng)
    noise = noise * rng.uniform(*_NOISE_AMPLITUDE_RANGE)
    for label in rng.permutation(organ_count)[:_MAX_CORRUPTED_ORGANS] + 1:
        voxels = np.flatnonzero(labels == label)
        radius = (3 * len(voxels) / (4 * np.pi)) ** (1 / 3)
        for _ in range(rng.poisson(severity)):  # Islands.
            center = rng.uniform(*_ISLAND_POSITION_RANGE, 3) * labels.shape
            island_radius = rng.uniform(1, _ISLAND_BASE_RADIUS + _ISLAND_RADIUS_SCALE * radius)
            box, ellipsoid = _sample_ellipsoid(center, island_radius, noise, rng)
            corrupted[box][ellipsoid & (corrupted[box] == 0)] = label
        if not len(voxels):
            continue
        error_count = rng.poisson(_ERROR_RATE * severity)
        for error in rng.choice(list(_ERROR_PROBABILITIES), error_count, p=list(_ERROR_PROBABILITIES.values())):
            center = np.unravel_index(rng.choice(voxels), labels.shape) + rng.normal(0, _ERROR_OFFSET_STD * radius, 3)
            box, ellipsoid = _sample_ellipsoid(center, radius * rng.uniform(*_ERROR_RADIUS_RANGE), noise, rng)
            if error == "leak":
                corrupted[box][ellipsoid & ((labels[box] == 0) | (rng.random() < _LEAK_OVERWRITE_PROBABILITY))] = label
            else:
                new_label = 0 if error == "missing" else rng.integers(organ_count) + 1
                corrupted[box][ellipsoid & (labels[box] == label)] = new_label
        if rng.random() < _HOLE_PROBABILITY * severity:  # Scattered holes, as an unfamiliar texture causes.
            threshold = noise.std() * rng.uniform(*_HOLE_THRESHOLD_RANGE)
            corrupted[(corrupted == label) & (np.flip(noise) > threshold)] = 0
    return corrupted


def sample_voxel_mask(labels: np.ndarray, mask_ratio: float, patch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Mask each foreground patch of `labels` (X, Y, Z) with probability `mask_ratio`. Return the voxel mask."""
    counts = [size // patch_size for size in labels.shape]
    is_foreground = labels.reshape(counts[0], patch_size, counts[1], patch_size, counts[2], patch_size).any((1, 3, 5))
    return np.kron(is_foreground & (rng.random(counts) < mask_ratio), np.ones((patch_size,) * 3, bool))


def sample_truncation_mask(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the voxels of `labels` (X, Y, Z) outside a random smaller field of view, which can truncate organs."""
    outside = np.zeros(labels.shape, bool)
    for axis, extent in enumerate(compute_bounding_box(labels > 0)):
        margins = rng.uniform(*_TRUNCATION_RANGE, 2) * (extent.stop - extent.start)
        start, stop = margins * (1, -1) + (extent.start, extent.stop)
        indices = np.arange(labels.shape[axis])
        if rng.random() < _TRUNCATION_PROBABILITY:
            np.moveaxis(outside, axis, 0)[(indices < start) | (indices >= stop)] = True
    return outside


def _sample_smooth_noise(shape: tuple[int, ...], wavelength: float, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.standard_normal([int(size / wavelength) + 2 for size in shape], np.float32)
    return interpolate(torch.from_numpy(coarse)[None, None], shape, mode="trilinear")[0, 0].numpy() * _NOISE_GAIN


def _sample_ellipsoid(
    center: np.ndarray, radius: float, noise: np.ndarray, rng: np.random.Generator
) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return a box, and in it the mask of a sheared ellipsoid whose surface is perturbed by `noise`."""
    start = np.clip(center - 2 * radius, 0, np.subtract(noise.shape, 1)).astype(int)
    box = tuple(map(slice, start, np.clip(center + 2 * radius + 1, start + 1, noise.shape).astype(int)))
    offsets = [
        (indices - coordinate).astype(np.float32) for indices, coordinate in zip(np.ogrid[box], center, strict=True)
    ]
    shear = ((np.eye(3) + rng.normal(0, _SHEAR_STD, (3, 3))) / radius).astype(np.float32)
    distance = np.sqrt(sum((row[0] * offsets[0] + row[1] * offsets[1] + row[2] * offsets[2]) ** 2 for row in shear))
    return box, distance + noise[box] < 1
