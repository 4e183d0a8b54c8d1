import numpy as np
import pytest
import torch

from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.phantoms import SHAPE, SPACING, generate_phantom
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.transforms.intensity import apply_curve, correct_bias_field
from nnunet_mlm.transforms.views import apply_view


def test_a_curve_is_linear_between_its_knots():
    image = torch.tensor([-1.0, 0.5, 2, 9]).view(1, 4, 1, 1)
    mapped = apply_curve(image, torch.tensor([[0.0, 1, 3]]), torch.tensor([[10.0, 20, 0]]))
    assert mapped.flatten().tolist() == pytest.approx([10, 15, 10, 0])


@pytest.mark.parametrize("view", load_recipe().adaptation.first_views)
def test_views_are_scale_invariant_and_fill_each_channels_range(view, device):
    channels = [generate_phantom(contrast, np.random.default_rng(0))[0] for contrast in ("CT", "MR")]
    image, grid = torch.from_numpy(np.stack(channels)).to(device), Grid.create_axis_aligned(SHAPE, SPACING)
    mapped, rescaled = (apply_view(view, Volume(data, grid), [(-3, 2), None]).data for data in (image, image * 7 + 300))
    assert (mapped - rescaled).abs().mean() < 0.01
    assert [mapped[0].min().item(), mapped[0].max().item()] == pytest.approx([-3, 2], abs=0.01)
    assert [mapped[1].mean().item(), mapped[1].std().item()] == pytest.approx([0, 1], abs=0.01)


def test_bias_field_correction_removes_a_coils_falloff():
    image = torch.linspace(1, 3, 40).view(1, 40, 1, 1).repeat(1, 1, 20, 20)
    image[:, :, :2] = 0
    corrected = correct_bias_field(image, 3, np.ones(3))[0, 8:32, 10, 10]
    assert corrected.max() / corrected.min() < 1.05
