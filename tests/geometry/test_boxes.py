"""Bounding boxes and cubes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.ndimage import find_objects

from nnunet_mlm.geometry.boxes import compute_bounding_cube, compute_label_boxes
from nnunet_mlm.geometry.grid import Grid


def test_the_bounding_cube_is_in_millimeters_with_a_margin():
    mask = np.zeros((20, 20, 20), bool)
    mask[0:4, 5:15, 5:15] = True  # 20 mm tall, 10 mm wide, at the inferior end.
    cube = compute_bounding_cube(mask, Grid.create_axis_aligned(mask.shape, (5, 1, 1), "SPL"), size=12)
    assert np.allclose(cube.basis, 2 * np.eye(3))
    assert np.allclose(cube.center, (0, 0, -40))


@given(arrays(np.int16, array_shapes(min_dims=3, max_dims=3, max_side=4), elements=st.integers(-1, 5)))
def test_the_boxes_of_long_runs_equal_scipys(blocks):
    labels = blocks.repeat(30, 2)
    assert compute_label_boxes(labels) == {label: box for label, box in enumerate(find_objects(labels), 1) if box}
