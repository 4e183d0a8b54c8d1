"""Connected components."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.ndimage import label

from nnunet_mlm.geometry.components import keep_largest_components, label_main_components


def test_islands_are_not_main_components():
    mask = np.zeros((20, 20, 20), bool)
    mask[:5, :5, :5] = mask[10:14, 10:14, 10:14] = mask[18, 18, 18] = True
    assert label_main_components(mask).max() == 2
    assert [keep_largest_components(mask, count).sum() for count in (1, 2)] == [125, 125 + 64]
    assert not keep_largest_components(np.zeros_like(mask), 1).any()


@given(arrays(bool, st.tuples(*[st.sampled_from([1, 1, 3, 8])] * 3), elements=st.booleans(), fill=st.nothing()))
@example(np.array([[[True, False, True]]]))
def test_the_largest_component_matches_scipy_even_in_a_thin_box(mask):
    sizes = np.bincount(label(mask, np.ones((3, 3, 3)))[0].ravel())[1:]
    assert keep_largest_components(mask, 1).sum() == sizes.max(initial=0)
