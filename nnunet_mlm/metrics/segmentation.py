"""Dice, surface Dice and HD95 of predicted label maps against references."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from nnunet_mlm.errors import map_collecting_errors
from nnunet_mlm.geometry.boxes import compute_bounding_box
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.points import find_nonzero_indices
from nnunet_mlm.io.discovery import find_masks
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.labels.matching import Aliases, group_organs
from nnunet_mlm.metrics.overlap import compute_dice

Scores = dict[str, dict[str, float]]
"""By case, then by organ."""

_HAUSDORFF_PERCENTILE = 95
# Headers round their spacing, which must not decide whether a voxel at exactly the tolerance counts.
_TOLERANCE_EPSILON_MM = 1e-4


class MaskPair(NamedTuple):
    """One organ's predicted and reference boolean masks, cropped to their joint bounding box."""

    predicted: np.ndarray
    reference: np.ndarray
    spacing: np.ndarray
    diagonal_mm: float
    """The reference image's diagonal, which no surface distance can exceed."""

    @property
    def dice(self) -> float:
        """The Dice coefficient, or NaN if both masks are empty."""
        return compute_dice(self.predicted, self.reference)

    def compute_surface_metrics(self, tolerance: float) -> tuple[float, float]:
        """Compute the surface Dice and HD95.

        Returns:
            The fraction of both surfaces' voxels within `tolerance` mm of the other surface, and HD95 in mm.
            If one mask is empty, they are 0 and `diagonal_mm`. If both are, NaN and NaN.
        """
        if not (self.predicted.any() and self.reference.any()):
            return self.dice, self.diagonal_mm if self.predicted.any() or self.reference.any() else float("nan")
        # On a liver-sized pair from a 512x512x300 scan, already cropped, MONAI 1.6 gives the same values in 4 times the
        # CPU time. `surface-distance` 0.1 takes 6 times as long, and weights by surface area, a different definition.
        predicted, reference = (find_nonzero_indices(_extract_surface(mask)) * self.spacing for mask in self[:2])
        distances = [
            KDTree(target_points, balanced_tree=False).query(query_points, workers=-1)[0]
            for query_points, target_points in ((predicted, reference), (reference, predicted))
        ]
        is_within_tolerance = np.concatenate(distances) <= tolerance + _TOLERANCE_EPSILON_MM
        hd95 = max(np.percentile(directed, _HAUSDORFF_PERCENTILE) for directed in distances)
        return float(is_within_tolerance.mean()), float(hd95)


def _extract_surface(mask: np.ndarray) -> np.ndarray:
    """Return the voxels of `mask` that have a background 6-neighbor. scipy's erosion is much slower."""
    interior = np.zeros_like(mask)
    interior[1:-1, 1:-1, 1:-1] = True
    for axis in range(3):
        interior_view, mask_view = np.moveaxis(interior, axis, 0)[1:-1], np.moveaxis(mask, axis, 0)
        interior_view &= mask_view[:-2] & mask_view[2:]
    return mask > interior


def extract_mask_pairs(
    predicted: np.ndarray,
    reference: np.ndarray,
    grid: Grid,
    values: Mapping[str, tuple[list[int], list[int]]],
    ignore: int | None = None,
) -> dict[str, MaskPair]:
    """Crop each organ from two label maps on `grid`.

    Args:
        values: For each organ, its label values in `predicted` and in `reference`. Either list may be empty.
        ignore: The value in `reference` of the voxels that do not count.
    """
    if ignore is not None:
        predicted = predicted * (reference != ignore)
    foreground_box = compute_bounding_box(predicted | reference)
    diagonal_mm = float(np.linalg.norm(grid.extent))
    pairs = {}
    for name, (predicted_values, reference_values) in values.items():
        masks = (
            _select_values(predicted[foreground_box], predicted_values),
            _select_values(reference[foreground_box], reference_values),
        )
        box = compute_bounding_box(masks[0] | masks[1])
        pairs[name] = MaskPair(masks[0][box].copy(), masks[1][box].copy(), grid.spacing, diagonal_mm)
    return pairs


def _select_values(labels: np.ndarray, values: list[int]) -> np.ndarray:
    mask = np.zeros(labels.shape, bool)
    for value in values:
        mask |= labels == value
    return mask


def score_directory(
    predictions: Path, labels: LabelSet, references: Path, reference_labels: LabelSet, aliases: Aliases | None = None
) -> Scores:
    """Compute Dice on each scan's original grid, for the cases and organs that both directories have.

    Returns:
        Scores under the predictions' organ names. Organs that `aliases` merge all get the Dice of their union.
    """
    files, reference_files = find_masks(predictions), find_masks(references)
    values = {
        name: (labels.get_region_values(group.other_names), reference_labels.get_region_values(group.names))
        for group in group_organs(reference_labels.regions, labels.regions, aliases)
        for name in group.other_names
    }

    def score_case(case: str) -> dict[str, float]:
        reader, reference = VolumeReader.open(files[case]), VolumeReader.open(reference_files[case])
        reader.check_same_grid(reference)
        predicted_labels, true_labels = reader.read_labels(reference.axes), reference.read_labels()
        pairs = extract_mask_pairs(predicted_labels, true_labels, reference.grid, values, reference_labels.ignore)
        return {name: pair.dice for name, pair in pairs.items()}

    cases = [case for case in files if case in reference_files]
    return dict(zip(cases, map_collecting_errors(score_case, cases), strict=True))


def compute_nan_mean(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    valid_values = [value for value in values if not np.isnan(value)]
    return float(np.mean(valid_values)) if valid_values else float("nan")


def compute_organ_means(scores: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return each organ's mean over cases, and omit the organs that have only NaN."""
    names = dict.fromkeys(name for organs in scores.values() for name in organs)
    means = {name: compute_nan_mean(organs.get(name, np.nan) for organs in scores.values()) for name in names}
    return {name: mean for name, mean in means.items() if not np.isnan(mean)}


def compute_overall_mean(scores: Scores) -> float:
    """Return the mean over cases and then over organs, as in nnU-Net's evaluator."""
    return compute_nan_mean(compute_organ_means(scores).values())
