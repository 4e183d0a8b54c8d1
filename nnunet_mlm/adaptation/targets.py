"""The student's output for one batch, and the targets that losses compare it with."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nnunet_mlm.config.schema import AdaptationConfig
from nnunet_mlm.data.batch_sampler import Batch
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.prior.base import ShapePrior
from nnunet_mlm.prior.inputs import PriorInput
from nnunet_mlm.runtime.devices import one_hot


@dataclass(frozen=True)
class StepOutputs:
    """Each target is computed when a loss first asks for it. Probabilities have shape (B, labels, X, Y, Z)."""

    batch: Batch
    logits: Tensor
    """The student's, of shape (B, heads, X, Y, Z)."""
    model: SegmentationModel
    teacher: SegmentationNetwork
    prior: ShapePrior
    label_mapping: LabelMapping
    config: AdaptationConfig
    rng: np.random.Generator
    progress: float
    """The fraction of the run's steps that are done."""

    @cached_property
    def probabilities(self) -> Tensor:
        return self.model.to_label_logits(self.logits).softmax(1)

    @cached_property
    def teacher_probabilities(self) -> Tensor:
        return self.model.to_label_logits(self.teacher(self.batch.images)).softmax(1)

    @cached_property
    def reconstruction(self) -> Tensor:
        """The prior's reconstruction of the student's output.

        A label that the prior lacks, or that the case's label map does not contain, takes the pseudo-label.
        """
        if self.config.pseudo_target == "teacher":
            target = self.teacher_probabilities.clone()
        else:
            target = one_hot(self.batch.labels, self.probabilities.shape[1])
        for index, (sample, grid) in enumerate(zip(target, self.batch.grids, strict=True)):
            prior_input = self.create_prior_input(index, self.probabilities[index].detach())
            for label, box, probability in self.prior.reconstruct(prior_input, grid, self.rng):
                sample[label].zero_()[box] = probability
        return target

    def create_prior_input(self, sample_index: int, probabilities: Tensor) -> PriorInput:
        """Overlay one sample's `probabilities` (labels, X, Y, Z) on the label map of its whole case."""
        labels = self.batch.cases[sample_index].labels
        patch = Volume(probabilities, self.batch.grids[sample_index])
        return PriorInput(Volume(torch.as_tensor(labels.data[:]), labels.grid), self.label_mapping, patch)
