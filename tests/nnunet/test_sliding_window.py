"""The memory-bounded sliding window computes the same logits as nnU-Net's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import nn

from nnunet_mlm.inference.network import SegmentationNetwork
from nnunet_mlm.nnunet.model_loading import load_model
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.sliding_window import SlidingWindowPredictor
from nnunet_mlm.nnunet.source_model import SourceModel


def create_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@given(array_shapes(min_dims=3, max_dims=3, max_side=14), st.booleans())
def test_predicted_boxes_cover_each_voxel_once(shape, is_large):
    image, total = create_noise(2, *shape), torch.zeros(2, *shape)
    predictor = SlidingWindowPredictor((4, 4, 6), 2, (-1, -3), is_2d=False)
    identity = SegmentationNetwork(nn.PReLU(init=1), [0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnunet_mlm.nnunet.sliding_window.MAX_CHUNK_ELEMENTS", 200)
        patch.setattr(SlidingWindowPredictor, "_compute_gaussian", lambda self, device: torch.ones(self.patch))
        patch.setattr("nnunet_mlm.nnunet.sliding_window._MAX_FULL_OVERLAP_VOXELS", 0 if is_large else 10**9)
        for box, logits in predictor.predict_low_overlap(identity, image, mirroring=True):
            total[:, *box] += logits
    assert torch.allclose(total, image, atol=0.03)


def test_logits_match_stock_where_the_gaussian_weights_are_subnormal(phantom_assets):
    """In a corner, the weight is float16's smallest number, so the weighted sum rounds a logit to an integer.

    These logits are just above 0.5 and round to 1. Converted to float16 first, they would be 0.5 and round to 0.
    """
    source, device = SourceModel.load(phantom_assets.source), torch.device("cpu")
    predictor = load_model(Reorientation.from_orientation(source, "RAS"), device).predictor
    stock_predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    stock_predictor.initialize_from_trained_model_folder(str(phantom_assets.source), ("all",))
    stock_predictor.network = nn.PReLU(init=1)
    image = 0.5001 + create_noise(predictor.head_count, 32, 40, 48).clamp(min=0)
    expected = stock_predictor.predict_sliding_window_return_logits(image).float()
    assert (expected - image).abs().max() > 0.49

    actual = torch.zeros_like(expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "get_capabilities", dict)  # Disables bfloat16 autocast.
        for slab in predictor.predict_slabs(SegmentationNetwork(nn.PReLU(init=1), []), image, mirroring=False):
            actual[:, *slab.box] = slab.logits
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
