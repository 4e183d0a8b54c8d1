import numpy as np
import pytest

from nnunet_mlm.quality.consensus import select_consensus_labels


def test_each_organ_comes_from_the_prediction_that_agrees_most():
    predictions = np.zeros((3, 30, 4, 4), np.uint8)
    for prediction, (first, second) in zip(predictions, [(0, 20), (2, 16), (4, 24)], strict=True):
        prediction[first : first + 6], prediction[second : second + 6] = 1, 2
    predictions[1, 12, 0, 0] = 1
    labels, consistency = select_consensus_labels(list(predictions))
    assert labels[:, 0, 0].tolist() == [0] * 2 + [1] * 6 + [0] * 12 + [2] * 6 + [0] * 4
    assert consistency == pytest.approx(2 / 3 + 1 / 3, abs=0.01)
