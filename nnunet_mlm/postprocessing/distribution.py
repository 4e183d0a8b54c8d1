"""Detects the cases and organs that lie outside a prior's training distribution."""

import numpy as np
from scipy.spatial.transform import Rotation

from nnunet_mlm.geometry.grid import MM3_PER_ML
from nnunet_mlm.postprocessing.components import OrganComponents, estimate_origin
from nnunet_mlm.postprocessing.edits import MAX_STRAY_FRACTION
from nnunet_mlm.prior.base import OrganAnalysis

MAX_VOLUME_RATIO = 2.0
# Dice between an organ and its reconstruction.
MIN_AGREEMENT = 0.7
# In edge lengths of a cube with the median volume of the case's organs.
MAX_DISPLACEMENT = 1.2
MAX_ROTATION_DEGREES = 25.0
# Second singular value of the organs' positions over the first. Collinear positions determine no rotation.
MIN_LAYOUT_ASPECT = 0.25
MIN_SPARSE_SLICE_COUNT = 2


def describe_sparse_labels(organs: dict[int, OrganComponents]) -> str | None:
    """Return a reason if most of `organs` are labeled in separate slices only, else None."""
    sparse_count = sum(any(_is_sparse(components, axis) for axis in range(3)) for components in organs.values())
    return "only some slices are labeled" if sparse_count > len(organs) / 2 else None


def _is_sparse(components: OrganComponents, axis: int) -> bool:
    regions = components.primary + components.extra
    slices = [region for region in regions if region.mask.shape[axis] == 1]
    slice_count = len({region.box[axis].start for region in slices})
    sliced_volume, volume = (sum(region.volume for region in group) for group in (slices, regions))
    return slice_count >= MIN_SPARSE_SLICE_COUNT and sliced_volume > volume / 2


def compute_rotation_degrees(organs: dict[int, OrganComponents]) -> float:
    """Return the angle of the rotation that best aligns the centroids of `organs` with the prior's layout.

    A mirrored layout gives a large angle. The result is 0 if the organs are too few or collinear.
    """
    if len(organs) < 3:
        return 0.0
    actual = np.array([components.centroid for components in organs.values()])
    expected = np.array([components.organ.relative_position for components in organs.values()])
    actual, expected = actual - actual.mean(0), expected - expected.mean(0)
    for positions in (actual, expected):
        singular_values = np.linalg.svd(positions, compute_uv=False)
        if singular_values[1] <= MIN_LAYOUT_ASPECT * singular_values[0]:
            return 0.0
    return float(np.degrees(Rotation.align_vectors(actual, expected)[0].magnitude()))


def describe_unusual_organs(organs: dict[int, OrganComponents], analyses: dict[int, OrganAnalysis]) -> dict[int, str]:
    """Compare each organ's volume, position and shape with the prior's.

    Args:
        organs: One case's components, by label value.
        analyses: The prior's reconstructions, by label value. If empty, shapes are not compared.

    Returns:
        A reason for each organ that is out of distribution, by label value.
    """
    origin = estimate_origin(list(organs.values()))
    max_distance = MAX_DISPLACEMENT * np.median([components.organ.volume for components in organs.values()]) ** (1 / 3)
    reasons = {}
    for label, components in organs.items():
        ratio = components.volume / components.organ.volume
        distance = np.linalg.norm(components.centroid - origin - components.organ.relative_position)
        # The field of view explains a small volume, and shifts the centroid.
        is_truncated = bool(components.border_faces)
        extra_volume = max((region.volume for region in components.extra), default=0)
        if ratio > MAX_VOLUME_RATIO or (ratio < 1 / MAX_VOLUME_RATIO and not is_truncated):
            reasons[label] = f"volume is {ratio:.2g} times the prior's median"
        elif distance > max_distance + is_truncated * components.organ.volume ** (1 / 3) / 2:
            reasons[label] = f"centroid is {distance:.0f} mm from the expected position"
        elif extra_volume > MAX_STRAY_FRACTION * components.volume / len(components.primary):
            reasons[label] = f"has an additional component of {extra_volume / MM3_PER_ML:.1f} mL"
        elif label in analyses and (agreement := analyses[label].agreement) < MIN_AGREEMENT:
            reasons[label] = f"Dice with the prior's reconstruction is {agreement:.2f}"
    return reasons


def describe_unusual_case(organs: dict[int, OrganComponents], unusual_count: int) -> str | None:
    """Return a reason if the case as a whole is out of distribution, else None.

    Args:
        organs: The case's components, by label value.
        unusual_count: How many of `organs` are out of distribution.
    """
    if (degrees := compute_rotation_degrees(organs)) > MAX_ROTATION_DEGREES:
        return f"the organ layout is mirrored, or rotated by {degrees:.0f} degrees"
    if unusual_count > len(organs) / 2:
        return f"{unusual_count} of {len(organs)} organs are out of distribution"
    return None
