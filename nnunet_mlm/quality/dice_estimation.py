"""Estimates a mask's Dice without ground truth, as exp(-weighted sum of its quality features)."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.points import compute_centroid
from nnunet_mlm.geometry.volume import subsample_to_spacing
from nnunet_mlm.prior.base import ShapePrior
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.quality.instances import OrganInstance, estimate_shared_scale, find_organ_instances
from nnunet_mlm.quality.plausibility import compute_position_plausibility

QualityFeatures = dict[str, float]
"""By feature name. Lower is better, and 0 is the minimum."""

LOW_SCORE = 0.7
# Subsampling keeps this many voxels along the edge of a cube with the smallest organ's volume.
_MIN_VOXELS_PER_EDGE = 20
_MIN_AGREEMENT = 0.02  # Keeps its logarithm finite.
# The size feature starts at this absolute z-score of log volume, and reaches its full value over the ramp.
_SIZE_Z_SCORE_THRESHOLD, _SIZE_Z_SCORE_RAMP = 1, 1.5
_SATURATING_BORDER_AREA = 0.2  # In the unit of `OrganInstance.border_area`.
_MIN_REPORTED_COST = 0.05
# For a mask alone, with its image, and with its probabilities too. `python -m benchmarks.quality` fits the last two.
SHAPE_WEIGHTS = {"base": 0.15, "shape": 0.24, "fragments": 2.42, "cut": 0.15, "small": 0.79, "place": 0.17}
IMAGE_WEIGHTS = {"base": 0.02, "shape": 1.69, "fragments": 0.6, "small": 0.17, "contrast": 0.53}
NETWORK_WEIGHTS = {"base": 0.0, "shape": 1.45, "fragments": 0.22, "small": 0.12, "contrast": 0.3, "uncertainty": 1.4}
_REASONS = {
    "shape": "unusual shape",
    "fragments": "fragmented",
    "cut": "cut by the scan's edge",
    "small": "wrong size (too small)",
    "large": "wrong size (too large)",
    "place": "wrong place",
    "contrast": "boundary not visible in the image",
    "uncertainty": "the network is uncertain",
}


class DiceEstimate(NamedTuple):
    """An estimated Dice from 0 to 1, with the causes of a low one."""

    score: float
    reason: str
    """Empty unless the score is below `LOW_SCORE`."""


def compute_quality_features(
    prior: ShapePrior, labels: np.ndarray, grid: Grid, label_mapping: dict[int, int]
) -> dict[int, QualityFeatures]:
    """Compute the features of each organ that `labels` (of shape `grid.shape`) contains, by label."""
    min_volume = min(prior.metadata.organs[index].volume for index in label_mapping)
    labels, grid = subsample_to_spacing(labels, grid, min_volume ** (1 / 3) / _MIN_VOXELS_PER_EDGE)
    instances = find_organ_instances(labels, grid, prior.metadata, label_mapping)
    if (scale := estimate_shared_scale(list(instances.values()))) != 1:
        grid = grid.transform(np.eye(3) / scale)
        instances = find_organ_instances(labels, grid, prior.metadata, label_mapping)
    analyses = prior.analyze_organs(labels, grid, label_mapping)
    present = {index: instances[label] for index, label in label_mapping.items() if label in instances}
    centers = {index: compute_centroid(instance.primary_mask, instance.grid) for index, instance in present.items()}
    scan_offset = _compute_shared_offset(centers, prior.metadata)
    features = {}
    for index, instance in present.items():
        label = label_mapping[index]
        plausibility = compute_position_plausibility(prior.metadata, index, centers[index] - scan_offset, grid)
        features[label] = _compute_instance_features(instance) | {"place": float(-np.log(plausibility))}
        if label in analyses:
            features[label]["shape"] = float(-np.log(max(analyses[label].agreement, _MIN_AGREEMENT)))
    return features


def _compute_shared_offset(centers: dict[int, np.ndarray], metadata: PriorMetadata) -> np.ndarray:
    """Return the organs' median displacement, which is due to the field of view. It needs three organs to be robust."""
    shifts = [
        center - [axis.median for axis in metadata.organs[index].position_in_scan] for index, center in centers.items()
    ]
    return np.median(shifts, 0) if len(shifts) > 2 else np.zeros(3)


def _compute_instance_features(instance: OrganInstance) -> QualityFeatures:
    primary_volume = np.count_nonzero(instance.primary_mask) * instance.scan_grid.voxel_volume
    ratio = instance.volume / instance.organ.volume
    # The upper bound on Dice against an organ of median volume. It counts only outside the typical volume range.
    ramp = np.clip((abs(instance.volume_z_score) - _SIZE_Z_SCORE_THRESHOLD) / _SIZE_Z_SCORE_RAMP, 0, 1)
    size_cost = -np.log(2 * min(ratio, 1) / (1 + ratio)) * ramp
    return {
        # Even a mask with no detectable error is seldom exact.
        "base": 1,
        "fragments": 1 - primary_volume / instance.volume,
        # Touching the border predicts errors, since leaks do so. The truncated amount does not.
        "cut": min(instance.border_area / _SATURATING_BORDER_AREA, 1) * (1 - instance.organ.border_fraction),
        "small": float(size_cost * (ratio < 1)),
        "large": float(size_cost * (ratio > 1)),
    }


def estimate_dice(features: Mapping[str, float] | None, weights: Mapping[str, float] | None = None) -> DiceEstimate:
    """Estimate one organ's Dice.

    Args:
        features: None if the organ is missing, which scores 0.
        weights: By feature name. The default is the fitted set for the available features.
    """
    if features is None:
        return DiceEstimate(0.0, "missing")
    if weights is None:
        weights = (
            NETWORK_WEIGHTS if "uncertainty" in features else IMAGE_WEIGHTS if "contrast" in features else SHAPE_WEIGHTS
        )
    costs = {name: weight * features.get(name, 0) for name, weight in weights.items()}
    # An oversized mask caps the score. In the sum, its stray components and atypical shape would count twice.
    score = float(np.exp(-max(sum(costs.values()), features.get("large", 0) + costs["base"])))
    costs["large"] = features.get("large", 0)
    if score >= LOW_SCORE:
        return DiceEstimate(score, "")
    del costs["base"]
    largest_cost, *others = sorted(costs, key=costs.__getitem__, reverse=True)
    reported = [largest_cost, *(name for name in others if costs[name] > _MIN_REPORTED_COST)]
    return DiceEstimate(score, "; ".join(_REASONS[name] for name in reported))
