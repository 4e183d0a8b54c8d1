"""Paired comparison of several models."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nnunet_mlm.metrics.segmentation import compute_nan_mean, compute_organ_means, compute_overall_mean
from nnunet_mlm.metrics.statistics import Difference, compute_paired_difference


class Metrics(NamedTuple):
    """One organ's metrics in one case. `hd95` is in millimeters."""

    dice: float
    surface_dice: float
    hd95: float


class MetricSummary(NamedTuple):
    """One metric's mean over the cases in which it is not NaN."""

    model: str
    organ: str
    metric: str
    mean: float
    cases: int
    change: Difference
    """The paired difference from the first model."""


@dataclass(frozen=True)
class Comparison:
    """The metrics of several models on the same cases. The first model is the baseline."""

    metrics: dict[str, dict[str, dict[str, Metrics]]]
    """By model, case and organ. All models have the same cases and organs."""

    def get_scores(self, model: str, metric: str = "dice") -> dict[str, dict[str, float]]:
        """Return the values of `metric`, a field of `Metrics`, by case and organ."""
        return {
            case: {organ: getattr(metrics, metric) for organ, metrics in organs.items()}
            for case, organs in self.metrics[model].items()
        }

    def mean_dice(self, model: str) -> float:
        """Return the Dice averaged over cases and then over organs, as in nnU-Net's evaluator."""
        return compute_overall_mean(self.get_scores(model))

    def compute_case_dice(self, model: str) -> dict[str, float]:
        """Return each case's mean Dice over its organs."""
        return {case: compute_nan_mean(organs.values()) for case, organs in self.get_scores(model).items()}

    def compute_change(self, model: str) -> Difference:
        """Return the paired difference in per-case mean Dice between `model` and the first model."""
        return compute_paired_difference(
            self.compute_case_dice(next(iter(self.metrics))).values(), self.compute_case_dice(model).values()
        )

    def compute_summaries(self) -> list[MetricSummary]:
        """Return one summary per organ, model and metric."""
        organs = compute_organ_means({model: compute_organ_means(self.get_scores(model)) for model in self.metrics})
        return [
            self._summarize_metric(model, organ, metric)
            for organ in organs
            for model in self.metrics
            for metric in Metrics._fields
        ]

    def _summarize_metric(self, model: str, organ: str, metric: str) -> MetricSummary:
        baseline_values, values = (
            [getattr(organs[organ], metric) for organs in self.metrics[name].values()]
            for name in (next(iter(self.metrics)), model)
        )
        case_count = sum(not math.isnan(value) for value in values)
        change = compute_paired_difference(baseline_values, values)
        return MetricSummary(model, organ, metric, compute_nan_mean(values), case_count, change)

    def compute_verdict(self) -> tuple[str, str]:
        """Compare the best of the other models with the first.

        Returns:
            "helped", "hurt" or "unclear" (empty for a single model), and a sentence that states the result.
        """
        baseline, *others = self.metrics
        if not others:
            return "", f"{baseline} has a mean Dice of {self.mean_dice(baseline):.3f}."
        best = max(others, key=self.mean_dice)
        change = self.compute_change(best)
        if change.low > 0:
            return "helped", f"{best} is better than {baseline}."
        if change.high < 0:
            return "hurt", f"{baseline} is better than {best}."
        return "unclear", f"These cases show no clear difference between {baseline} and {best}."

    def __str__(self) -> str:
        lines = [f"{self.mean_dice(model):.4f}  {model}" for model in self.metrics]
        return "\n".join(["Mean Dice:", *lines, self.compute_verdict()[1]])
