import numpy as np

from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.quality.plausibility import select_plausible_components
from tests.prior.helpers import GRID, generate_labels


def test_a_component_at_the_expected_position_is_selected_over_a_larger_one(phantom_assets):
    kidney = generate_labels() == 3
    false_positive = np.roll(kidney, (14, -16), (0, 1)) | np.roll(kidney, (15, -16), (0, 1))
    selected, _ = select_plausible_components(
        kidney | false_positive, GRID, GRID, load_prior(phantom_assets.prior).metadata, 2
    )
    assert false_positive.sum() > kidney.sum()
    assert np.array_equal(selected, kidney)
