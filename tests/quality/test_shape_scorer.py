import numpy as np

from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.quality.shape_scorer import ShapeScorer
from tests.prior.helpers import ORGANS, generate_labels, to_probabilities


def test_ground_truth_scores_above_empty_truncated_and_swapped_organs(phantom_assets, device):
    prior = load_prior(phantom_assets.prior).to(device)
    labels = generate_labels()
    truncated = labels.copy()
    liver_center = int(np.nonzero(labels == 1)[0].mean())
    truncated[:liver_center][labels[:liver_center] == 1] = 0
    swapped = np.array([0, 1, 2, 4, 3], np.uint8)[labels]
    scorer = ShapeScorer(prior, prior.metadata.match_labels(ORGANS))
    reference_scores = scorer.score_organs(to_probabilities(labels))
    assert scorer.score_organs(to_probabilities(np.zeros_like(labels))).tolist() == [0] * 5
    assert scorer.score_organs(to_probabilities(truncated))[0] < reference_scores[0] - 0.05
    assert (scorer.score_organs(to_probabilities(swapped))[2:4] < reference_scores[2:4] - 0.1).all()
