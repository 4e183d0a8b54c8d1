"""Exported masks match those of stock prediction."""

import numpy as np
import pytest
import torch
from torch import nn

from nnunet_mlm.nnunet.baseline import predict_stock
from tests.helpers import adapt, read_voxels, save_voxels


@pytest.mark.parametrize("spacing", [(2.5, 3.5, 4), (3, 3, 14)])
def test_predictions_are_resampled_as_stock_does_between_thin_and_thick_slices(phantom_assets, tmp_path, spacing):
    scan = torch.from_numpy(read_voxels(phantom_assets.ct / "imagesTr" / "ct_00_0000.nii.gz"))[None, None]
    resampled = nn.functional.interpolate(scan, scale_factor=[6 / step for step in spacing[::-1]], mode="trilinear")
    images = save_voxels(resampled[0, 0].numpy(), tmp_path / "scans" / "ct_0000.nii.gz", spacing).parent
    out = adapt(phantom_assets, tmp_path / "out", images=images, steps=0)
    predict_stock(out / "model", images, out / "stock")
    actual, expected = (read_voxels(out / name / "ct.nii.gz") for name in ("predictions", "stock"))
    assert len(np.unique(expected)) == 5
    assert (actual == expected).mean() > 0.999
