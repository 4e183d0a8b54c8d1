"""Selects a run's result without labels. The unchanged source model is the candidate to beat."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from nnunet_mlm.data.cases import UnlabeledCase, subsample_cases
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.quality.shape_scorer import ShapeScorer
from nnunet_mlm.runtime import distributed

MAX_SCORED_CASES = 16


def score_network(
    model: SegmentationModel,
    network: SegmentationNetwork,
    scorer: ShapeScorer,
    cases: Sequence[UnlabeledCase],
    cached_scores: Mapping[int, float | None],
) -> float:
    """Return the mean score of what `network` would predict if it were exported, on a fixed subset of `cases`.

    Args:
        cached_scores: Known scores, by index in `cases`.
    """

    def score_case(index: int) -> float:
        if score := cached_scores.get(index):
            return score
        prediction = model.predict_probabilities(network, cases[index].load_image(model.axes), mirroring=True, top_k=1)
        return float(scorer.score_organs(prediction).mean())

    indices = subsample_cases(range(len(cases)), MAX_SCORED_CASES)
    return float(np.mean(distributed.map_across_ranks(score_case, indices, "Scoring")))


class ModelSelector:
    """Keeps the weights of the first, the best and the latest candidate, by step."""

    def __init__(self, margin: float, *, can_keep_source: bool = True) -> None:
        """
        Args:
            margin: The least difference in score to act on. The score is noisy, and favors smooth shapes.
            can_keep_source: False if the run learns from labels that the source never saw.
        """
        self.margin, self.can_keep_source = margin, can_keep_source
        self.scores: dict[int, float] = {}
        self.weights: dict[int, dict[str, Tensor]] = {}

    def add_candidate(self, step: int, score: float, network: nn.Module) -> None:
        """Record `network` as it is before `step`. The first call is for step 0."""
        self.scores[step] = score
        self.weights[step] = {name: weight.to("cpu", copy=True) for name, weight in network.state_dict().items()}
        self.weights = {kept: self.weights[kept] for kept in (0, self._get_best_step(), step)}

    def _get_best_step(self) -> int:
        return max(self.scores, key=lambda step: (self.can_keep_source or step > 0, self.scores[step]))

    def select_step(self, source_score: float) -> tuple[int | None, str]:
        """Return the step whose weights to keep, or None to keep the source, and the reason.

        Args:
            source_score: The score of the source with its own normalization, folds and mirroring.
        """
        best, last = self._get_best_step(), max(self.scores)
        min_score = source_score + self.margin if self.can_keep_source else 0
        if self.scores[best] < min_score:
            return None, (
                f"Kept the source model: the prior scores it {source_score:.3f}, "
                f"and no adapted model beat that by {self.margin}."
            )
        step = best if self.scores[last] < max(self.scores[best] - self.margin, min_score) else last
        if step == 0:
            description = "source's weights, under the target's normalization"
        else:
            description = "last weights" if step == last else f"weights of step {step}"
        last_score = "" if step == last else f" The last weights score only {self.scores[last]:.3f}."
        return step, (
            f"Kept the {description}: the prior scores them {self.scores[step]:.3f}, "
            f"and the source {source_score:.3f}.{last_score}"
        )

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores, "weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores, self.weights = state["scores"], state["weights"]
