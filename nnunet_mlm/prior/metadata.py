"""A prior's metadata: its configuration and the statistics of its training masks."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from nnunet_mlm.config.schema import Config, PriorConfig, Recipe
from nnunet_mlm.data.masks import Mask, MaskDataset, drop_unused_organs
from nnunet_mlm.errors import InputError, format_list
from nnunet_mlm.geometry.boxes import compute_bounding_box
from nnunet_mlm.geometry.components import label_main_components
from nnunet_mlm.geometry.points import compute_centroid
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.labels.matching import Aliases, LabelMapping, is_lesion, match_organs

# Even the gallbladder and the spleen vary less.
_MAX_LOG_VOLUME_DEVIATION = 1.2
# An organ that scans truncate more often than this can exceed that deviation through truncation alone.
_MIN_TRUNCATED_FRACTION = 0.1
# Lower bounds, since a few masks vary less than patients do. The second is in edge lengths of a cube with the
# organ's volume.
_MIN_LOG_VOLUME_DEVIATION = 0.25
_MIN_POSITION_DEVIATION = 0.15
# The field's extent, in multiples of the extent of all organs together.
_MIN_FIELD_SCALE, _MAX_FIELD_SCALE = 1.4, 2.2
# A scan that is smaller than the field by more than this factor has a spacing in the wrong unit.
_MAX_FIELD_TO_SCAN_RATIO = 6


class RobustStatistics(Config):
    """A median and a standard deviation."""

    median: float
    deviation: float

    @classmethod
    def from_values(cls, values: np.ndarray, min_deviation: float) -> "RobustStatistics":
        """Summarize `values` (N,), with a deviation of at least `min_deviation`."""
        return cls(median=float(np.median(values)), deviation=max(float(values.std()), min_deviation))

    def compute_z_score(self, value: float) -> float:
        """Return the signed distance of `value` from the median, in deviations."""
        return (value - self.median) / self.deviation


class OrganStatistics(Config):
    """One organ's statistics over the training masks. Lengths are RAS millimeters."""

    name: str
    label: int
    """Its label value in the masks."""
    component_count: Annotated[int, Field(alias="parts")]
    """Its median number of connected components: two if both kidneys share a label."""
    log_volume: RobustStatistics
    position_in_scan: Annotated[list[RobustStatistics], Field(alias="place_in_scan")]
    """Its centroid, relative to the scan's center."""
    relative_position: Annotated[list[float], Field(alias="place_among_organs")]
    """Its median centroid, relative to the center of the bounding box of all organs."""
    border_fraction: Annotated[float, Field(alias="at_edge")]
    """The fraction of the masks in which it touches the scan's border, as the aorta always does."""
    added: bool = False
    """Learned by fine-tuning, perhaps from one mask."""

    @property
    def volume(self) -> float:
        """The median volume in cubic millimeters."""
        return math.exp(self.log_volume.median)

    @property
    def has_shape(self) -> bool:
        """False for a label such as a tumor, whose size and shape do not indicate whether it is correct."""
        has_stable_volume = self.log_volume.deviation < _MAX_LOG_VOLUME_DEVIATION
        is_often_truncated = self.border_fraction > _MIN_TRUNCATED_FRACTION
        return (has_stable_volume or is_often_truncated) and not is_lesion(self.name)


