"""Applies the proposed edits that the prior confirms, and leaves what is out of distribution unchanged."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.postprocessing.components import OrganComponents, Region, find_components
from nnunet_mlm.postprocessing.distribution import (
    describe_sparse_labels,
    describe_unusual_case,
    describe_unusual_organs,
)
from nnunet_mlm.postprocessing.edits import Edit, propose_fills, propose_relabelings, propose_removals
from nnunet_mlm.prior.base import OrganAnalysis, ShapePrior

# The reconstruction's mean probability over a region that an organ loses or receives.
MAX_REMOVED_PROBABILITY, MIN_ADDED_PROBABILITY = 0.5, 0.7
# Of the Dice between an organ and its reconstruction, when the organ receives a region.
MAX_AGREEMENT_LOSS = 0.01
# Of an organ. In a case with an out-of-distribution organ, smaller edits do not justify rewriting the file.
MIN_EDIT_FRACTION = 0.01
# Without a denoising prior to confirm it, only a component below this fraction of its organ is removed.
MAX_UNCONFIRMED_FRACTION = 0.05


class Refinement(NamedTuple):
    """The result for one case."""

    labels: np.ndarray
    edits: list[Edit]
    case_reason: str | None
    """Why the whole case is out of distribution. If set, `edits` is empty."""
    organ_reasons: dict[int, str]
    """Why each unchanged organ is out of distribution, by label value."""


@dataclass(frozen=True)
class _Analysis:
    """A label map with its components and reconstructions, each computed on first use."""

    prior: ShapePrior
    labels: np.ndarray
    grid: Grid
    label_mapping: dict[int, int]

    @cached_property
    def organs(self) -> dict[int, OrganComponents]:
        statistics = {label: self.prior.metadata.organs[index] for index, label in self.label_mapping.items()}
        return find_components(self.labels, self.grid, statistics)

    @cached_property
    def analyses(self) -> dict[int, OrganAnalysis]:
        return self.prior.analyze_organs(self.labels, self.grid, self.label_mapping)

    def apply(self, edits: list[Edit]) -> Self:
        if not edits:
            return self
        labels = self.labels.copy()
        for edit in edits:
            edit.region.fill(labels, edit.new_label)
        return replace(self, labels=labels)


def refine_labels(prior: ShapePrior, labels: np.ndarray, grid: Grid, label_mapping: dict[int, int]) -> Refinement:
    """Remove stray components, correct swapped labels and fill cavities.

    An edit is kept only if the edited organ and the edited case are within the prior's distribution.

    Args:
        prior: The shape prior.
        labels: Label map of shape `grid.shape`. It is not modified.
        grid: The label map's geometry.
        label_mapping: The label value of each organ, by the prior's index. Other labels keep their voxels.
    """
    original = _Analysis(prior, labels, grid, label_mapping)
    if not original.organs:
        return Refinement(labels, [], None, {})
    if reason := describe_sparse_labels(original.organs):
        return Refinement(labels, [], reason, {})

    relabelings, relabeled = _apply_additions(original, list(propose_relabelings(labels, original.organs)))
    fills, filled = _apply_additions(relabeled, list(propose_fills(relabeled.labels, relabeled.organs)))
    removals = [edit for edit in propose_removals(filled.organs) if _is_removal_confirmed(edit, filled)]
    edited = filled.apply(removals)

    organ_reasons = describe_unusual_organs(edited.organs, edited.analyses)
    if reason := describe_unusual_case(edited.organs, len(organ_reasons)):
        return Refinement(labels, [], reason, organ_reasons)
    edits = [*relabelings, *fills, *removals]
    edits = [edit for edit in edits if organ_reasons.keys().isdisjoint((edit.old_label, edit.new_label))]
    fractions = (edit.region.volume / original.organs[edit.new_label or edit.old_label].volume for edit in edits)
    if organ_reasons and max(fractions, default=0) < MIN_EDIT_FRACTION:
        edits = []
    return Refinement(original.apply(edits).labels, edits, None, organ_reasons)


def _apply_additions(before: _Analysis, candidates: list[Edit]) -> tuple[list[Edit], _Analysis]:
    """Return the relabelings or fills that the prior confirms, and the label map with them."""
    trial = before.apply(candidates)
    edits = [edit for edit in candidates if _is_addition_confirmed(edit, before, trial)]
    return edits, trial if len(edits) == len(candidates) else before.apply(edits)


def _is_addition_confirmed(edit: Edit, before: _Analysis, after: _Analysis) -> bool:
    """Whether the region completes the organ that receives it, rather than protrudes from it."""
    label = edit.new_label
    if not after.analyses:
        median_volume = before.organs[label].organ.volume
        return abs(after.organs[label].volume - median_volume) < abs(before.organs[label].volume - median_volume)
    loss = before.analyses[label].agreement - after.analyses[label].agreement
    if loss < MAX_AGREEMENT_LOSS:
        return _compute_probability(edit.region, after.analyses[label]) > MIN_ADDED_PROBABILITY
    return False


def _is_removal_confirmed(edit: Edit, before: _Analysis) -> bool:
    if not before.analyses:
        return edit.region.volume < MAX_UNCONFIRMED_FRACTION * before.organs[edit.old_label].volume
    return _compute_probability(edit.region, before.analyses[edit.old_label]) < MAX_REMOVED_PROBABILITY


def _compute_probability(region: Region, analysis: OrganAnalysis) -> float:
    return float(
        analysis.probability.sample_at_mask(region.mask, region.scan_grid.crop(region.box), fill_value=0).mean()
    )
