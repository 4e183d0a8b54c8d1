import numpy as np

from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.postprocessing.pseudo_label_filter import PseudoLabelFilter
from nnunet_mlm.prior.serialization import load_prior
from tests.prior.helpers import ORGANS, generate_labels, to_probabilities


def test_filter_adds_no_missing_organ_and_preserves_a_tumor(phantom_assets, device):
    prior = load_prior(phantom_assets.prior).to(device)
    labels = generate_labels()
    labels[labels == 4] = 0
    center = np.mean(np.nonzero(labels == 1), 1).astype(int)
    labels[tuple(slice(index - 2, index + 2) for index in center)] = 5
    label_filter = PseudoLabelFilter(prior, prior.metadata.match_labels(ORGANS), load_recipe("default").adaptation)
    filtered = label_filter.filter_labels(to_probabilities(labels).argmax_labels).data[0].numpy()
    assert not (filtered == 4).any()
    assert np.array_equal(filtered == 5, labels == 5)
    assert compute_dice(filtered == 1, labels == 1) > 0.95
