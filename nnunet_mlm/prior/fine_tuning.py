"""Extends a trained prior's labels and metadata with the organs of additional masks."""

import numpy as np

from nnunet_mlm.config.schema import MAX_EDGE_LENGTH, DenoisingPriorConfig, Recipe
from nnunet_mlm.data.masks import Mask, find_present_organs
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.labels.matching import match_organs
from nnunet_mlm.prior.metadata import OrganStatistics, PriorMetadata, RobustStatistics, compute_organ_statistics

FINE_TUNING_STEPS = 40
# From an organ's centroid to the field's border, in edge lengths of a cube with the organ's volume.
_ORGAN_HALF_EXTENT = 0.9


def order_labels_as_prior(metadata: PriorMetadata, labels: LabelSet) -> LabelSet:
    """Return the prior's organs, followed by the others of `labels`. Those that `labels` lacks have no voxels."""
    matched_names = match_organs(metadata.names, labels.organs)
    organs = metadata.labels.organs
    for name, value in labels.organs.items():
        if name not in matched_names.values():
            organs[name] = max(organs.values()) + 1 if value in organs.values() else value
    # Where regions overlap, the dataset's own order decides.
    renamed = {other: name for name, other in matched_names.items()}
    return LabelSet(organs, {renamed.get(name, name): values for name, values in labels.regions.items()}, labels.ignore)


def extend_metadata(
    metadata: PriorMetadata, labels: LabelSet, masks: list[Mask], recipe: Recipe, dataset: str
) -> PriorMetadata:
    """Add the new organs' statistics, and enlarge the field to contain them.

    `labels` comes from `order_labels_as_prior`. The pretrained organs keep their statistics, which rest on more masks.
    """
    names, pretrained_count = list(labels.organs), len(metadata.organs)
    expected = sorted({*find_present_organs(masks), *range(pretrained_count, len(names))})
    statistics = {
        index: compute_organ_statistics(names[index], labels.organs[names[index]], index, masks, dataset)
        for index in expected
    }
    # The pretrained organs in the same masks give the offset of these scans' field of view.
    shifts = [
        _get_center(organ) - _get_center(metadata.organs[index])
        for index, organ in statistics.items()
        if index < pretrained_count
    ]
    scan_offset = np.mean(shifts, 0) if shifts else np.zeros(3)
    added = [
        _position_added_organ(organ, _get_center(organ) - scan_offset, metadata)
        for index, organ in statistics.items()
        if index >= pretrained_count
    ]
    half_extents = [np.abs(organ.relative_position) + _ORGAN_HALF_EXTENT * organ.volume ** (1 / 3) for organ in added]
    field = np.max([metadata.field, *(2 * half_extent for half_extent in half_extents)], 0)
    config = recipe.prior
    if isinstance(config, DenoisingPriorConfig):  # A larger field keeps its spacing.
        side = round(config.side * np.prod(field / metadata.field) ** (1 / 3))
        config = config.model_copy(update={"side": min(side, MAX_EDGE_LENGTH)})
    overrides = {"organs": metadata.organs + added, "field": field.tolist(), "config": config, "seed": recipe.seed}
    return metadata.model_copy(update=overrides)


def _get_center(organ: OrganStatistics) -> np.ndarray:
    return np.array([axis.median for axis in organ.position_in_scan])


def _position_added_organ(organ: OrganStatistics, center: np.ndarray, metadata: PriorMetadata) -> OrganStatistics:
    """Position `organ` among the prior's organs, with at least their median deviations: one mask has no variance."""
    origin = np.mean([_get_center(pretrained) - pretrained.relative_position for pretrained in metadata.organs], 0)
    references = [pretrained for pretrained in metadata.organs if pretrained.has_shape] or [organ]
    deviations = [
        [statistics.deviation for statistics in (reference.log_volume, *reference.position_in_scan)]
        for reference in (organ, *references)
    ]
    max_deviations = np.maximum(deviations[0], np.median(deviations[1:], 0))
    pairs = zip([organ.log_volume.median, *center], max_deviations, strict=True)
    log_volume, *position = (RobustStatistics(median=median, deviation=deviation) for median, deviation in pairs)
    overrides = {
        "log_volume": log_volume,
        "position_in_scan": position,
        "relative_position": (center - origin).tolist(),
    }
    return organ.model_copy(update=overrides | {"added": True})
