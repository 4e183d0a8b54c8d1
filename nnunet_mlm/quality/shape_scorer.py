"""Ranks predictions by the prior, for view fusion and model selection."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from nnunet_mlm.config.schema import ScoreTerm
from nnunet_mlm.inference.probabilities import TopKProbabilities
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.prior.base import ShapePrior
from nnunet_mlm.prior.inputs import PriorInput
from nnunet_mlm.quality.plausibility import select_plausible_components

MAX_SCORED_VOXELS = 160**3
"""A larger prediction is subsampled, since its connected components take longer than the network on a GPU."""


@dataclass(frozen=True)
class ShapeScorer:
    """Scores predictions by agreement with the prior, plausibility and confidence."""

    prior: ShapePrior
    label_mapping: LabelMapping
    terms: tuple[ScoreTerm, ...] = get_args(ScoreTerm)

    def score_organs(self, prediction: TopKProbabilities) -> np.ndarray:
        """Score each organ by the product of `terms`. The score ranks predictions, and is no estimate of Dice.

        Returns:
            Values from 0 to 1, of shape (label_count - 1,). A missing organ gets 0, and a label that the prior lacks
            gets the mean of the others. With no terms, all are 1.
        """
        if not self.terms:
            return np.ones(prediction.label_count - 1)
        prediction = prediction.subsample(MAX_SCORED_VOXELS)
        prior_input = PriorInput(prediction.argmax_labels, self.label_mapping)
        confidence, agreement = prediction.probabilities[0].cpu().numpy(), self.prior.compute_agreement(prior_input)
        scores = np.full(prediction.label_count, np.nan)
        scores[list(self.label_mapping.values())] = 0
        for index in prior_input.boxes:
            (mask, grid, box), label = prior_input.get_organ(index), self.label_mapping[index]
            factors = {
                "agreement": agreement[label],
                "plausibility": select_plausible_components(mask, grid, prediction.grid, self.prior.metadata, index)[1],
                "confidence": confidence[box][mask].mean(dtype=float),
            }
            scores[label] = np.prod([factor for term, factor in factors.items() if term in self.terms])
        return np.nan_to_num(scores, nan=np.nanmean(scores))[1:]
