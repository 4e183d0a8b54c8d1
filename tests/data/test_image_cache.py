import numpy as np
import torch

from nnunet_mlm.data.cases import UnlabeledCase
from nnunet_mlm.data.image_cache import ImageCache
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume


def test_images_are_cached_within_the_budget_and_the_range_of_float16(monkeypatch, device):
    monkeypatch.setattr("nnunet_mlm.data.image_cache.get_cache_budget", lambda _: 2 * 8 * 2)
    cache, grid, values = ImageCache(device), Grid.create_axis_aligned((2, 2, 2), 1), [1, 1e6, 2, 3]
    images = [Volume(np.full((1, 2, 2, 2), value, np.float32), grid) for value in values]
    cases = [cache.load_case(UnlabeledCase("a", image, "RAS")) for image in images]
    assert [torch.is_tensor(case.image.data) for case in cases] == [True, False, True, False]
    loaded = [case.load_image("RAS").data for case in cases]
    assert [(data.dtype, data.max().item()) for data in loaded] == [(torch.float32, value) for value in values]
