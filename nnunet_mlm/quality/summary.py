"""Collects each case's quality before and after adaptation, and classifies the overall effect."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from nnunet_mlm.geometry.grid import MM3_PER_ML, Grid
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.metrics.segmentation import compute_nan_mean
from nnunet_mlm.metrics.statistics import Difference, compute_paired_difference
from nnunet_mlm.quality.assessment import PredictionAssessment
from nnunet_mlm.quality.dice_estimation import LOW_SCORE, DiceEstimate, QualityFeatures, estimate_dice

MAX_RENDERED_CASES = 8
_MAX_STORED_SIZE = 320  # Voxels along an axis.
# The score's own bias between two models is about this large.
MIN_SIGNIFICANT_CHANGE = 0.03


@dataclass(frozen=True)
class ModelQuality:
    """One model's quality features, losses and volumes in milliliters on one case, by organ name."""

    features: dict[str, QualityFeatures | None]
    losses: dict[str, tuple[float, float]]
    volumes: dict[str, float]

    @cached_property
    def estimates(self) -> dict[str, DiceEstimate]:
        """The estimated Dice, by organ name."""
        return {organ: estimate_dice(features) for organ, features in self.features.items()}


@dataclass(frozen=True)
class CaseQuality:
    """One case's quality under the source model (`before`) and the adapted model (`after`)."""

    name: str
    before: ModelQuality
    after: ModelQuality

    @property
    def present_organs(self) -> list[str]:
        """The organs that either model predicts, or all if there is none. Others can lie outside the scan."""
        predicted = [organ for organ in self.after.estimates if self.before.volumes[organ] or self.after.volumes[organ]]
        return predicted or [*self.after.estimates]

    def compute_mean_score(self, quality: ModelQuality) -> float:
        """Return the mean estimated Dice of `quality` over `present_organs`."""
        return compute_nan_mean(quality.estimates[organ].score for organ in self.present_organs)

    @property
    def lowest_estimate(self) -> tuple[str, DiceEstimate]:
        """The name and estimate of the present organ that scores lowest after adaptation."""
        organ = min(self.present_organs, key=lambda organ: self.after.estimates[organ].score)
        return organ, self.after.estimates[organ]


class AdaptationEffect(NamedTuple):
    """The mean estimated Dice before and after adaptation, and their paired difference."""

    outcome: Literal["helped", "hurt", "unclear"]
    before: float
    after: float
    change: Difference

    @classmethod
    def from_cases(cls, cases: list[CaseQuality]) -> "AdaptationEffect":
        """Classify the change. It is unclear if it is small, or if its confidence interval contains 0."""
        before, after = zip(
            *((case.compute_mean_score(case.before), case.compute_mean_score(case.after)) for case in cases),
            strict=True,
        )
        means, change = (compute_nan_mean(before), compute_nan_mean(after)), compute_paired_difference(before, after)
        # One case has no interval, and then the size of the change alone decides.
        if abs(change.mean) < MIN_SIGNIFICANT_CHANGE or change.low <= 0 <= change.high:
            return cls("unclear", *means, change)
        return cls("helped" if change.mean > 0 else "hurt", *means, change)

    @property
    def headline(self) -> str:
        """The outcome, as text for the user."""
        is_poor = self.after < LOW_SCORE
        if self.outcome == "helped":
            return "Adaptation helped" + (", but the result still looks poor." if is_poor else ".")
        if self.outcome == "hurt":
            return "Adaptation made it worse. Keep the source model."
        return "Adaptation made no clear difference" + (", and the result looks poor." if is_poor else ".")

    @property
    def summary_text(self) -> str:
        """The headline with both mean estimates."""
        return f"{self.headline} Estimated Dice: {self.before:.2f} before, {self.after:.2f} after."


class RenderedCase(NamedTuple):
    """What a report draws of one case."""

    image: Volume
    before: Volume
    after: Volume
    file_grid: Grid


class QualitySummary:
    """The quality of all cases. Only the `organs` whose label is in `scored_labels` get estimates."""

    def __init__(self, organs: Mapping[str, int], scored_labels: set[int]) -> None:
        self.organs = dict(organs)
        self.scored_organs = {name: label for name, label in organs.items() if label in scored_labels}
        self.cases: list[CaseQuality] = []
        self.rendered: dict[str, RenderedCase] = {}
        """For the lowest-scoring cases only."""

    def add_case(
        self, name: str, image: Volume, before: PredictionAssessment, after: PredictionAssessment, file_grid: Grid
    ) -> None:
        """Record case `name`, and keep its volumes while it is among the lowest-scoring cases."""
        self.cases.append(CaseQuality(name, self._to_model_quality(before), self._to_model_quality(after)))
        volumes = (Volume(image.data[:1], image.grid), before.labels, after.labels)
        image, before_labels, after_labels = (volume.downsample(_MAX_STORED_SIZE) for volume in volumes)
        self.rendered[name] = RenderedCase(image, before_labels, after_labels, file_grid)
        self._prune_rendered_cases()

    @classmethod
    def merge(cls, summaries: list["QualitySummary"]) -> "QualitySummary":
        """Combine summaries of disjoint cases, such as those of several ranks."""
        merged = cls(summaries[0].organs, set(summaries[0].scored_organs.values()))
        merged.cases = sorted((case for summary in summaries for case in summary.cases), key=lambda case: case.name)
        merged.rendered = {name: case for summary in summaries for name, case in summary.rendered.items()}
        merged._prune_rendered_cases()
        return merged

    def _prune_rendered_cases(self) -> None:
        for case in sort_by_score(case for case in self.cases if case.name in self.rendered)[MAX_RENDERED_CASES:]:
            del self.rendered[case.name]

    def _to_model_quality(self, assessment: PredictionAssessment) -> ModelQuality:
        labels = assessment.labels.data.numpy()
        volumes = np.bincount(labels[labels > 0], minlength=256) * assessment.labels.grid.voxel_volume / MM3_PER_ML
        return ModelQuality(
            {name: assessment.features.get(label) for name, label in self.scored_organs.items()},
            {
                name: assessment.losses[label]
                for name, label in self.scored_organs.items()
                if label in assessment.losses
            },
            {name: float(volumes[label]) for name, label in self.scored_organs.items()},
        )


def sort_by_score(cases: Iterable[CaseQuality]) -> list[CaseQuality]:
    """Return `cases` in ascending order of their lowest estimate."""
    return sorted(cases, key=lambda case: (case.lowest_estimate[1].score, case.compute_mean_score(case.after)))
