"""The plausibility of a mask's volume and position under the prior's organ statistics."""

import cc3d
import numpy as np

from nnunet_mlm.geometry.components import label_components
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.prior.metadata import PriorMetadata, RobustStatistics

_HALF_PLAUSIBILITY_Z_SCORE = 2
_MAX_SCALED_DISTANCE = 3  # Gives a minimum plausibility of 0.1.
_MAX_SCAN_EXTENT_RATIO = 2.5
_SIZE_EXPONENT, _POSITION_EXPONENT = 0.05, 0.15


def compute_plausibility(values: np.ndarray, statistics: RobustStatistics) -> np.ndarray:
    """Return 1 at the median, with a heavy, bounded tail, since the target's field of view can differ widely."""
    distance = np.abs(values - statistics.median) / statistics.deviation / _HALF_PLAUSIBILITY_Z_SCORE
    return 1 / (1 + np.minimum(distance, _MAX_SCALED_DISTANCE) ** 2)


def compute_position_plausibility(metadata: PriorMetadata, index: int, centers: np.ndarray, scan: Grid) -> np.ndarray:
    """Return a value from 0 to 1 for each of `centers` (..., 3), in millimeters, as the centroid of organ `index`."""
    # The scan's center is uninformative on an axis that is far longer than in training, as in a whole-body scan.
    informative_axes = scan.extent < _MAX_SCAN_EXTENT_RATIO * np.array(metadata.scan_extent or scan.extent)
    offsets = np.moveaxis(centers - scan.center, -1, 0)
    axis_plausibilities = map(compute_plausibility, offsets, metadata.organs[index].position_in_scan)
    return np.prod(
        [value**is_informative for value, is_informative in zip(axis_plausibilities, informative_axes, strict=True)], 0
    )


def select_plausible_components(
    mask: np.ndarray, grid: Grid, scan: Grid, metadata: PriorMetadata, index: int
) -> tuple[np.ndarray, float]:
    """Select the connected components of `mask` that best match the prior's organ `index`.

    Args:
        mask: Boolean and nonempty, of shape `grid.shape`.
        scan: The whole scan's grid, of which `grid` is a crop.

    Returns:
        The mask of the selected components, and its plausibility from 0 to 1.
    """
    organ, component_map = metadata.organs[index], label_components(mask, connectivity=6)
    statistics = cc3d.statistics(component_map)
    volumes = statistics["voxel_counts"][1:] * grid.voxel_volume
    centers = grid.to_millimeters(statistics["centroids"][1:])
    # The largest component can be a false positive: an endorectal coil is as round as a prostate, but posterior.
    scores = np.minimum(volumes / organ.volume, 1)
    if organ.component_count == 1:
        scores = (
            scores
            * compute_plausibility(np.log(volumes), organ.log_volume)
            * compute_position_plausibility(metadata, index, centers, scan)
        )
    selected = np.argsort(-scores, kind="stable")[: organ.component_count]
    selected_mask = np.logical_or.reduce([component_map == int(component) + 1 for component in selected])
    size_plausibility = compute_plausibility(np.asarray(np.log(volumes[selected].sum())), organ.log_volume)
    centroid = np.average(centers[selected], 0, volumes[selected])
    position_plausibility = compute_position_plausibility(metadata, index, centroid, scan)
    return selected_mask, float(size_plausibility**_SIZE_EXPONENT * position_plausibility**_POSITION_EXPONENT)
