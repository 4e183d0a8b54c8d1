import numpy as np
import pytest
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape

from nnunet_mlm.nnunet.resampling import FastConfigurationManager, resample_image

OPTIONS = {"is_seg": False, "order": 3, "order_z": 0, "force_separate_z": None}


@pytest.mark.parametrize("new_shape", [(9, 20, 31), (14, 11, 40), (4, 20, 7)])
@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 1, 1), (1, 5, 1), (1, 1, 5), (5, 5, 1)])
def test_resampling_equals_nnunets(new_shape, spacing):
    image = np.random.default_rng(0).standard_normal((2, 9, 20, 31), np.float32).clip(-1, 1).cumsum(1)
    expected = resample_data_or_seg_to_shape(image, new_shape, spacing, (1, 1, 1), **OPTIONS)
    np.testing.assert_allclose(resample_image(OPTIONS, image, new_shape, spacing, (1, 1, 1)), expected, atol=1e-5)


def test_another_spline_order_uses_nnunets_resampler():
    configuration = {
        "architecture": {},
        "resampling_fn_data": "resample_data_or_seg_to_shape",
        "resampling_fn_data_kwargs": OPTIONS | {"order": 0},
    }
    resample = FastConfigurationManager(configuration, has_labels=False).resampling_fn_data
    image = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)
    assert (resample(image, (2, 2, 4), (1, 1, 2), (1, 1, 1)) == image.repeat(2, 3)).all()