class PriorMetadata(Config):
    """Everything that a prior's file stores besides the weights."""

    organs: list[OrganStatistics]
    field: list[float]
    """The extent in millimeters of a box that contains all organs with a margin."""
    scan_extent: Annotated[list[float] | None, Field(alias="scan_sides")]
    """The median extent of the training scans. None if unknown."""
    config: Annotated[PriorConfig, Field(alias="settings")]
    seed: int
    dataset: str
    """The masks' dataset. If a source model was trained on it too, `orientation` is that model's."""
    orientation: str
    """The most common axis orientation of the mask files."""

    @classmethod
    def from_dataset(cls, dataset: Path, recipe: Recipe) -> "PriorMetadata":
        """Compute the metadata from the masks of the raw nnU-Net dataset `dataset`."""
        files = MaskDataset.find(dataset)
        labels, masks = drop_unused_organs(files.labels, files.read())
        return compute_metadata(labels, list(masks.values()), recipe, dataset.resolve().name, files.orientation)

    @property
    def names(self) -> list[str]:
        """The organs' names, in the prior's order."""
        return [organ.name for organ in self.organs]

    @property
    def labels(self) -> LabelSet:
        """The organs' names with their label values in the training masks."""
        return LabelSet.from_values({organ.name: organ.label for organ in self.organs})

    def to_json(self) -> str:
        """Serialize for a prior's file and for digests. Flags that are off are left out."""
        return self.model_dump_json(exclude_defaults=True)

    def match_labels(self, organs: dict[str, int], aliases: Aliases | None = None) -> LabelMapping:
        """Match this prior's organs that have a shape to `organs`, which maps names to label values."""
        names = [organ.name for organ in self.organs if organ.has_shape]
        return {self.names.index(name): organs[other] for name, other in match_organs(names, organs, aliases).items()}

    def build_no_common_organ_error(
        self, names: Collection[str], prior_path: object, labels_path: object
    ) -> InputError:
        """Build the error for labels `names`, from `labels_path`, that match no organ of this prior."""
        shape_names = ", ".join(organ.name for organ in self.organs if organ.has_shape) or "nothing"
        return InputError(
            f"{prior_path} knows the shape of {shape_names}, and {labels_path} has {format_list(names)}: no organ in "
            "common. Pair their names, as in --organ-map Leber=liver, or train a prior on those organs."
        )

    def check_scale(self, reader: VolumeReader) -> None:
        """Raise `InputError` if the volume is too small for its spacing to be in millimeters."""
        if reader.grid.extent.max() < max(self.field) / _MAX_FIELD_TO_SCAN_RATIO:
            raise reader.build_spacing_error()


def compute_metadata(
    labels: LabelSet, masks: list[Mask], recipe: Recipe, dataset: str, orientation: str
) -> PriorMetadata:
    """Compute the organ statistics and the field's extent from the nonempty `masks`."""
    masks = [mask for mask in masks if (mask.labels.data > 0).any()]
    organs = [
        compute_organ_statistics(*organ, index, masks, dataset) for index, organ in enumerate(labels.organs.items())
    ]
    foreground_extent = np.median([mask.foreground_grid.extent for mask in masks], 0)
    scan_extent = np.median([mask.scan_grid.extent for mask in masks], 0)
    return PriorMetadata(
        organs=organs,
        field=np.clip(scan_extent, _MIN_FIELD_SCALE * foreground_extent, _MAX_FIELD_SCALE * foreground_extent).tolist(),
        scan_extent=scan_extent.tolist(),
        config=recipe.prior,
        seed=recipe.seed,
        dataset=dataset,
        orientation=orientation,
    )


def compute_organ_statistics(name: str, label: int, index: int, masks: list[Mask], dataset: str) -> OrganStatistics:
    """Compute the statistics of organ `index` over the `masks` that contain it. Raise `InputError` if none does."""
    rows = []
    for mask in masks:
        if (organ_mask := mask.get_organ(index)).any():
            grid = mask.grid
            center = compute_centroid(organ_mask, grid)
            volume = np.count_nonzero(organ_mask) * grid.voxel_volume
            box = compute_bounding_box(organ_mask)
            component_count = label_main_components(organ_mask[box]).max()
            gap = mask.scan_grid.extent / 2 - np.abs(grid.crop(box).get_corners() - mask.scan_grid.center)
            touches_border = (gap < grid.spacing.min() / 2).any()
            offsets = center - mask.scan_grid.center, center - mask.foreground_grid.center
            rows.append((component_count, touches_border, volume, *offsets))
    if not rows:
        raise InputError(f"No training mask of {dataset} holds {name}. Remove that label from its dataset.json.")
    component_counts, border_flags, volumes, scan_positions, relative_positions = map(np.array, zip(*rows, strict=True))
    min_position_deviation = _MIN_POSITION_DEVIATION * np.median(volumes) ** (1 / 3)
    return OrganStatistics(
        name=name,
        label=label,
        component_count=int(np.median(component_counts)),
        log_volume=RobustStatistics.from_values(np.log(volumes), _MIN_LOG_VOLUME_DEVIATION),
        position_in_scan=[RobustStatistics.from_values(axis, min_position_deviation) for axis in scan_positions.T],
        relative_position=np.median(relative_positions, 0).tolist(),
        border_fraction=float(border_flags.mean()),
    )
