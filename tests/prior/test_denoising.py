"""The denoising prior on unseen phantoms."""

import numpy as np

from nnunet_mlm.data.phantoms import SHAPE
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.prior.inputs import PriorInput
from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.transforms.corruption import corrupt_labels
from tests.prior.helpers import GRID, ORGANS, generate_labels, to_probabilities


def reconstruct_masks(prior, labels):
    masks = {}
    prior_input = PriorInput(to_probabilities(labels).argmax_labels, prior.metadata.match_labels(ORGANS))
    for label, box, probability in prior.reconstruct(prior_input, GRID):
        masks.setdefault(label, np.zeros(SHAPE, bool))[box] = probability.cpu().numpy() > 0.5
    return masks


def test_reconstruction_corrects_corrupted_masks_and_preserves_correct_ones(phantom_assets, device):
    prior = load_prior(phantom_assets.prior).to(device)
    gains = []
    for seed in range(12):
        labels = generate_labels(seed)
        corrupted = corrupt_labels(labels, 4, np.random.default_rng(seed))
        assert (
            min(compute_dice(mask, labels == label) for label, mask in reconstruct_masks(prior, labels).items()) > 0.95
        )
        for label, mask in reconstruct_masks(prior, corrupted).items():
            gains.append(compute_dice(mask, labels == label) - compute_dice(corrupted == label, labels == label))
    assert np.mean(gains) > 0.02
