import pytest
from torch import nn

from nnunet_mlm.adaptation.model_selection import ModelSelector


def create_selector(scores):
    """Each candidate's bias is its step."""
    selector, network = ModelSelector(margin=0.03), nn.Linear(1, 1)
    for step, score in enumerate(scores):
        nn.init.constant_(network.bias, step)
        selector.add_candidate(step, score, network)
    return selector


@pytest.mark.parametrize(
    ("scores", "expected_step", "reason"),
    [
        ([0.5, 0.7, 0.8], 2, "last weights"),
        ([0.5, 0.8, 0.79], 2, "last weights"),
        ([0.5, 0.8, 0.7, 0.6], 1, "weights of step 1"),
        ([0.8, 0.81, 0.82], None, "source model"),
        ([0.5, 0.0, 0.0], None, "source model"),
    ],
)
def test_the_last_weights_are_selected_unless_they_drifted_or_gained_nothing(scores, expected_step, reason):
    selector = create_selector(scores)
    step, message = selector.select_step(source_score=scores[0])
    assert step == expected_step
    assert selector.weights[step or 0]["bias"].item() == (step or 0)
    assert reason in message


@pytest.mark.parametrize(("source_score", "expected_step"), [(0.9, None), (0.3, 0)])
def test_the_unchanged_source_competes_with_its_renormalized_weights(source_score, expected_step):
    step, message = create_selector([0.6, 0.5]).select_step(source_score)
    assert step == expected_step
    assert ("Kept the source model" in message) == (expected_step is None)
