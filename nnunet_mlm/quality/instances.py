"""A label map's organs, each cropped to its bounding box, so that the cost depends on their size only."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.distance import pdist

from nnunet_mlm.geometry.boxes import compute_label_boxes
from nnunet_mlm.geometry.components import label_components
from nnunet_mlm.geometry.grid import Box, Grid
from nnunet_mlm.geometry.points import compute_centroid
from nnunet_mlm.prior.metadata import OrganStatistics, PriorMetadata

_MIN_SCALED_ORGAN_COUNT = 3
# Of linear scales: the least that counts as a change, and the most by which its two estimates can differ.
_MIN_LOG_SCALE, _MAX_LOG_SCALE_DIFFERENCE = 0.1, 0.15


@dataclass(frozen=True)
class OrganInstance:
    """One organ's boolean `mask` in `box` of the grid `scan`, with the prior's statistics for it."""

    organ: OrganStatistics
    mask: np.ndarray
    box: Box
    scan_grid: Grid

    @property
    def grid(self) -> Grid:
        """The grid of `mask`."""
        return self.scan_grid.crop(self.box)

    @cached_property
    def volume(self) -> float:
        """In cubic millimeters."""
        return np.count_nonzero(self.mask) * self.scan_grid.voxel_volume

    @cached_property
    def components(self) -> tuple[np.ndarray, np.ndarray]:
        """The connected components, numbered from 1, and each one's fraction of the volume."""
        component_map = label_components(self.mask)
        sizes = np.bincount(component_map[self.mask])[1:] if component_map.max() > 1 else np.ones(1)
        return component_map, sizes / sizes.sum()

    @cached_property
    def primary_mask(self) -> np.ndarray:
        """The mask of the `organ.component_count` largest components."""
        component_map, fractions = self.components
        if len(fractions) <= self.organ.component_count:
            return self.mask
        largest = np.argsort(-fractions)[: self.organ.component_count]
        return np.logical_or.reduce([component_map == int(index) + 1 for index in largest])

    @cached_property
    def border_area(self) -> float:
        """The area on the scan's border, in faces of a cube with the instance's volume."""
        area = 0.0
        for axis, (extent, size) in enumerate(zip(self.box, self.scan_grid.shape, strict=True)):
            ends = [end for end, touches in ((0, extent.start == 0), (-1, extent.stop == size)) if touches]
            voxel_count = np.count_nonzero(self.primary_mask.take(ends, axis))
            area += voxel_count * self.scan_grid.voxel_volume / self.scan_grid.spacing[axis]
        return area / self.volume ** (2 / 3)

    @property
    def volume_z_score(self) -> float:
        """The z-score of the log volume under the prior's statistics."""
        return self.organ.log_volume.compute_z_score(np.log(self.volume))


def find_organ_instances(
    labels: np.ndarray, grid: Grid, metadata: PriorMetadata, label_mapping: dict[int, int]
) -> dict[int, OrganInstance]:
    """Crop each mapped organ that `labels` (of shape `grid.shape`) contains, by label."""
    boxes = compute_label_boxes(labels)
    return {
        label: OrganInstance(metadata.organs[index], labels[box] == label, box, grid)
        for index, label in label_mapping.items()
        if (box := boxes.get(label))
    }


def estimate_shared_scale(instances: list[OrganInstance]) -> float:
    """Return the linear scale of the anatomy relative to the prior's, as of a child, or 1 if none is evident.

    Volumes and distances must give the same scale: masks that are all too small still lie at the usual distances.
    """
    if len(instances) < _MIN_SCALED_ORGAN_COUNT:
        return 1
    by_volume = float(np.median([np.log(each.volume / each.organ.volume) / 3 for each in instances]))
    if abs(by_volume) < _MIN_LOG_SCALE:
        return 1
    distance = pdist([compute_centroid(each.primary_mask, each.grid) for each in instances]).sum()
    expected_distance = pdist([each.organ.relative_position for each in instances]).sum()
    by_distance = float(np.log(distance / expected_distance)) if distance and expected_distance else 0
    is_shared = abs(by_distance) >= _MIN_LOG_SCALE and abs(by_volume - by_distance) < _MAX_LOG_SCALE_DIFFERENCE
    return float(np.exp(by_volume)) if is_shared else 1
