"""Proposes edits from a label map's topology. An unusual volume, position or shape proposes none."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from nnunet_mlm.labels.matching import match_organs
from nnunet_mlm.postprocessing.components import OrganComponents, Region

# A component nearer than this can be a true part of its organ. The smaller of the two limits applies; the second is
# in edge lengths of a cube with the organ's median volume.
MIN_GAP_MM, MIN_RELATIVE_GAP = 30.0, 0.5
MIN_ACCESSORY_SPLEEN_GAP_MM = 80.0
# Of a primary component's actual and median volume. A larger component can be a second organ, such as a transplant.
MAX_STRAY_FRACTION = 0.5
# The same for a component in the scan's first or last axial slice, whose full volume is unknown.
MAX_TRUNCATED_STRAY_FRACTION = 0.05
# Interface area, in faces of a cube with the volume of the smaller side. Half a kidney has about 1.
MIN_RELATIVE_CONTACT = 0.5
# Of the merged organ, for a component near its own organ. An accessory spleen on a kidney is smaller.
MIN_NEARBY_SWAP_FRACTION = 0.15
# True masks exclude cysts and vessels. The smaller of the two limits applies.
MIN_CAVITY_MM3, MIN_CAVITY_FRACTION = 15_000.0, 0.1

Action = Literal["removed", "relabeled", "filled"]


class Edit(NamedTuple):
    """The voxels of `region` change from `old_label` to `new_label`. Label 0 is the background."""

    region: Region
    old_label: int
    new_label: int

    @property
    def action(self) -> Action:
        """The edit's name in reports."""
        return "filled" if not self.old_label else "relabeled" if self.new_label else "removed"


def propose_relabelings(labels: np.ndarray, organs: dict[int, OrganComponents]) -> Iterator[Edit]:
    """Find the extra components that form one body with another organ.

    Args:
        labels: Label map of shape (X, Y, Z).
        organs: Its components, by label value. No other label is edited.
    """
    for label, components in organs.items():
        for region in components.extra:
            areas = {other: area for other, area in region.compute_contact_areas(labels).items() if other in organs}
            if not areas:
                continue
            new_label = max(areas, key=areas.__getitem__)
            volume = organs[new_label].volume
            is_joined = areas[new_label] >= MIN_RELATIVE_CONTACT * min(region.volume, volume) ** (2 / 3)
            is_large = region.volume >= MIN_NEARBY_SWAP_FRACTION * (region.volume + volume)
            if is_joined and (is_large or not _is_nearby(region, components)):
                yield Edit(region, label, new_label)


def propose_removals(organs: dict[int, OrganComponents]) -> Iterator[Edit]:
    """Find the extra components of `organs` (by label value) that are small and far from their organ."""
    for label, components in organs.items():
        organ = components.organ
        primary_volume = min(organ.volume / organ.component_count, *(primary.volume for primary in components.primary))
        for region in components.extra:
            max_fraction = MAX_TRUNCATED_STRAY_FRACTION if region.touches_axial_border else MAX_STRAY_FRACTION
            if region.volume < max_fraction * primary_volume and not _is_nearby(region, components):
                yield Edit(region, label, 0)


def propose_fills(labels: np.ndarray, organs: dict[int, OrganComponents]) -> Iterator[Edit]:
    """Find the enclosed background of organs that have more of it than true masks do.

    Args:
        labels: Label map of shape (X, Y, Z).
        organs: Its components, by label value.
    """
    for label, components in organs.items():
        cavities = [cavity for region in components.primary for cavity in region.find_cavities()]
        # A cavity that contains another label, such as a tumor, is intended.
        cavities = [cavity for cavity in cavities if not labels[cavity.box][cavity.mask].any()]
        min_volume = min(MIN_CAVITY_MM3, MIN_CAVITY_FRACTION * components.volume)
        # Small cavities are an error only if they reach the limit together.
        small = [cavity for cavity in cavities if cavity.volume < min_volume]
        if sum(cavity.volume for cavity in small) < min_volume:
            cavities = [cavity for cavity in cavities if cavity.volume >= min_volume]
        yield from (Edit(cavity, 0, label) for cavity in cavities)


def _is_nearby(region: Region, components: OrganComponents) -> bool:
    # Components that touch the same face of the scan can join outside it, as the aortic arch does.
    if region.border_faces & components.border_faces:
        return True
    if match_organs(["spleen"], [components.organ.name]):
        return components.is_within(region, MIN_ACCESSORY_SPLEEN_GAP_MM)
    return components.is_within(region, min(MIN_GAP_MM, MIN_RELATIVE_GAP * components.organ.volume ** (1 / 3)))
