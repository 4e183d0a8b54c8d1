"""Trains a prior on masks, and measures its reconstruction Dice."""

from typing import Any

import numpy as np
import torch

from nnunet_mlm.data.masks import Mask, find_present_organs
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.prior.base import ShapePrior, TrainablePrior
from nnunet_mlm.prior.inputs import PriorInput
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.prior.serialization import build_prior
from nnunet_mlm.runtime import distributed
from nnunet_mlm.runtime.seeding import create_step_rng, seed_torch
from nnunet_mlm.training.optimization import LR_SCALE_KEY, Optimizer, compute_lr_factor
from nnunet_mlm.transforms.masking import FOREGROUND_THRESHOLD

# Learning rate factors in fine-tuning: for the shared parameters, and for the per-organ offsets.
_SHARED_LR_SCALE, _OFFSET_LR_SCALE = 0.1, 15
MIN_MASK_COUNT = 5
_ADAM_BETAS = (0.9, 0.95)
_WEIGHT_DECAY = 0.05


class PriorTraining:
    """The state of a prior's training on `masks`. If `start` is given, that prior is fine-tuned."""

    def __init__(
        self, metadata: PriorMetadata, masks: list[Mask], device: torch.device, start: TrainablePrior | None = None
    ) -> None:
        with seed_torch(metadata.seed):
            self.network = build_prior(metadata)
        self.metadata, self.step_count, self.conclusion = metadata, metadata.config.steps, "Kept the last weights."
        if start is not None:
            self.network.load_pretrained_weights(start)
            self.network.eval()  # Batch statistics of a mask or two would replace those of many.
        self.network.to(device)
        self.examples: list[Any] = self.network.create_examples(masks)
        parameters: Any = self.network.parameters() if start is None else self._create_fine_tuning_groups(masks)
        self.loss = distributed.wrap_ddp(self.network) if self.step_count else self.network
        self.optimizer = Optimizer(parameters, device, betas=_ADAM_BETAS, weight_decay=_WEIGHT_DECAY)

    def _create_fine_tuning_groups(self, masks: list[Mask]) -> list[dict[str, Any]]:
        """Freeze the shared parameters if they would forget organs that `masks` lack, or overfit to few masks."""
        parameters = dict(self.network.named_parameters())
        offsets = [parameters.pop(name) for name in list(parameters) if name.endswith("offsets")]
        if len(masks) < MIN_MASK_COUNT or len(find_present_organs(masks)) < len(self.metadata.organs):
            for parameter in parameters.values():
                parameter.requires_grad_(False)
            if not offsets:
                self.step_count = 0
        return [
            {"params": [*parameters.values()], LR_SCALE_KEY: _SHARED_LR_SCALE},
            {"params": offsets, LR_SCALE_KEY: _OFFSET_LR_SCALE, "weight_decay": 0},
        ]

    def run_step(self, step: int) -> dict[str, torch.Tensor]:
        """Run one optimizer step on a batch that depends only on the seed, `step` and the rank. Return its loss."""
        rng = create_step_rng(self.metadata.seed, step, distributed.get_rank())
        batch_size = len(distributed.get_sample_indices(step, self.metadata.config.batch_size))
        loss = self.loss([self.examples[index] for index in rng.integers(len(self.examples), size=batch_size)], rng)
        learning_rate = self.metadata.config.learning_rate * compute_lr_factor(step, self.step_count)
        self.optimizer.run_step(loss, learning_rate)
        distributed.average_batch_norm_statistics(self.network)
        return {"loss": loss.detach()}

    def finish(self) -> None:
        """Do nothing: the last weights are the result."""

    def state_dict(self) -> dict[str, Any]:
        """Return the network's and the optimizer's state, for a checkpoint."""
        return {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimizer"])


def compute_reconstruction_dice(prior: ShapePrior, mask: Mask) -> dict[str, float]:
    """Compute the Dice between `mask` and the prior's reconstruction of it, by organ name."""
    prior_input = PriorInput(mask.labels, {organ: organ + 1 for organ in range(len(prior.metadata.organs))})
    scores = {}
    for label, box, probability in prior.reconstruct(prior_input, mask.grid, np.random.default_rng(0)):
        reconstructed = np.zeros(mask.grid.shape, bool)
        reconstructed[box] = probability.cpu().numpy() > FOREGROUND_THRESHOLD
        scores[prior.metadata.names[label - 1]] = compute_dice(reconstructed, mask.get_organ(label - 1))
    return scores
