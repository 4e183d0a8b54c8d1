"""The connected components of each organ in a label map, each cropped to its own box."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from nnunet_mlm.geometry.boxes import compute_label_boxes, offset_box, pad_box
from nnunet_mlm.geometry.components import label_components
from nnunet_mlm.geometry.grid import Box, Grid
from nnunet_mlm.prior.metadata import OrganStatistics

MAX_POINT_COUNT = 20_000


@dataclass(frozen=True, eq=False)
class Region:
    """A set of voxels of a label map."""

    mask: np.ndarray
    """Boolean, with the shape of `box`."""
    box: Box
    scan_grid: Grid

    @cached_property
    def volume(self) -> float:
        """In cubic millimeters."""
        return np.count_nonzero(self.mask) * self.scan_grid.voxel_volume

    @cached_property
    def points(self) -> np.ndarray:
        """Shape (N, 3): the voxel centers in millimeters, subsampled to at most `MAX_POINT_COUNT`."""
        indices = np.flatnonzero(self.mask)
        indices = indices[np.linspace(0, len(indices) - 1, min(len(indices), MAX_POINT_COUNT)).astype(int)]
        return self.scan_grid.crop(self.box).to_millimeters(np.transpose(np.unravel_index(indices, self.mask.shape)))

    @cached_property
    def border_faces(self) -> set[tuple[int, int]]:
        """The faces of the scan that the region touches, as (axis, 0 or -1)."""
        return {
            (axis, end)
            for axis, (extent, size) in enumerate(zip(self.box, self.scan_grid.shape, strict=True))
            for end, touches in ((0, extent.start == 0), (-1, extent.stop == size))
            if touches
        }

    @property
    def touches_axial_border(self) -> bool:
        """Whether the region reaches the scan's most superior or most inferior slice."""
        axial_axis = np.abs(self.scan_grid.basis[2] / self.scan_grid.spacing).argmax()
        return any(axis == axial_axis for axis, _ in self.border_faces)

    def fill(self, labels: np.ndarray, label: int) -> None:
        """Set the region's voxels to `label` in `labels`, which has the scan's shape."""
        labels[self.box][self.mask] = label

    def compute_contact_areas(self, labels: np.ndarray) -> dict[int, float]:
        """Measure the region's interface with each neighboring label, background included.

        Args:
            labels: Label map with the scan's shape.

        Returns:
            The area of the shared voxel faces in square millimeters, by label.
        """
        box = pad_box(self.box, 1, labels.shape)
        margins = [
            (inner.start - outer.start, outer.stop - inner.stop) for inner, outer in zip(self.box, box, strict=True)
        ]
        mask, areas = np.pad(self.mask, margins), dict[int, float]()
        for axis, face_area in enumerate(self.scan_grid.voxel_volume / self.scan_grid.spacing):
            inside, values = np.moveaxis(mask, axis, 0), np.moveaxis(labels[box], axis, 0)
            exits, entries = inside[:-1] & ~inside[1:], inside[1:] & ~inside[:-1]
            neighbors = np.concatenate([values[1:][exits], values[:-1][entries]])
            for label, count in zip(*np.unique(neighbors, return_counts=True), strict=True):
                areas[int(label)] = areas.get(int(label), 0.0) + float(count * face_area)
        return areas

    def find_cavities(self) -> list["Region"]:
        """Return the sets of voxels that the region encloses on all sides."""
        complement = label_components(np.pad(~self.mask, 1, constant_values=True), connectivity=6)
        # The padding comes first in memory, so the exterior is component 1.
        cavities = complement[1:-1, 1:-1, 1:-1]
        cavities -= cavities > 0
        return _split_regions(cavities, self.box, self.scan_grid)


@dataclass(frozen=True, eq=False)
class OrganComponents:
    """One organ's components: those that form the organ itself, and all others."""

    organ: OrganStatistics
    primary: list[Region]
    """At most `organ.component_count` components."""
    extra: list[Region]

    @cached_property
    def volume(self) -> float:
        """Of the primary components, in cubic millimeters."""
        return sum(region.volume for region in self.primary)

    @cached_property
    def centroid(self) -> np.ndarray:
        """Of the primary components, in millimeters."""
        centroids = [region.points.mean(0) for region in self.primary]
        return np.average(centroids, 0, [region.volume for region in self.primary])

    @property
    def border_faces(self) -> set[tuple[int, int]]:
        """The faces of the scan that the primary components touch."""
        return {face for region in self.primary for face in region.border_faces}

    @cached_property
    def _tree(self) -> KDTree:
        return KDTree(np.concatenate([region.points for region in self.primary]))

    def is_within(self, region: Region, distance_mm: float) -> bool:
        """Return whether any point of `region` is less than `distance_mm` from a primary component."""
        return bool(self._tree.query(region.points, distance_upper_bound=distance_mm)[0].min() < distance_mm)


def find_components(labels: np.ndarray, grid: Grid, organs: dict[int, OrganStatistics]) -> dict[int, OrganComponents]:
    """Split each organ into 26-connected components, and select its primary ones.

    Args:
        labels: Label map of shape `grid.shape`.
        grid: The label map's geometry.
        organs: The prior's statistics, by label value.

    Returns:
        By label value, for the organs that `labels` contains.
    """
    components_by_label = {}
    for label, box in compute_label_boxes(labels).items():
        if organ := organs.get(label):
            regions = _split_regions(label_components(labels[box] == label), box, grid)
            regions.sort(key=lambda region: -region.volume)
            components_by_label[label] = OrganComponents(
                organ, regions[: organ.component_count], regions[organ.component_count :]
            )
    if len(components_by_label) < 2:
        return components_by_label
    origin = estimate_origin(list(components_by_label.values()))
    return {label: _select_primary(components, origin) for label, components in components_by_label.items()}


def estimate_origin(organs: list[OrganComponents]) -> np.ndarray:
    """Return the point, shape (3,) in millimeters, to which each organ's `relative_position` refers in this case."""
    return np.median([components.centroid - components.organ.relative_position for components in organs], 0)


def _select_primary(components: OrganComponents, origin: np.ndarray) -> OrganComponents:
    """The largest component can be a mislabeled part of another organ, so position counts as well as volume."""
    organ, regions = components.organ, components.primary + components.extra
    if organ.component_count > 1 or not components.extra:
        return components

    def compute_cost(region: Region) -> float:
        distance = np.linalg.norm(region.points.mean(0) - origin - organ.relative_position)
        return float(distance / organ.volume ** (1 / 3) - np.log(min(region.volume / organ.volume, 1)))

    primary = min(regions, key=compute_cost)
    return OrganComponents(organ, [primary], [region for region in regions if region is not primary])


def _split_regions(component_map: np.ndarray, box: Box, scan: Grid) -> list[Region]:
    return [
        Region(component_map[inner] == index, offset_box(box, inner), scan)
        for index, inner in compute_label_boxes(component_map).items()
    ]
