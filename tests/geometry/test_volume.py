import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.orientation import get_array_axes
from nnunet_mlm.geometry.volume import Volume, compute_coverage_mask, reorient
from tests.helpers import ORIENTATIONS

CPU = torch.device("cpu")
orientations = st.sampled_from(ORIENTATIONS)


def create_volume(orientation):
    image = sitk.GetImageFromArray(np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6))
    image.SetSpacing((1.0, 2.0, 3.5))
    image = sitk.DICOMOrient(image, orientation)
    data = torch.from_numpy(sitk.GetArrayFromImage(image))
    grid = Grid.create_axis_aligned(data.shape, image.GetSpacing()[::-1], get_array_axes(orientation))
    return Volume(data[None], grid)


@given(orientations, orientations)
def test_reorienting_agrees_with_simpleitk(first, second):
    reoriented = reorient(create_volume(first).data, get_array_axes(first), get_array_axes(second))
    grid = create_volume(first).grid.reorient(get_array_axes(first), get_array_axes(second))
    assert torch.equal(reoriented, create_volume(second).data)
    assert grid.shape == create_volume(second).grid.shape
    assert np.allclose(grid.basis, create_volume(second).grid.basis)


@given(orientations, orientations)
def test_sampling_is_independent_of_the_storage_orientation(first, second):
    expected = create_volume(second)
    assert torch.allclose(create_volume(first).sample(expected.grid, CPU), expected.data, atol=1e-3)


def test_sampling_interpolates_in_millimeters_and_is_zero_outside(device):
    ramp = Volume(torch.tensor([10.0, 20, 30, 40]).view(1, 4, 1, 1), Grid.create_axis_aligned((4, 1, 1), 2.0))
    # The points are at -2.5, 0, 2.5 and 5 mm. The ramp ends at 4 mm.
    points = Grid.create_axis_aligned((4, 1, 1), 2.5, center=(1.25, 0, 0))
    assert ramp.sample(points, device).flatten().tolist() == pytest.approx([12.5, 25, 37.5, 0])
    assert compute_coverage_mask(ramp.grid, points, device).flatten().tolist() == [True, True, True, False]
